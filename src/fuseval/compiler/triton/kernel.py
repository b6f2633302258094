"""Compiles and launches generated kernels."""

import contextlib
import functools
import hashlib
import linecache
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ...ops.devices import current
from ..nodes import meta_of
from ..sizes import Dim, Size, evaluate, quotient
from .regions import MOST_INLINED
from .source import Source

BLOCK = 512  # the elements that a block takes, unless one row has more
_VALUES_PER_WARP = 256
_LEAST_WARPS = 4
_MOST_WARPS = 16
_ALIGNED = 16  # Triton compiles a kernel anew when an integer becomes, or stops being, 1 or a multiple of this
_ODD_SIZES: Any = defaultdict(lambda: _ALIGNED + 1)


@functools.cache
def _jitted(text: str, unspecialized: tuple[int, ...]) -> Any:
    import triton

    from . import functions

    # Triton reads a kernel's source through `inspect`, which looks here.
    name = f"<fuseval kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = dict(vars(functions))
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["kernel"], do_not_specialize=list(unspecialized))


def _varies_in_alignment(number: Dim | None) -> bool:
    return number is None or (isinstance(number, Size) and bool(number.factor % _ALIGNED or number.offset % _ALIGNED))


class Kernel:
    """Returns its outputs. Each is given as a shape, and the number or tensor that the kernel adds to, if any."""

    __name__ = "triton_kernel"

    def __init__(self, source: Source) -> None:
        import triton.language as tl

        region = source.region
        outputs = list(map(meta_of, source.outputs))
        inputs = list(map(meta_of, source.tensors))
        self.dtypes = [meta.dtype for meta in outputs]
        self.device = outputs[0].device
        self.width = region.width or 1
        columns = 1 << (self.width - 1).bit_length()
        self.rows_per_block = max(1, BLOCK // columns)
        warps = min(max(columns // _VALUES_PER_WARP, _LEAST_WARPS), _MOST_WARPS)
        options = {"ROWS": self.rows_per_block, "COLUMNS": columns, "num_warps": warps}
        # Division is several times slower in int64.
        self.options = options | {"INDEX": tl.int32}
        self.wide_options = options | {"INDEX": tl.int64}

        pointers = [meta.dtype for meta in (*outputs, *inputs)]
        strides = [
            None if length == 1 else stride
            for meta in inputs
            for length, stride in zip(meta.shape, meta.strides, strict=True)
        ]
        integers = [*strides, *source.sizes, quotient(region.size, self.width)]
        unspecialized = [at for at, number in enumerate(integers, len(pointers)) if _varies_in_alignment(number)]
        self.function = _jitted(source.text, tuple(unspecialized))
        self.likely_arguments = *pointers, *(evaluate(number or 0, _ODD_SIZES) for number in integers)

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
        rows = elements // self.width
        strides = [stride for tensor in tensors for stride in tensor.stride()]
        # No offset passes a storage's size, nor an operand's by a block.
        reach = max(MOST_INLINED * elements, *[tensor.untyped_storage().nbytes() for tensor in results + tensors])
        options = self.options if reach < 1 << 30 else self.wide_options
        with current(self.device):
            self.function[(-(-rows // self.rows_per_block),)](*results, *tensors, *strides, *sizes, rows, **options)

    def precompile(self) -> None:
        """For the strides of the trace. A launch with others compiles again, and a launch raises any error."""
        with contextlib.suppress(Exception), current(self.device):
            compiled = self.function.warmup(*self.likely_arguments, grid=(1,), **self.options)
            compiled[1, 1, 1]  # builds its launcher


def precompile(kernels: Sequence[Kernel]) -> None:
    """Side by side. Each takes some tenths of a second, most of them in other processes or without Python's lock."""
    distinct = {
        (kernel.function, kernel.likely_arguments): kernel for kernel in kernels if kernel.device.type == "cuda"
    }
    with ThreadPoolExecutor(thread_name_prefix="fuseval-compiler") as pool:
        list(pool.map(Kernel.precompile, distinct.values()))
