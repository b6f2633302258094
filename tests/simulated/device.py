"""Importing this adds the torch device "sim" to the process, for good. It has to come before any backward pass.

The device refuses tensors of the host, counts its work, and has a generator, streams, pinned memory and graphs. This
module is its `torch.sim`, and offers what `torch.cuda` does under the same names.
"""

import contextlib
import sys

import torch

from . import kernels
from .build import device_library
from .work import QUEUE, Graph

capacity = 16 << 30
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


def Stream(device=None):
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


def _launch_triton_kernels():
    """A kernel in Triton's interpreter is one launch, and works on the device's memory."""
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            QUEUE.launch(lambda args, kwargs: interpret(executor, *args, **kwargs), (args, kwargs))

    GridExecutor.__call__ = launch


torch.ops.load_library(device_library())
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", sys.modules[__name__])
_LIBRARY = torch.library.Library("aten", "IMPL")
kernels.register(_LIBRARY)
with contextlib.suppress(ImportError):
    _launch_triton_kernels()
