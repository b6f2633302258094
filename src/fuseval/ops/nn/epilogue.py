"""Pointwise work and reductions over a layer's rows of channels, done while those rows are in the cache.

An epilogue is a list of instructions over registers. Register 0 is the layer's result, and what it holds at the end
is returned. The operands come next, then the constants, then the temporaries. A register is *wide* if it has a
value for each channel, and otherwise has one for each row.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MOST_REGISTERS = 48
NEVER = 1 << 40  # as a `repeat` or a `period`


class Operand(NamedTuple):
    """A contiguous tensor whose row `r // repeat % period` meets the layer's row `r`."""

    repeat: int
    period: int
    wide: bool


class Instruction(NamedTuple):
    opcode: int  # a `Primitive`, or a `Reduction` over the channels
    wide: bool
    result: int
    inputs: Sequence[int]


def encoded(operands: Sequence[Operand], constants: Sequence[float], instructions: Sequence[Instruction]) -> Tensor:
    """The code that the kernels take."""
    highest = max(instruction.result for instruction in instructions)
    temporaries = max(0, highest - len(operands) - len(constants))
    code = [len(operands), len(constants), temporaries, len(instructions)]
    code += [number for operand in operands for number in operand]
    code += struct.unpack(f"{len(constants)}q", struct.pack(f"{len(constants)}d", *constants))
    for opcode, wide, result, inputs in instructions:
        code += [opcode, wide, result, *[*inputs, 0, 0][:3]]
    return torch.tensor(code, dtype=torch.int64, device="cpu")
