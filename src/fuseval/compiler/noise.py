"""Tells a program's disagreement with a function from that function's own rounding noise.

Where terms cancel, as in the forces of a trained potential, the last bit of the inputs moves the results by more than
the usual tolerance. Any other order of the same arithmetic then does too.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .internals import TO_COPY
from .nodes import meta_of
from .program import StagedGraph, Tensors

_NOISES = 3  # a gap may be so many times the noise, up to either of the next two limits
_MOST_TOLERANCES = 20
_NOISIEST = 1e-3
_NUDGES = 8  # runs to find the noise, which may come from a single rounding that seldom flips


def may_be_noise(gaps: Sequence[float], tolerance: float) -> bool:
    return max(gaps) <= min(_NOISIEST, _MOST_TOLERANCES * tolerance)


def makes_integers(graph: StagedGraph) -> bool:
    """From floating-point values. A nudge may then push an index off its axis, which a GPU does not survive."""
    casts = [node for stage in graph.stages.values() for node in stage.nodes if node.target is TO_COPY]
    dtypes = [(meta_of(node.args[0]).dtype, meta_of(node).dtype) for node in casts if node.meta["role"]]
    return any(old.is_floating_point and not new.is_floating_point for old, new in dtypes)


def is_noise(
    gaps: Sequence[float],
    tolerance: float,
    run: Callable[[Tensors], Tensors],
    inputs: Tensors,
    distances: Callable[[Tensors, Tensors], Sequence[float]],
) -> bool:
    """Whether each output's gap is within the tolerance, or near what a nudge of the inputs does to that output."""
    unexplained = {at for at, gap in enumerate(gaps) if gap > tolerance}
    for pair in itertools.pairwise(run(_nudged(inputs, seed)) for seed in range(_NUDGES)):
        # A larger change is no rounding, but a comparison that has flipped.
        noises = enumerate(distances(*pair))
        unexplained -= {at for at, noise in noises if gaps[at] / _NOISES <= noise <= _NOISES * _NOISIEST}
        if not unexplained:
            return True
    return False


def _nudged(tensors: Tensors, seed: int) -> list[Tensor]:
    """With each floating-point value moved by its last bit or two. Whole numbers may be labels or masks, and stay."""
    generator = torch.Generator().manual_seed(seed)

    def moved(x: Tensor) -> Tensor:
        steps = torch.randint(-2, 3, x.shape, generator=generator, device="cpu").to(x)
        return x.where(x == x.round(), x + x * (steps * torch.finfo(x.dtype).eps))

    return [moved(x) if x.is_floating_point() else x for x in tensors]
