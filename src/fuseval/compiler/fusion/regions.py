"""The parts of a graph that become row programs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from ...ops.nn.row_program import Instruction, Opcode, row_program
from ..sizes import Shape


class Output(NamedTuple):
    """A tensor that a region writes, or adds to."""

    shape: Shape
    start: fx.Node | float | None  # what it holds before
    number: int


@dataclass(eq=False)
class Region:
    """Instructions that run in one sweep over the rows."""

    instructions: list[Instruction] = field(default_factory=list)
    tensors: list[fx.Node | float | Output] = field(default_factory=list)
    splats: dict[Any, np.ndarray] = field(default_factory=dict)
    reads: dict[fx.Node, np.ndarray] = field(default_factory=dict)
    node: fx.Node | None = None  # set once it has a place in the graph; from then on it takes no new work

    def input(self, source: Any) -> int:
        if source not in self.tensors:
            self.tensors.append(source)
        return self.tensors.index(source)

    def output(self, shape: Shape, start: fx.Node | float | None = None) -> int:
        self.tensors.append(Output(shape, start, len(self.tensors)))
        return len(self.tensors) - 1


class RowProgram:
    """A finished region. It returns all its tensors, and the graph picks the outputs.

    Its arguments are the memory for saved registers, the number of rows, and its `sources`: tensors, and the shapes
    of those to make.
    """

    __name__ = "row_program"

    def __init__(
        self, region: Region, registers: int, instructions: list[Instruction], slots: int, dtype: torch.dtype
    ) -> None:
        self.registers = registers
        self.slots = slots
        first = np.zeros((1, 1), int)
        zero = Instruction(Opcode.splat, first, first[:, :0], tensor=region.input(0.0), places=first[0])
        instructions = [zero, *instructions]
        self.code = torch.from_numpy(np.concatenate([i.encoded() for i in instructions], dtype=np.int32))
        self.indexed = sorted({instruction.tensor for instruction in instructions if instruction.index >= 0})
        self.template: list[Any] = [None] * len(region.tensors)
        self.sources: list[Any] = []
        self.places: list[tuple[int, str, Any]] = []  # for each source: its tensor, how to get that, and a fill
        for number in sorted(
            {n for instruction in instructions for n in (instruction.tensor, instruction.index)} - {-1}
        ):
            entry = region.tensors[number]
            if isinstance(entry, float):
                self.template[number] = torch.tensor(entry, dtype=dtype, device="cpu")
            elif isinstance(entry, fx.Node):
                self._take(entry, number, "read")
            elif isinstance(entry.start, fx.Node):
                self._take(entry.start, number, "copy")
            else:
                self._take(list(entry.shape), number, "make", entry.start)

    def _take(self, source: Any, number: int, how: str, fill: float | None = None) -> None:
        self.sources.append(source)
        self.places.append((number, how, fill))

    def __call__(self, saved: Tensor, rows: int, *sources: Any) -> list[Tensor]:
        tensors = self.template.copy()
        for (number, how, fill), source in zip(self.places, sources, strict=True):
            if how == "read":
                tensors[number] = (source.to(saved.dtype) if source.dtype is torch.bool else source).contiguous()
            elif how == "copy":
                tensors[number] = source.clone(memory_format=torch.contiguous_format)
            else:
                tensors[number] = saved.new_empty(source) if fill is None else saved.new_full(source, fill)
        depths = [0] * len(tensors)
        for number in self.indexed:
            depths[number] = tensors[number].shape[0]
        row_program(self.code, tensors, depths, saved, self.slots, rows, self.registers)
        return tensors
