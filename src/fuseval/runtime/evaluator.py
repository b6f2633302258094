"""What the evaluators share."""

import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..report import Report
from .background.submission import Submission, SubmitOptions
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
    _submitter: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self._submitter is not None and name in self.loader_names():
            self._submitter.forget_data()

    def __call__(self) -> dict[str, float]:
        raise NotImplementedError

    def submit(
        self,
        *,
        device: torch.device | str | None = None,
        cores: int | Sequence[int] | None = None,
        max_pending: int = 4,
        when_full: str = "wait",
        weights_of: nn.Module | None = None,
    ) -> Submission:
        """Score the model as it is now in a worker process, and return a future of the `Report`.

        The loader is sent once, and again after it is assigned. Under `process_group`, the group's first rank scores
        the whole loader, and on the others the result is None.

        Args:
            device: where the worker runs the model; by default where it is.
            cores: the most CPU cores to use, or a list of those to stay on. By default half of this process's.
            max_pending: how many submissions may be unfinished. Each holds a copy of the weights.
            when_full: "wait" until one finishes, or "drop" the oldest that has not started.
            weights_of: the module whose state dict becomes the future's `weights`; by default the evaluator's
                model or objective.
        """
        options = SubmitOptions(device, cores, max_pending, when_full)
        if not isinstance(weights_of, nn.Module | None):
            raise TypeError(f"weights_of is a {type(weights_of).__name__}; expected a torch.nn.Module.")
        return self.submitter().submit(self, options, self._model() if weights_of is None else weights_of)

    def submitter(self) -> Any:
        """The `Submitter` behind `submit()`, for integrations."""
        if self._submitter is None:
            from .background.submitter import Submitter  # only this needs cloudpickle

            self._submitter = Submitter()
        return self._submitter

    def loader_names(self) -> list[str]:
        """The attributes that hold the data."""
        return [name for name in vars(self) if name.endswith("loader")]

    def _model(self) -> nn.Module:
        """The model or objective. If it is no module, those that it holds, under their names."""
        model = getattr(self, "objective" if hasattr(self, "objective") else "model", None)
        if isinstance(model, nn.Module):
            return model
        held = getattr(self if model is None else model, "__dict__", {})
        return nn.ModuleDict({name: value for name, value in held.items() if isinstance(value, nn.Module)})

    def report(self) -> Report:
        """The details of the last call. The model does not run again."""
        if self._report is None:
            raise RuntimeError("there is no finished pass to report on: call the evaluator first.")
        return self._report

    def explain(self) -> Explanation:
        """Say what ran in the last call, why, and where the time went."""
        return self.runtime.explanation

    def release(self) -> None:
        """Free what is kept between calls. The last report stays.

        The worker of `submit()` ends after its pending work; on Ctrl-C, at once.
        """
        if self._submitter is not None:
            self._submitter.close(wait=not isinstance(sys.exc_info()[1], KeyboardInterrupt))
        self.runtime.release()


def placement(model: object) -> tuple[torch.device | None, torch.dtype]:
    """The device and the floating-point type of a model's weights."""
    roots, device = roots_of(model), None
    for tensor in chain(*(root.parameters() for root in roots), *(root.buffers() for root in roots)):
        device = device or tensor.device
        if tensor.is_floating_point():
            return device, tensor.dtype
    return device, torch.get_default_dtype()
