"""The state of one batch's rollout. It holds only the history, however many leads there are."""

import cmath
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..fields.meshes import graph_on
from ..fields.samples import Samples
from ..fields.truth import Pair, Truth
from ..runtime.loading import delivered


@dataclass(frozen=True)
class Stepping:
    """How a model's output becomes the next states."""

    device: torch.device
    dtype: torch.dtype  # of the states
    members: int
    leads_per_call: int
    increments: bool
    increment_map: tuple[Tensor, Tensor] | None  # a shift and a scale per channel, to the state's units
    as_given: bool  # whether the model takes and returns the loader's layout, or else stacked channels
    with_condition: bool  # whether a metric takes the condition


class Trajectories:
    """States are `(E, B, C, *grid)`, with each member on a trajectory of its own."""

    def __init__(self, samples: Samples, stepping: Stepping) -> None:
        self.samples = samples
        self.stepping = stepping
        self.lead = 0  # the next to be predicted
        layout = samples.layout
        history = layout.channels_first(self._on_device(samples.condition), 2)
        self.history = deque((self._for_each_member(state) for state in history.unbind(1)), history.shape[1])
        self.constants = None if samples.constants is None else self._inputs(samples.constants, 1)
        self.condition = samples.condition_on(stepping.device) if stepping.with_condition else None
        self.graph = None if samples.sizes is None else graph_on(samples.graph, stepping.device)
        self.lost: Tensor | None = None  # (E, B, 1, ...): the trajectories that have blown up

    @property
    def shape(self) -> torch.Size:
        """Of a state: `(B, C, *grid)`."""
        return self.history[-1].shape[1:]

    @property
    def done(self) -> bool:
        return self.lead >= self.samples.place.leads

    def _on_device(self, values: Tensor) -> Tensor:
        return delivered(values, self.stepping.device, None if values.is_complex() else self.stepping.dtype)

    def _for_each_member(self, values: Tensor) -> Tensor:
        return values.expand(self.stepping.members, *values.shape)

    def _inputs(self, values: Tensor, axis: int) -> Tensor:
        """Constants or forcing, with channels first."""
        return self._for_each_member(self.samples.layout.channels_first(self._on_device(values), axis))

    def _forcing(self) -> Tensor | None:
        """`(E, B, leads_per_call, F, *grid)`. A call that runs past the end gets the last lead's again."""
        forcing = self.samples.forcing
        if forcing is None:
            return None
        leads = [min(self.lead + ahead, forcing.shape[1] - 1) for ahead in range(self.stepping.leads_per_call)]
        return self._inputs(torch.stack([forcing[:, lead] for lead in leads], 1), 2)

    def stacked(self) -> Tensor:
        """The history, the constants and the forcing as the channels of one `(E * B, channels, *grid)` tensor."""
        forcing = self._forcing()
        others = self.constants, None if forcing is None else forcing.flatten(2, 3)
        fields = (_over(self.shape[2:], part) for part in others if part is not None)
        return torch.cat([*self.history, *fields], 2).flatten(0, 1)

    def given(self, names: frozenset[str]) -> tuple[Tensor, dict[str, Any]]:
        """For `call=`: the history in the loader's layout, and those of the other inputs that it `names`."""
        layout = self.samples.layout
        forcing = self._forcing() if "forcing" in names else None
        if forcing is not None:
            forcing = layout.as_given(forcing[0], 2)
        inputs = {
            "constants": None if self.constants is None else layout.as_given(self.constants[0]),
            "forcing": forcing[:, 0] if forcing is not None and self.stepping.leads_per_call == 1 else forcing,
            "graph": self.graph,
        }
        history = torch.stack([layout.as_given(state[0]) for state in self.history], 1)
        return history, {name: value for name, value in inputs.items() if name in names and value is not None}

    def _states(self, outputs: Tensor) -> Iterator[Tensor]:
        """The next states from `(E, B, ...)` outputs, up to the last lead."""
        stepping = self.stepping
        state = self.history[-1]
        for step in self._steps(outputs).unbind(2)[: self.samples.place.leads - self.lead]:
            if stepping.increment_map is not None:
                shift, scale = (_over(self.shape[2:], values.to(step)[None, None]) for values in stepping.increment_map)
                step = torch.addcmul(shift, step, scale)
            state = state + step if stepping.increments else step
            yield state

    def _steps(self, outputs: Tensor) -> Tensor:
        """`(E, B, leads, C, *grid)`."""
        layout = self.samples.layout
        leads = self.stepping.leads_per_call
        last = self.stepping.as_given and layout.channels_last
        rows, channels, *grid = self.shape
        if outputs.dim() == len(self.shape) + 2:
            steps = outputs.movedim(-1, 3) if last else outputs
            if steps.shape[3:] == self.shape[1:] and steps.shape[2]:
                return steps
        elif outputs.dim() == len(self.shape) + 1:
            steps = outputs.movedim(-1, 2) if last else outputs
            if steps.shape[2:] == (leads * channels, *grid):
                return steps.unflatten(2, (leads, channels))
        wanted = (rows, *grid, leads * channels) if last else (rows, leads * channels, *grid)
        raise ValueError(
            f"the model returned shape {tuple(outputs.shape[1:])}; expected {wanted} for a target of shape "
            f"{tuple(self.samples.target.shape)}. If it predicts several leads at once, pass leads_per_call=; "
            "otherwise pass a function that returns the next state as call=."
        )

    def _truths(self) -> list[Truth]:
        return self.samples.truths(self.lead, self.stepping.device, self.condition)

    def _paired(self, state: Tensor, truths: list[Truth]) -> Iterator[Pair]:
        cut = self.samples.cut
        for members, previous, truth in zip(cut(state), cut(self.history[-1]), truths, strict=True):
            yield members, truth._replace(previous=previous)

    def preview(self, outputs: Tensor) -> Iterator[Pair]:
        """The next lead's pairs, without moving on."""
        return self._paired(next(self._states(outputs)), self._truths())

    def advance(self, outputs: Tensor) -> Iterator[Pair]:
        """Take the model's outputs, and yield the pairs of each lead that they reach."""
        for state in self._states(outputs):
            truths = self._truths()
            # Asking a GPU whether all is finite would make the host wait.
            if self.lost is None and state.is_cpu and cmath.isfinite(state.sum().item()):
                yield from self._paired(state, truths)
            else:
                lost = self._blown_up(state, truths)
                self.lost = lost if self.lost is None else lost | self.lost
                yield from self._paired(state.masked_fill(self.lost, torch.nan), truths)
                # The model never sees what blew up, which a layer that mixes samples would spread to the others.
                state = state.masked_fill(self.lost, 0)
            self.history.append(state)
            self.lead += 1

    def _blown_up(self, state: Tensor, truths: list[Truth]) -> Tensor:
        """Which rows belong to a sample with a scored value that is not finite."""
        flags = []
        for members, truth in zip(self.samples.cut(state), truths, strict=True):
            scored = members if truth.mask is None else members.where(truth.mask, 0)
            flag = ~scored.isfinite().flatten(2).all(2)
            flags.append(flag.expand(-1, members.shape[-1]) if truth.layout.mesh else flag)
        return torch.cat(flags, 1).view(*state.shape[:2], *[1] * (state.dim() - 2))


def _over(grid: torch.Size, values: Tensor) -> Tensor:
    """`(E, B, C, *grid)` from that, or from `(E, B, C)` scalars."""
    return values.reshape(*values.shape, *[1] * (3 + len(grid) - values.dim())).expand(*values.shape[:3], *grid)
