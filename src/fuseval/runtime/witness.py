"""Notices that a model is no longer what its programs were made from."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compiler.internals import versions

_SAMPLES = 64  # values of each weight that are compared


class WeightWitness:
    """Neither fused optimizers nor writes through `.data` move a tensor's version, so values are compared too.

    That waits for a GPU, so it can be left out for a program that holds nothing computed from the `values`.
    """

    def __init__(self, weights: Sequence[Tensor], values: bool = True) -> None:
        self._all = weights
        self._buffers: list[tuple[Tensor, Tensor]] | None = None  # each with its copy
        self.weights = [weight for weight in weights if weight.layout is torch.strided]
        self._samples: dict[Any, list[Tensor]] = defaultdict(list)
        for weight in self.weights if values else [weight for weight in self.weights if weight.is_cpu]:
            self._samples[weight.device, weight.dtype].append(_spread_over(weight.detach()))
        self._marks = self._read_marks()
        self._values = self._read_values()

    def _read_marks(self) -> list[Any]:
        return [versions(self._all), [(w.data_ptr(), w.shape, w.stride(), w.requires_grad) for w in self.weights]]

    def _read_values(self) -> list[Tensor]:
        return [torch.cat(samples).view(torch.uint8) for samples in self._samples.values()]

    def is_unchanged(self) -> bool:
        return self._read_marks() == self._marks and all(map(torch.equal, self._read_values(), self._values))

    def keep_buffers(self) -> None:
        """Copy the weights that are no parameters, for `reinstated`. A loop may refill one before its backward pass."""
        if self._buffers is None:
            self._buffers = [(w, w.detach().clone()) for w in self.weights if not isinstance(w, nn.Parameter)]

    @contextlib.contextmanager
    def reinstated(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for buffer, copy in () if self.is_unchanged() else self._buffers or ():
                stack.callback(setattr, buffer, "data", buffer.data)
                buffer.data = copy
            yield


def _spread_over(weight: Tensor) -> Tensor:
    """A view of some values. The step is odd, so that they don't all lie in one column."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    step = span // _SAMPLES | 1
    return weight.as_strided([-(-span // step) if weight.numel() else 0], [step])
