"""What the evaluators share."""

from itertools import chain
from typing import Any

import torch

from ..report import Report
from .explanation import Explanation
from .isolation import roots_of
from .runtime import Runtime


def _option(name: str) -> Any:
    return property(lambda self: getattr(self.runtime, name), lambda self, value: setattr(self.runtime, name, value))


class Evaluator:
    runtime: Runtime
    tune, compile, precision, graphs = map(_option, ("tune", "compile", "precision", "graphs"))
    process_group, progress = map(_option, ("process_group", "progress"))
    _report: Report | None = None

    def __call__(self) -> dict[str, float]:
        raise NotImplementedError

    def report(self) -> Report:
        """The details of the last call. The model does not run again."""
        if self._report is None:
            raise RuntimeError("there is no finished pass to report on: call the evaluator first.")
        return self._report

    def explain(self) -> Explanation:
        """Say what ran in the last call, why, and where the time went."""
        return self.runtime.explanation

    def release(self) -> None:
        """Free what is kept between calls. The last report stays."""
        self.runtime.release()


def placement(model: object) -> tuple[torch.device | None, torch.dtype]:
    """The device and the floating-point type of a model's weights."""
    roots, device = roots_of(model), None
    for tensor in chain(*(root.parameters() for root in roots), *(root.buffers() for root in roots)):
        device = device or tensor.device
        if tensor.is_floating_point():
            return device, tensor.dtype
    return device, torch.get_default_dtype()
