from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rk_stage import MAX_SLOPES
from .blocks import positions, read


@triton.jit
def kernel(out, x, k0, k1, k2, k3, w0, w1, w2, w3, size, BLOCK: tl.constexpr):
    # out = x + Σ wⱼ kⱼ
    at = positions(tl.program_id(0), BLOCK)
    inside = at < size
    step = w0 * read(k0 + at, inside)
    if k1 is not None:
        step += w1 * read(k1 + at, inside)
    if k2 is not None:
        step += w2 * read(k2 + at, inside)
    if k3 is not None:
        step += w3 * read(k3 + at, inside)
    tl.store(out + at, read(x + at, inside) + step, mask=inside)


def launch(x: Tensor, slopes: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    out, spare = torch.empty_like(x), MAX_SLOPES - len(slopes)
    terms = *slopes, *[None] * spare, *map(float, weights), *[0.0] * spare
    if x.numel():
        kernel[(triton.cdiv(x.numel(), 1024),)](out, x, *terms, x.numel(), BLOCK=1024)
    return out
