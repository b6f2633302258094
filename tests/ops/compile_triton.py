"""Compile, without a GPU, every specialisation that the launchers ask for below. Prints a line for each."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from fuseval.ops.scoring.triton import denormalize, ensemble_stats, field_stats, rk_stage

NAMES = {"float32": "fp32", "float64": "fp64", "float16": "fp16", "bfloat16": "bf16", "bool": "i1", "int64": "i64"}


def compile_instead(kernel, *args, grid, warmup, num_warps=4, **constants):
    signature = dict.fromkeys(kernel.arg_names, "constexpr")
    for name, value in zip(kernel.arg_names, args, strict=False):
        if isinstance(value, torch.Tensor):
            signature[name] = "*" + NAMES[str(value.dtype).removeprefix("torch.")]
        elif isinstance(value, float):
            signature[name] = "fp32"
        elif value in (None, 1):  # as the JIT specialises them
            constants[name] = value
        else:
            signature[name] = "i32" if value < 2**31 else "i64"
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    binary = triton.compile(ASTSource(kernel, signature, constants), target, {"num_warps": num_warps})
    print(kernel.fn.__module__.rpartition(".")[2], len(binary.asm["cubin"]))


JITFunction.run = compile_instead
for dtype, members, shape, full in [
    (torch.float32, 1, (1, 1, 1), False),
    (torch.bfloat16, 3, (2, 2, 9, 20, 30), True),
    (torch.float16, 1, (2, 2, 2**15, 2**16), True),
]:
    x = torch.empty(members, *shape, dtype=dtype, device="meta")
    scale = x.new_empty(shape[1], dtype=torch.float64)
    mask, maybe = (x[0].bool(), scale) if full else (None, None)
    weights = x[0, :, :1].double() if full else None
    rk_stage.launch(x, [x] * members, [0.5] * members)
    denormalize.launch(x[0].float(), x[0], scale, scale)
    field_stats.launch(x, x[0], mask, weights, maybe, maybe, list(shape[2:]) * full)
    ensemble_stats.launch(x.expand(3, *shape), x[0], mask, weights, maybe)
