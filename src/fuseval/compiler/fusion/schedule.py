"""Orders a region's instructions, and places its registers, so that the work stays in the cache.

Instructions are emitted on demand, in slices, starting from what leaves the region. That drops dead
work, and lets a wide intermediate result be used up piece by piece. A register of an earlier region is
computed again if that is cheaper than a trip through memory.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ops.nn.primitives import Primitive
from ...ops.nn.row_program import Instruction, Opcode
from .regions import Region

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
        self.maker, self.row = np.full(registers, -1), np.zeros(registers, int)
        self.cheap: list[bool] = []
        cost = np.zeros(registers)  # of having a register in a later region
        for number, (_, instruction) in enumerate(self.makers):
            results = instruction.results
            self.maker[results], self.row[results] = number, np.arange(len(results))[:, None]
            own = _cycles(instruction)
            again = own + cost[np.unique(instruction.operands)].sum() / max(results.size, 1)
            self.cheap.append(again < _SAVE_AND_RESTORE)
            cost[results] = min(again, _SAVE_AND_RESTORE)
        self.slot, self.slots = np.full(registers, -1), 0
        self.programs = [self._program(region) for region in reversed(regions)][::-1]

    def _program(self, region: Region) -> tuple[int, list[Instruction]]:
        self.region, self.emitted, self.present = region, list[Instruction](), self.maker < 0
        for instruction in region.instructions:
            if not instruction.results.size:
                self._need(instruction.operands)
                self.emitted.append(instruction)
        # What later regions need has mostly been saved on the way.
        for instruction in reversed(region.instructions):
            self._need(instruction.results[self.slot[instruction.results] >= 0])
        return _placed(self.emitted, len(self.slot))

    def _need(self, registers: np.ndarray) -> None:
        registers = np.unique(registers[~self.present[registers]])
        makers = self.maker[registers]
        for number in np.unique(makers):
            absent = registers[(makers == number) & ~self.present[registers]]
            home, instruction = self.makers[number]
            if not absent.size:
                continue
            if home is not self.region and not self.cheap[number]:
                new = absent[self.slot[absent] < 0]
                self.slot[new], self.slots = self.slots + np.arange(len(new)), self.slots + len(new)
                self._emit(
                    Instruction(Opcode.restore, absent[:, None], absent[:, None][:, :0], places=self.slot[absent])
                )
                continue
            # A read's rows are positions in its tensor, so it can't be cut.
            rows = (
                np.arange(len(instruction.results))
                if instruction.opcode == Opcode.read
                else np.unique(self.row[absent])
            )
            step = (
                (_SLICE // _SHARING // instruction.operands.shape[1] + 1) * _SHARING
                if instruction.operands.size
                else len(rows)
            )
            tensor, index = (
                i if i < 0 else self.region.input(home.tensors[i]) for i in (instruction.tensor, instruction.index)
            )
            for some in np.split(rows, range(step, len(rows), step)):
                results, operands = instruction.results[some], instruction.operands[some]
                self._need(operands)
                places = None if instruction.places is None else instruction.places[some]
                self._emit(Instruction(instruction.opcode, results, operands, instruction.depth, tensor, index, places))
                if home is self.region and (passed := results[self.slot[results] >= 0][:, None]).size:
                    self._emit(Instruction(Opcode.save, passed[:, :0], passed, places=self.slot[passed[:, 0]]))

    def _emit(self, instruction: Instruction) -> None:
        self.emitted.append(instruction)
        self.present[instruction.results] = True


def _cycles(instruction: Instruction) -> int:
    if instruction.opcode in (Opcode.dot, Opcode.product):
        return instruction.depth
    return _SLOWEST if Primitive.exp < instruction.opcode < len(Primitive) else _CYCLES.get(instruction.opcode, 2)


def _sharing(dot: Instruction) -> Instruction:
    """As a `shared_dot`, if it is one with its factors in either order."""
    for shift in (0, dot.depth) if len(dot.operands) % _SHARING == 0 else ():
        factors = dot.operands[:, shift : shift + dot.depth].reshape(-1, _SHARING, dot.depth)
        if (factors == factors[:, :1]).all():
            return replace(dot, opcode=Opcode.shared_dot, operands=np.roll(dot.operands, shift, 1))
    return dot


def _placed(instructions: list[Instruction], registers: int) -> tuple[int, list[Instruction]]:
    """Give each register a place, reusing first those that were freed last."""
    last, place = np.full(registers, -1), np.full(registers, _SINK)
    for step, instruction in enumerate(instructions):
        last[instruction.operands] = step
    last[0], place[0] = len(instructions), 0
    free, used, placed = np.empty(0, int), _SINK + 1, []
    for step, instruction in enumerate(instructions):
        wanted = instruction.results[last[instruction.results] >= 0]
        if (short := len(wanted) - len(free)) > 0:
            free, used = np.append(used + np.arange(short), free), used + short
        free, place[wanted] = free[: len(free) - len(wanted)], np.sort(free[len(free) - len(wanted) :])
        moved = replace(instruction, results=place[instruction.results], operands=place[instruction.operands])
        placed.append(_sharing(moved) if moved.opcode == Opcode.dot else moved)
        free = np.append(free, place[np.unique(instruction.operands[last[instruction.operands] == step])])
    return used, placed
