"""Shares a pass among processes, with one exchange at its end."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..ops.devices import current

_last_barrier: list[Any] = []


class Ranks:
    """This process's place in `group`. With no group it is alone, even if `torch.distributed` is running."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        if self.rank < 0:
            raise ValueError("this process is not a member of process_group.")

    def gather[T](self, work: Callable[[], T], device: torch.device) -> list[T]:
        """Do `work` on every rank and return all results. An exception on any rank is raised on all."""
        if self.group is None:
            return [work()]
        outcome: Any
        try:
            outcome, failure = work(), None
        except Exception as error:
            outcome, failure = _portable(error, self.rank), error
        outcomes: list[Any] = [None] * self.size
        # NCCL sends objects from the current device, and torch's receive buffers can't be inference tensors.
        with current(device), torch.inference_mode(False):
            dist.all_gather_object(outcomes, outcome, self.group)
        if dist.get_backend(self.group) == "gloo":
            # Gloo's worker would need the GIL to free the buffers, and aborts the process if Python is exiting by then.
            # A barrier holds the unreleased work before it, so keeping the barrier leaves that to this thread.
            _last_barrier[:] = [dist.barrier(self.group, async_op=True)]
            _last_barrier[0].wait()
        if failure is not None:
            raise failure
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception):
                raise outcome from RuntimeError(f"validation failed on rank {rank}")
        return outcomes


def _portable(error: Exception, rank: int) -> Exception:
    """`error`, or a stand-in if it would not survive the journey."""
    with contextlib.suppress(Exception):
        return pickle.loads(pickle.dumps(error))
    return RuntimeError(f"{type(error).__name__} on rank {rank}: {error}")
