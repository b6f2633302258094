import triton
import triton.language as tl
from torch import Tensor

from .blocks import positions, read


@triton.jit
def kernel(out, x, scale, shift, size, channels, points, BLOCK: tl.constexpr):
    # out = x scale[channel] + shift[channel]
    at = positions(tl.program_id(0), BLOCK)
    inside = at < size
    channel = at // points % channels
    tl.store(
        out + at, read(x + at, inside) * read(scale + channel, inside) + read(shift + channel, inside), mask=inside
    )


def launch(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    sizes = x.numel(), len(scale), x[0, 0].numel()
    kernel[(triton.cdiv(x.numel(), 1024),)](out, x, scale.float(), shift.float(), *sizes, BLOCK=1024)
    return out
