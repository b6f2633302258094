"""From instructions over numbered cells to runnable row programs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ...ops.row_program import Instruction, Opcode, row_program

_SINK = 1  # where results that nobody reads are put; cell 0 is zero


@dataclass(eq=False)
class Region:
    """Instructions that run in one sweep over the rows. As a node of a graph, it is called with its inputs."""

    rows: int
    instructions: list[Instruction] = field(default_factory=list)
    # Per tensor: a node to read, a number, or `(shape, node to start from or None)` for an output.
    tensors: list[Any] = field(default_factory=list)
    splats: dict[Any, Tensor] = field(default_factory=dict)
    reads: dict[fx.Node, Tensor] = field(default_factory=dict)
    node: fx.Node | None = None  # set once it has a place in the graph; from then on it takes no more inputs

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

    def __init__(self, region: Region, instructions: list[Instruction], slots: int) -> None:
        self.rows, self.slots = region.rows, slots
        zero = Instruction(Opcode.splat, *np.hsplit(np.zeros((1, 1), int), [1]), tensor=region.input(0.0), places=np.zeros(1, int))
        self.cells, placed = _allocate(instructions)
        self.code = torch.from_numpy(np.concatenate([i.encoded() for i in [zero, *placed]]).astype(np.int32))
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
                self.template[number] = torch.tensor(source, dtype=torch.float32, device="cpu")
            else:
                self.fresh.append((number, shape, source))

    def __call__(self, saved: Tensor, *inputs: Tensor) -> list[Tensor]:
        tensors = self.template.copy()
        for (number, written), value in zip(self.fed, inputs, strict=True):
            value = value.float() if value.dtype == torch.bool else value
            tensors[number] = value.clone(memory_format=torch.contiguous_format) if written else value.contiguous()
        for number, shape, fill in self.fresh:
            tensors[number] = saved.new_empty(shape) if fill is None else saved.new_full(shape, fill)
        row_program(self.code, tensors, saved, self.slots, self.rows, self.cells)
        return tensors


def kernels(regions: Sequence[Region], cells: int) -> tuple[list[Kernel], int]:
    """Drop dead work, and pass on the cells that later regions need. Also returns how many those are."""
    live, home = np.zeros(cells, bool), np.full(cells, -1)
    lists: list[list[Instruction]] = []
    for number, region in reversed(list(enumerate(regions))):
        lists.insert(0, [])
        for instruction in reversed(region.instructions):
            keep = live[instruction.results].any(1) if instruction.results.size else np.ones(len(instruction.operands), bool)
            if keep.any():
                keep = keep | (instruction.opcode == Opcode.read)  # its rows are positions
                places = None if instruction.places is None else instruction.places[keep]
                lists[0].append(replace(instruction, results=instruction.results[keep], operands=instruction.operands[keep], places=places))
                live[instruction.operands[keep]], home[instruction.results] = True, number
        lists[0].reverse()

    slot, slots = np.full(cells, -1), 0
    for number, instructions in enumerate(lists):
        present = home == number
        present[0], lists[number] = True, []
        for instruction in instructions:
            if (absent := np.unique(instruction.operands[~present[instruction.operands]])).size:
                present[absent], new = True, absent[slot[absent] < 0]
                slot[new], slots = slots + np.arange(len(new)), slots + len(new)
                lists[number].append(Instruction(Opcode.restore, absent[:, None], absent[:, None][:, :0], places=slot[absent]))
            lists[number].append(instruction)
    for number, instructions in enumerate(lists):
        lists[number] = []
        for instruction in instructions:
            lists[number].append(instruction)
            passed = instruction.results[slot[instruction.results] >= 0]
            if passed.size and instruction.opcode != Opcode.restore:
                lists[number].append(Instruction(Opcode.save, passed[:, None][:, :0], passed[:, None], places=slot[passed]))
    return [Kernel(region, instructions, slots) for region, instructions in zip(regions, lists, strict=True)], slots


def _allocate(instructions: list[Instruction]) -> tuple[int, list[Instruction]]:
    """Give each cell a place, reusing first those that were freed last: they are still in the cache."""
    size = 1 + max((int(part.max()) for i in instructions for part in (i.results, i.operands) if part.size), default=0)
    last, place = np.full(size, -1), np.full(size, _SINK)
    for step, instruction in enumerate(instructions):
        last[instruction.operands] = step
    last[0], place[0] = len(instructions), 0
    free, used, placed = np.empty(0, int), _SINK + 1, []
    for step, instruction in enumerate(instructions):
        wanted = instruction.results[last[instruction.results] >= 0]
        if (short := len(wanted) - len(free)) > 0:
            free, used = np.append(used + np.arange(short), free), used + short
        free, taken = np.split(free, [len(free) - len(wanted)])
        place[wanted] = np.sort(taken)
        placed.append(replace(instruction, results=place[instruction.results], operands=place[instruction.operands]))
        free = np.append(free, place[np.unique(instruction.operands[last[instruction.operands] == step])])
    return used, placed
