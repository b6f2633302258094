"""The fixed noise that every pass starts from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.loading import delivered
from ..runtime.randomness import RandomStream

KEPT_BYTES = 64 << 20


class Noise:
    """Draws on the CPU, so that the device does not matter, and keeps what fits a budget on the device."""

    def __init__(self) -> None:
        self._kept: dict[Any, Tensor] = {}
        self._witness: tuple[Any, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Noise, ()

    def release(self) -> None:
        self._kept = {}
        self._witness = None

    def drawer(
        self, objective: Any, seed: int, members: int, device: torch.device, dtype: torch.dtype
    ) -> Callable[[Sequence[int], torch.Size], Tensor]:
        """For one pass, a function from a batch's position (or its samples') and shape to `(members, *shape)` noise."""
        owners: tuple[Any, Any] = objective, getattr(objective, "flow", None)
        source = next((o.sample_base_distribution for o in owners if hasattr(o, "sample_base_distribution")), None)
        kept: dict[Any, Tensor] | None = None
        room = 0

        def draw(positions: Sequence[int], shape: torch.Size) -> Tensor:
            nonlocal kept, room
            part = shape[0] // len(positions), shape[1:].numel()
            if kept is None:
                kept = self._kept_for((members, shape, device, dtype), _draw(source, seed, part if source else (1, 16)))
                room = KEPT_BYTES - sum(noise.nbytes for noise in kept.values())
            if (key := (tuple(positions), shape)) in kept:
                return kept[key].clone()  # a model may write to it
            draws = [
                _draw(source, seed + 1009 * at + 31 * member, part) for member in range(members) for at in positions
            ]
            noise = delivered(torch.cat(draws) if len(draws) > 1 else draws[0], device, dtype).view(members, *shape)
            if noise.nbytes <= room:
                kept[key] = noise.clone()
                room = room - noise.nbytes
            return noise

        return draw

    def _kept_for(self, settings: Any, first: Tensor) -> dict[Any, Tensor]:
        """What is kept holds only while the seed and the source give the same first draw."""
        if self._witness is None or self._witness[0] != settings or not torch.equal(self._witness[1], first):
            self._kept = {}
            self._witness = (settings, first)
        return self._kept


def _draw(source: Any, seed: int, shape: tuple[int, int]) -> Tensor:
    if source is None:
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    with RandomStream(seed, torch.device("cpu"))():
        return source(shape, "cpu").reshape(shape).cpu()
