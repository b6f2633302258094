"""The stretches of a graph that become row programs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ...ops.nn.row_program import Instruction, Opcode, row_program


@dataclass(eq=False)
class Region:
    """Instructions that run in one sweep over the rows."""

    rows: int
    instructions: list[Instruction] = field(default_factory=list)
    # Per tensor: a node to read, a number, or `[shape, what to start from or None]` for an output.
    tensors: list[Any] = field(default_factory=list)
    splats: dict[Any, Tensor] = field(default_factory=dict)
    reads: dict[fx.Node, Tensor] = field(default_factory=dict)
    node: fx.Node | None = None  # set once it has a place in the graph; from then on it takes no new work

    def input(self, source: Any) -> int:
        if source not in self.tensors:
            self.tensors.append(source)
        return self.tensors.index(source)

    def output(self, shape: Sequence[int], start: fx.Node | float | None = None) -> int:
        self.tensors.append([tuple(shape), start])
        return len(self.tensors) - 1


class Kernel:
    """A finished region. Returns all its tensors; the graph picks the outputs."""

    __name__ = "row_program"

    def __init__(
        self, region: Region, cells: int, instructions: list[Instruction], slots: int, dtype: torch.dtype
    ) -> None:
        self.rows, self.cells, self.slots = region.rows, cells, slots
        first = np.zeros((1, 1), int)
        zero = Instruction(Opcode.splat, first, first[:, :0], tensor=region.input(0.0), places=first[0])
        self.code = torch.from_numpy(np.concatenate([i.encoded() for i in [zero, *instructions]]).astype(np.int32))
        used = {number for i in [zero, *instructions] for number in (i.tensor, i.index)}
        self.template: list[Any] = [None] * len(region.tensors)
        self.sources: list[fx.Node] = []
        self.fed: list[tuple[int, bool]] = []  # each source's place, and whether it is written to
        self.fresh: list[tuple[int, tuple[int, ...], float | None]] = []
        for number, entry in enumerate(region.tensors):
            shape, source = entry if isinstance(entry, list) else (None, entry)
            if number not in used:
                continue
            if isinstance(source, fx.Node):
                self.sources.append(source)
                self.fed.append((number, shape is not None))
            elif shape is None:
                self.template[number] = torch.tensor(source, dtype=dtype, device="cpu")
            else:
                self.fresh.append((number, shape, source))

    def __call__(self, saved: Tensor, *inputs: Tensor) -> list[Tensor]:
        tensors = self.template.copy()
        for (number, written), value in zip(self.fed, inputs, strict=True):
            value = value.to(saved.dtype) if value.dtype == torch.bool else value
            tensors[number] = value.clone(memory_format=torch.contiguous_format) if written else value.contiguous()
        for number, shape, fill in self.fresh:
            tensors[number] = saved.new_empty(shape) if fill is None else saved.new_full(shape, fill)
        row_program(self.code, tensors, saved, self.slots, self.rows, self.cells)
        return tensors
