"""One of the loader's batches, cut into what is scored at a time: one lead, and one mesh."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..ops.fallback import float64_home
from ..runtime.loading import delivered
from .draws import Expected
from .functions import mapped
from .layouts import Layout
from .meshes import graph_on, is_graph
from .truth import Pair, Place, Truth, truth_of


@dataclass(frozen=True)
class Samples:
    """The tensors are the loader's, in its layout. The mask and the weights have an axis for each of the target's."""

    place: Place
    condition: Any
    target: Tensor
    mask: Tensor | None
    weights: Tensor | None
    layout: Layout
    sizes: Sequence[int] | None = None  # of the meshes, if the target has a row for each point
    graph: Any = None
    constants: Tensor | None = None
    forcing: Tensor | None = None
    stacked: bool = False  # whether the model returns (B, T * C, *grid), whatever the layout

    @property
    def output_shape(self) -> torch.Size:
        """Of the model's result for the whole target."""
        return _merged(self._predicted_shape) if self.stacked else self.target.shape

    @property
    def _predicted_shape(self) -> torch.Size:
        return (self.layout.channels_first(self.target, 2) if self.stacked else self.target).shape

    def owned(self) -> "Samples":
        """The same, in memory that the loader can't reuse for its next batch."""
        tensors = {name: getattr(self, name) for name in ("condition", "target", "mask", "weights", "forcing")}
        return replace(self, **mapped(Tensor.clone, tensors))

    def condition_on(self, device: torch.device) -> Any:
        if self.graph is not None and self.condition is self.graph:
            return graph_on(self.graph, device)
        return mapped(lambda value: delivered(value, device), self.condition)

    def truths(self, lead: int, device: torch.device, condition: Any) -> list[Truth]:
        """Copies on the device: one for each mesh, or one for all samples."""

        def at_lead(values: Tensor | None, device: torch.device) -> Any:
            if values is None:
                return None
            return delivered(values[:, min(lead, values.shape[1] - 1)] if self.layout.time else values, device)

        tensors = at_lead(self.target, device), at_lead(self.mask, device), at_lead(self.weights, float64_home(device))
        place = self.place._replace(lead=lead)
        if self.sizes is None:
            return [truth_of(*tensors, self.layout)._replace(condition=condition, place=place)]
        points = len(self.target)
        tensors = mapped(lambda values: values.reshape(len(values), -1).expand(points, -1), tensors)
        layout = self.layout._replace(channels_last=True)
        truths = []
        for mesh, (start, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(self.sizes)])):

            def own(values: Tensor, rows: slice = slice(start, stop)) -> Tensor:
                return values[None, rows] if values.shape[:1] == (points,) else values

            one = slice(mesh, mesh + 1)
            here = place._replace(first=mesh, indices=place.indices[one], groups=place.groups and place.groups[one])
            separable = is_graph(condition) and hasattr(condition, "get_example")
            part = condition.get_example(mesh) if separable else mapped(own, condition)
            target, mask, weights = mapped(own, tensors)
            truths.append(truth_of(target, mask, weights, layout)._replace(condition=part, place=here))
        return truths

    def cut(self, members: Tensor) -> Sequence[Tensor]:
        """One lead's `(E, rows, C, *grid)` members, as each of its `truths` takes them."""
        if self.sizes is None:
            return [members]
        return members.reshape(len(members), 1, sum(self.sizes), -1).mT.split(list(self.sizes), 3)

    def expected(self, device: torch.device, with_condition: bool) -> Expected:
        """For a model that predicts the whole target at once."""
        condition = self.condition_on(device) if with_condition else None
        leads = [self.truths(lead, device, condition) for lead in range(self.place.leads)]
        layout = Layout(time=True) if self.stacked else self.layout
        shape = self._predicted_shape
        accepted = [shape, _merged(shape)] if layout.time and not layout.channels_last else [shape]

        def pairs(outputs: Tensor) -> Iterator[Pair]:
            if outputs.shape[1:] not in accepted:
                raise ValueError(
                    f"the prediction has shape {tuple(outputs.shape[1:])} and the target {tuple(shape)}. Pass a "
                    "function that returns the target's shape, as call= for a model or as decode= for a flow."
                )
            members = outputs.reshape(len(outputs), *shape)
            for fields, truths in zip(members.unbind(2) if layout.time else [members], leads, strict=True):
                yield from zip(self.cut(layout.channels_first(fields, 2)), truths, strict=True)

        return Expected(shape[0], pairs)


def _merged(shape: torch.Size) -> torch.Size:
    """`(B, T * C, *grid)` for `(B, T, C, *grid)`."""
    return torch.Size([shape[0], shape[1] * shape[2], *shape[3:]])
