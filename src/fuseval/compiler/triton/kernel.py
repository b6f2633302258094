"""Launches a generated kernel."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.devices import current
from .regions import MOST_INLINED

BLOCK = 512  # the elements that a block takes, unless one row has more
_VALUES_PER_WARP = 256
_LEAST_WARPS = 4
_MOST_WARPS = 16


@functools.cache
def _jitted(text: str) -> Any:
    import triton

    from . import functions

    # Triton reads a kernel's source through `inspect`, which looks here.
    name = f"<fuseval kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = dict(vars(functions))
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["kernel"])


class Kernel:
    """Returns its outputs. Each is given as a shape, and the number or tensor that the kernel adds to, if any."""

    __name__ = "triton_kernel"

    def __init__(self, text: str, width: int, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
        self.text = text
        self.width = width
        self.columns = 1 << (width - 1).bit_length()
        self.dtypes = dtypes
        self.device = device

    def __call__(
        self, outputs: Sequence[Any], tensors: Sequence[Tensor], sizes: Sequence[int], elements: int
    ) -> list[Tensor]:
        results = []
        for (shape, start), dtype in zip(outputs, self.dtypes, strict=True):
            results.append(torch.empty(shape, dtype=dtype, device=self.device))
            if isinstance(start, Tensor):
                results[-1].copy_(start)
            elif start is not None:
                results[-1].fill_(start)
        if elements:
            self._launch(results, [tensor.resolve_neg() for tensor in tensors], sizes, elements)
        return results

    def _launch(self, results: list[Tensor], tensors: list[Tensor], sizes: Sequence[int], elements: int) -> None:
        import triton.language as tl

        rows = elements // self.width
        per_block = max(1, BLOCK // self.columns)
        strides = [stride for tensor in tensors for stride in tensor.stride()]
        # Division is several times slower in int64. No offset passes a storage's size, nor an operand's by a block.
        reach = max(MOST_INLINED * elements, *(tensor.untyped_storage().nbytes() for tensor in (*results, *tensors)))
        index = tl.int32 if reach < 1 << 30 else tl.int64
        warps = min(max(self.columns // _VALUES_PER_WARP, _LEAST_WARPS), _MOST_WARPS)
        with current(self.device):
            _jitted(self.text)[(-(-rows // per_block),)](
                *results,
                *tensors,
                *strides,
                *sizes,
                rows,
                ROWS=per_block,
                COLUMNS=self.columns,
                INDEX=index,
                num_warps=warps,
            )
