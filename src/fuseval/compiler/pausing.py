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
    return list(map(_wave, tensors))


def _wave(like: Tensor) -> Tensor:
    if like.is_meta:  # arithmetic there imports Dynamo, which takes over a second
        return like.new_empty(like.shape)
    return torch.arange(like.numel(), dtype=torch.float32, device=like.device).sin().view(like.shape).to(like.dtype)
