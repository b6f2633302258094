"""A place in a call at which its program can stop, as a module's does between its forward and its backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .tracing.recorder import active_recorder


def pause(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each of the tensors, which are on one device, another of its shape that the program's caller brings later."""
    recorder = active_recorder()
    return recorder.add_pause(tensors, stand_ins) if recorder else stand_ins(tensors)


def stand_ins(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The answers in a run that does not stop, such as a check. They follow no pattern that a gradient would cancel."""
    waves = [torch.arange(x.numel(), dtype=torch.float32, device=x.device).sin() for x in tensors]
    return [wave.view(x.shape).to(x.dtype) for wave, x in zip(waves, tensors, strict=True)]
