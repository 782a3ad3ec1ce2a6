"""Only ranks with a GPU import this."""

import torch
import triton
import triton.language as tl


@triton.jit
def _scale(x, weight, out, size, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    inside = index < size
    tl.store(out + index, tl.load(x + index, inside) * tl.load(weight + index, inside), inside)


def scale(x, weight):
    out = torch.empty_like(x)
    _scale[(1,)](x, weight, out, len(x), triton.next_power_of_2(len(x)))
    return out
