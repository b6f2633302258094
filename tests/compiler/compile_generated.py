"""Compile generated kernels for sm_80 and sm_90 without a GPU, and print what each spills."""

import re
import subprocess
import tempfile

import torch
import triton
from compiler.test_triton import CASES, activations, messages
from torch.nn import functional
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from fuseval.compiler import Input, Optimizations, Snapshot, Variant
from fuseval.compiler.program import Program
from fuseval.compiler.tracing.tracer import record

POINTERS = {torch.float32: "*fp32", torch.int64: "*i64", torch.bool: "*i1"}


def compile_instead(kernel, *args, grid, warmup, num_warps, **constants):
    signature = dict.fromkeys(kernel.arg_names, "constexpr")
    for name, value in zip(kernel.arg_names, args, strict=False):
        if isinstance(value, torch.Tensor):
            signature[name] = POINTERS[value.dtype]
        elif value == 1:  # as the JIT specialises it
            constants[name] = value
        else:
            signature[name] = "i32"
    for capability in (80, 90):
        target = GPUTarget("cuda", capability, 32)
        ptx = triton.compile(ASTSource(kernel, signature, constants), target, {"num_warps": num_warps}).asm["ptx"]
        with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
            print(ptx, file=file, flush=True)
            architecture = re.search(r"\.target (\w+)", ptx)[1]
            command = [get_ptxas(capability).path, "-v", f"-arch={architecture}", file.name, "-o", "/dev/null"]
            report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        print(architecture, sum(map(int, re.findall(r"(\d+) bytes spill stores", report))), "bytes spilled")


JITFunction.run = compile_instead
for function, shape in [
    (activations, (3, 6, 5)),
    (messages, (3, 6, 5)),
    (CASES["sums as pieces"][0], (3, 6, 5)),
    (lambda x, y, i: (x / y).sqrt().softmax(-1), (3, 100)),
    (lambda x, y, i: functional.silu(functional.group_norm(x + y, 2, y[0, :, 0], y[0, :, 1])), (2, 16, 1024)),
]:
    tensors = torch.randn(shape), torch.randn(shape), torch.tensor([0, 1, 1, 0])
    recording = record(lambda *values, function=function: ([function(*values)], None), tensors, Snapshot())
    variant = Variant(recording.trace, [recording.trace], [Input()] * len(tensors))
    Program(variant.staged(Optimizations(triton=True)), recording)(tensors, [])
