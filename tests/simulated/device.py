"""Importing this adds the torch device "sim" to the process, for good. It has to come before any backward pass.

The device refuses tensors of the host, counts its work, and has a generator, streams, pinned memory and graphs. This
module is its `torch.sim`, and offers what `torch.cuda` does under the same names.
"""

import contextlib
import dataclasses
import math
import sys
from types import SimpleNamespace

import torch

from . import kernels
from .build import cuda_module, device_library
from .work import QUEUE, Graph

capacity = 16 << 30
# For counting alone, since Triton's interpreter is slow: of a kernel that has many blocks, only so many run.
blocks_that_run = math.inf
_FEW_BLOCKS = 8
SIMGraph = Graph


def is_available():
    return True


is_initialized = is_available


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def device(index):
    return contextlib.nullcontext()


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def synchronize(device=None):
    if QUEUE.busy or QUEUE.capture:
        QUEUE.sync("synchronize")


def get_sync_debug_mode():
    return QUEUE.sync_mode


def set_sync_debug_mode(mode):
    QUEUE.sync_mode = {"default": 0, "error": 2}.get(mode, mode)


def manual_seed_all(seed):
    kernels.GENERATOR.manual_seed(seed)


def get_rng_state(device=None):
    return kernels.GENERATOR.get_state()


def set_rng_state(state, device=None):
    kernels.GENERATOR.set_state(state)


def empty_cache():
    pass


def Stream(device=None, priority=0):
    return torch.Stream("sim")


def stream(side):
    return side


def current_stream(device=None):
    return torch.accelerator.current_stream()


def memory_allocated(device=None):
    return torch.ops.simulated.allocated()


memory_reserved = memory_allocated


def mem_get_info(device=None):
    return capacity - memory_allocated(), capacity


def use_cuda_kernels(patch):
    """Score potentials as a GPU with the CUDA extension does, through `patch`, a `pytest.MonkeyPatch`."""
    from fuseval import ops

    def launcher(kernel):
        return lambda *args: QUEUE.launch(kernel, args)

    names = "atomization", "error_stats"
    module = SimpleNamespace(**{name: launcher(getattr(cuda_module(), name)) for name in names})
    patch.setattr("fuseval.ops.dispatch.has_cuda_kernels", lambda kind: kind == "sim")
    patch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    for name in names:
        patch.setitem(getattr(ops, name).__globals__, "cuda_kernels", lambda: module)


def _launch_triton_kernels():
    """A kernel in Triton's interpreter is one launch, and works on the device's memory."""
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    # It computes each integer op a second time, for an assertion that only debugging turns on.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        blocks, *further = executor.grid

        def run(args, kwargs):
            executor.grid = (blocks if blocks <= _FEW_BLOCKS else min(blocks, blocks_that_run), *further)
            interpret(executor, *args, **kwargs)

        with torch._C.DisableTorchFunction():
            QUEUE.launch(run, (args, kwargs))

    GridExecutor.__call__ = launch


torch.ops.load_library(device_library())
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", sys.modules[__name__])
_LIBRARY = torch.library.Library("aten", "IMPL")
kernels.register(_LIBRARY)
with contextlib.suppress(ImportError):
    _launch_triton_kernels()
