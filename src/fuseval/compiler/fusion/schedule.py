"""Orders a region's instructions, and places its registers, so that the work stays in the cache.

Instructions are emitted on demand, in slices, starting from what leaves the region. That drops dead
work, and lets a wide intermediate result be used up piece by piece. A register of an earlier region is
computed again if that is cheaper than a trip through memory.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...ops.nn.primitives import Primitive
from ...ops.nn.row_program import Instruction, Opcode
from .regions import Region

Numbers = NDArray[np.int64]

_SLICE = 1024  # registers that one slice of an instruction reads
_SHARING = 4  # rows of a `shared_dot` that have a factor in common
_SINK = 1  # the place for results that nobody reads; that of zero is 0

# Rough cycles per register. A dot or a product costs its depth.
_SAVE_AND_RESTORE = 28
_CYCLES: dict[int, int] = {Opcode.read: 5, Primitive.div: 6, Primitive.sqrt: 8, Primitive.exp: 10}
_SLOWEST = 20  # the primitives after `exp`


class Schedule:
    """For all regions over one count of rows. `programs` has, for each, its register count and instructions."""

    def __init__(self, regions: Sequence[Region], registers: int) -> None:
        self.makers = [(region, instruction) for region in regions for instruction in region.instructions]
        # For each register: the instruction that makes it, the row in that, and the slot that it is saved to.
        self.maker: Numbers = np.full(registers, -1)
        self.row: Numbers = np.zeros(registers, np.int64)
        self.slot: Numbers = np.full(registers, -1)
        self.slots = 0
        self.cheap: list[bool] = []
        cost = np.zeros(registers)  # of having a register in a later region
        for number, (_, instruction) in enumerate(self.makers):
            results = instruction.results
            self.maker[results] = number
            self.row[results] = np.arange(len(results))[:, None]
            again = _cycles(instruction) + float(cost[_distinct(instruction.operands)].sum()) / max(results.size, 1)
            self.cheap.append(again < _SAVE_AND_RESTORE)
            cost[results] = min(again, _SAVE_AND_RESTORE)
        self.programs = [self._program(region) for region in reversed(regions)][::-1]

    def _program(self, region: Region) -> tuple[int, list[Instruction]]:
        self.region = region
        self.emitted: list[Instruction] = []
        self.present: NDArray[np.bool_] = self.maker < 0
        for instruction in region.instructions:
            if not instruction.results.size:
                self._need(instruction.operands)
                self.emitted.append(instruction)
        # What later regions need has mostly been saved on the way.
        for instruction in reversed(region.instructions):
            self._need(self._passed_on(instruction.results))
        return _placed(self.emitted, len(self.slot))

    def _passed_on(self, registers: Numbers) -> Numbers:
        return registers[self.slot[registers] >= 0]

    def _need(self, registers: Numbers) -> None:
        registers = _distinct(registers[~self.present[registers]])
        makers: Numbers = self.maker[registers]
        for number in _distinct(makers).tolist():
            own: Numbers = registers[makers == number]
            absent: Numbers = own[~self.present[own]]
            home, instruction = self.makers[number]
            if absent.size and (home is self.region or self.cheap[number]):
                self._compute(absent, home, instruction)
            elif absent.size:
                self._restore(absent)

    def _restore(self, registers: Numbers) -> None:
        new: Numbers = registers[self.slot[registers] < 0]
        self.slot[new] = np.arange(self.slots, self.slots + len(new))
        self.slots += len(new)
        column: Numbers = registers[:, None]
        self._emit(Instruction(Opcode.restore, column, column[:, :0], places=self.slot[registers]))

    def _compute(self, registers: Numbers, home: Region, instruction: Instruction) -> None:
        # A read's rows are positions in its tensor, so it can't be cut.
        whole = instruction.opcode == Opcode.read
        rows: Numbers = np.arange(len(instruction.results)) if whole else _distinct(self.row[registers])
        inputs = instruction.operands.shape[1]
        step = (_SLICE // _SHARING // inputs + 1) * _SHARING if inputs else len(rows)
        tensor, index = (
            i if i < 0 else self.region.input(home.tensors[i]) for i in (instruction.tensor, instruction.index)
        )
        for start in range(0, len(rows), step):
            some: Numbers = rows[start : start + step]
            results: Numbers = instruction.results[some]
            operands: Numbers = instruction.operands[some]
            self._need(operands)
            places = None if instruction.places is None else instruction.places[some]
            self._emit(Instruction(instruction.opcode, results, operands, instruction.depth, tensor, index, places))
            if home is self.region and (passed := self._passed_on(results)).size:
                column: Numbers = passed[:, None]
                self._emit(Instruction(Opcode.save, column[:, :0], column, places=self.slot[passed]))

    def _emit(self, instruction: Instruction) -> None:
        self.emitted.append(instruction)
        self.present[instruction.results] = True


def _distinct(numbers: Numbers) -> Numbers:
    """As `np.unique`, whose hash table takes several times as long for these."""
    ordered: Numbers = np.sort(numbers, axis=None)
    first = np.ones(len(ordered), np.bool_)
    first[1:] = ordered[1:] != ordered[:-1]
    return ordered[first]


def _cycles(instruction: Instruction) -> int:
    if instruction.opcode in (Opcode.dot, Opcode.product):
        return instruction.depth
    return _SLOWEST if Primitive.exp < instruction.opcode < len(Primitive) else _CYCLES.get(instruction.opcode, 2)


def _sharing(dot: Instruction) -> Instruction:
    """As a `shared_dot`, if it is one with its factors in either order."""
    for shift in (0, dot.depth) if len(dot.operands) % _SHARING == 0 else ():
        factors: Numbers = dot.operands[:, shift : shift + dot.depth].reshape(-1, _SHARING, dot.depth)
        if (factors == factors[:, :1]).all():
            return replace(dot, opcode=Opcode.shared_dot, operands=np.roll(dot.operands, shift, 1))
    return dot


def _placed(instructions: list[Instruction], registers: int) -> tuple[int, list[Instruction]]:
    """Give each register a place, reusing first those that were freed last."""
    last: Numbers = np.full(registers, -1)  # the step that reads it last
    place: Numbers = np.full(registers, _SINK)
    for step, instruction in enumerate(instructions):
        last[instruction.operands] = step
    last[0] = len(instructions)
    place[0] = 0
    free: list[int] = []
    used = _SINK + 1
    placed = []
    for step, instruction in enumerate(instructions):
        results: Numbers = instruction.results
        operands: Numbers = instruction.operands
        wanted: Numbers = results[last[results] >= 0]
        if (short := len(wanted) - len(free)) > 0:
            free[:0] = range(used, used + short)
            used += short
        kept = len(free) - len(wanted)
        place[wanted] = sorted(free[kept:])
        del free[kept:]
        moved = replace(instruction, results=place[results], operands=place[operands])
        placed.append(_sharing(moved) if moved.opcode == Opcode.dot else moved)
        free += place[_distinct(operands[last[operands] == step])].tolist()
    return used, placed
