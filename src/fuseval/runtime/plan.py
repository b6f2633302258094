"""How a model is run, the rules that choose it, and their thresholds."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..compiler import Optimizations, Role
from ..compiler.program import StagedGraph

# Looking at the user's code costs as much as about four of its calls on small input. A pass with no more calls than
# this is left alone, unless its rows are so many that the arithmetic counts.
FEW_CALLS = 6
SMALL_INPUT = 1 << 14  # values in a batch's tensors
# One timing in twenty is off by a quarter on a busy machine, and a first one may be cold.
CLEARLY_SLOWER = 1.3
TIMINGS = 2
# A chunk's largest tensor. Up to this, larger chunks spread Python's time and the reading of the weights over more
# rows; past it, activations leave the cache.
LAYER_BYTES = 4 << 20
# The same for row programs, which work tile by tile in any case. It is what a worker's memory allocator keeps.
ROW_PROGRAM_BYTES = 24 << 20
# Very wide rows may take more, up to this, so that a chunk has enough of them to waste little of its last tile.
LEAST_ROWS = 96
MOST_SAVED_BYTES = 96 << 20
# All of a chunk's tensors on a GPU, where larger chunks mean fewer launches: a share of its spare memory, if it tells.
DEVICE_SHARE = 1 / 4
DEVICE_BYTES = 1 << 30
DEVICE_READ_AHEAD = 1 / 16  # of that budget, for batches that wait to be merged
# Of all tensors in one thread's share of a module's call. With less, the threads mostly wait for Python's lock.
LEAST_SPLIT_BYTES = 1 << 20
READ_AHEAD_BYTES = 8 << 20  # of batches that wait to be merged
# Failed runs of a program that are put up with: these, and one for every two that succeed.
SPARE_FAILURES = 2
CALLS_PER_TRACE = 4  # of a program, that repay the trace of a whole batch
# Another trace of a module is repaid by so many of its compiled calls, or by calls on so many bytes.
CALLS_PER_LOOK = 16
BYTES_PER_LOOK = 8 << 20
# What each pass spends on a module's trace, for each step, where the tensors are small.
LOOK_SECONDS_PER_STEP = 8e-5
BACKWARD_GAIN = 1.3  # by which a module with its backward pass gains more than the forward pass that is timed
ATTACHMENT_SECONDS = 2e-3  # of Python, to tie a module's call into autograd's graph and to start its backward pass
MOST_LAYOUTS = 32  # of batches in a pass, or of a module's arguments. Further ones run as written


class Scope(enum.Enum):
    """What is compiled."""

    CALL = "the whole call"
    MODULES = "the largest modules"
    NOTHING = "nothing"


@dataclass(frozen=True)
class Plan:
    scope: Scope
    reason: str = ""  # why not more
    optimizations: Optimizations = Optimizations()  # noqa: RUF009 - it is frozen
    dropped: tuple[tuple[str, str], ...] = ()  # optimizations, and why
    bf16: bool = False
    deviation: float | None = None  # of bfloat16 from full precision
    level: int = 0  # of the pieces that are traced
    memory: float = 1.0  # the share of the usual chunk that fits


def is_short(calls: float, values: int) -> bool:
    """For a pass of that many model calls, whose first batch has that many values."""
    return calls <= FEW_CALLS and values <= SMALL_INPUT


def first_not_slower[T](candidates: Sequence[T], seconds: Callable[[T], float], margin: float = CLEARLY_SLOWER) -> T:
    """The first candidate, unless the next is clearly faster in each timing; and so on down the list.

    `seconds` is infinite for one that can't run.
    """
    best = candidates[0]
    for other in candidates[1:]:
        if not all(seconds(best) > margin * seconds(other) for _ in range(TIMINGS)):
            break
        best = other
    return best


def device_budget(spare: int | None) -> int:
    """A power of two, so that a little more or less spare memory gives the same chunks."""
    return DEVICE_BYTES if spare is None else 1 << max(1, int(spare * DEVICE_SHARE)).bit_length() - 1


def read_ahead(budget: int | None) -> float:
    """The bytes of batches that may wait to be merged, from the budget of a device or None on the CPU."""
    return READ_AHEAD_BYTES if budget is None else budget * DEVICE_READ_AHEAD


def chunk_cost(graph: StagedGraph, sizes: Sequence[int], cost: int, budget: int | None = None) -> int:
    """The cost of the rows in one call, from the tensors that a call of these sizes, and of that `cost`, makes.

    `budget` is that of a device, or None on the CPU.
    """
    made = graph.tensor_bytes(Role.STATE, sizes)
    if budget is not None:
        return max(cost, cost * budget // max(1, sum(made)))
    saved = graph.saved_rows(sizes)
    factors = [(ROW_PROGRAM_BYTES if saved else LAYER_BYTES) / max([1, *made])]
    for rows, each in saved:
        allowed = min(max(ROW_PROGRAM_BYTES, LEAST_ROWS * each), MOST_SAVED_BYTES)
        factors.append(allowed / max(1, rows * each))
    return math.ceil(cost * min(factors))
