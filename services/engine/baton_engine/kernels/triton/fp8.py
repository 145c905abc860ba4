"""Reads and writes e4m3 floats as plain bytes, because Triton refuses that type on chips before sm_89."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def as_bytes(values: Tensor) -> Tensor:
    """How a kernel is handed a tensor that may be FP8. To `widen` and `narrow`, uint8 always means e4m3."""
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values


@triton.jit
def widen(stored, dtype: tl.constexpr, CONVERTS_FP8: tl.constexpr):
    """A weight, key or value of any stored type as `dtype`, which holds every 8-bit number exactly."""
    if stored.dtype != tl.uint8:
        result = stored.to(dtype)
    elif CONVERTS_FP8:
        result = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
    else:
        # Moved into a float16's fields, the bits give the number / 256, subnormals included.
        bits = stored.to(tl.uint16)
        magnitude = bits & 0x7F
        half = ((bits & 0x80) << 8) | tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7)
        result = (half.to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(dtype)
    return result


@triton.jit
def narrow(x, dtype: tl.constexpr, LARGEST: tl.constexpr):
    """Round float32 to the nearest finite number of a stored type. NaN stays NaN."""
    x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))
    if dtype == tl.uint8:
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        # Drop 20 bits of the fraction, ties to even, and move the exponent's bias from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # At 2**14 float32 counts in steps of 2**-9, as e4m3's subnormals do, so the addition rounds.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        magnitude = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        result = (magnitude | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    else:
        result = x.to(dtype)
    return result
