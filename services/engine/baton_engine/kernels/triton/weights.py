"""Reads a tile of a weight in any layout, and turns it into the activations' type in registers."""

from math import gcd
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.triton.fp8 import as_bytes, widen
from baton_engine.kernels.weight import FP4, Weight


def weight_arguments(weight: Weight) -> list[Tensor | None]:
    """The tensors that `load_weights` takes."""
    factors = (weight.scales, weight.offsets, weight.multipliers, weight.offset_multipliers)
    return [None if tensor is None else as_bytes(tensor) for tensor in (weight.values, weight.high_bits, *factors)]


def weight_constants(weight: Weight, depth: int) -> dict[str, Any]:
    """The constants that `load_weights` takes, for tiles of `depth` columns."""
    encoding, subgroup_size = weight.encoding, weight.subgroup_size or weight.group_size
    if encoding is None or encoding.bits == 8:
        codes, levels = "plain", (encoding.zero_point if encoding else 0, 0)
    elif encoding.levels is None:
        codes, levels = "linear", (encoding.zero_point, 0)
    elif encoding == FP4:
        codes, levels = "fp4", (0, 0)
    else:
        table = bytes(level % 256 for level in encoding.levels)
        low, high = (int.from_bytes(half, "little", signed=True) for half in (table[:8], table[8:]))
        codes, levels = "table", (low, high)
    return {
        "WIDTH": weight.width,
        "CODES": codes,
        "BITS": encoding.bits if encoding else 0,
        "LEVELS": levels[0],
        "MORE_LEVELS": levels[1],
        "GROUP_SIZE": weight.group_size,
        "SUBGROUP_SIZE": subgroup_size,
        "RUN": depth if subgroup_size >= weight.width else gcd(depth, subgroup_size),
        "DEPTH": depth,
    }


@triton.jit
def load_weights(
    values, high_bits, scales, offsets, multipliers, offset_multipliers, output, live, start, dtype: tl.constexpr,
    WIDTH: tl.constexpr, CODES: tl.constexpr, BITS: tl.constexpr, LEVELS: tl.constexpr, MORE_LEVELS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SUBGROUP_SIZE: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr,
    RAGGED: tl.constexpr, CONVERTS_FP8: tl.constexpr,
):  # fmt: skip
    """DEPTH columns from `start` on, of the rows `output`, [rows, 1]. Each RUN of columns has one scale and offset.

    LEVELS is the zero point, or with MORE_LEVELS the table. Row scales are left to the caller, and so are the other
    scales if it gives None. With RAGGED the tile may reach beyond the weight.
    """
    if CODES == "plain":
        levels = widen(load_bytes(values, output, live, start, WIDTH, DEPTH, RAGGED), dtype, CONVERTS_FP8)
        if LEVELS != 0:
            levels -= LEVELS
    else:
        # Two codes travel in one 32-bit word, as the two 16-bit numbers that they will become.
        pairs = load_bytes(values, output, live, start // 2, WIDTH // 2, DEPTH // 2, RAGGED).to(tl.int32) * 0x1001
        if CODES == "fp4":
            levels = _fp4_levels(pairs, dtype)
        else:
            pairs &= 0x000F000F
            if BITS > 4:
                pairs |= _high_bits(high_bits, output, live, start, WIDTH, BITS - 4, DEPTH, RAGGED) << 4
            if CODES == "table":
                levels = _table_levels(_halves(pairs), LEVELS, MORE_LEVELS).to(dtype)
            else:
                # Centred levels keep the rounding of a scale and of its offset from adding up.
                levels = _linear_levels(pairs, LEVELS if offsets is None else 1 << (BITS - 1), dtype)
    if scales is not None:
        column = start + RUN * tl.arange(0, DEPTH // RUN)[None, :]
        if RAGGED:
            live = live & (column < WIDTH)
        factors = _factors(scales, multipliers, output, live, column, WIDTH, GROUP_SIZE, SUBGROUP_SIZE, CONVERTS_FP8)
        runs = tl.reshape(levels, (levels.shape[0], DEPTH // RUN, RUN)) * factors.to(dtype)[:, :, None]
        if offsets is not None:
            shifts = _factors(
                offsets, offset_multipliers, output, live, column, WIDTH, GROUP_SIZE, SUBGROUP_SIZE, CONVERTS_FP8
            )
            if CODES == "linear":
                shifts -= factors * ((1 << (BITS - 1)) - LEVELS)
            runs -= shifts.to(dtype)[:, :, None]
        levels = tl.reshape(runs, (levels.shape[0], DEPTH))
    return levels


@triton.jit
def load_bytes(matrix, row, live, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, RAGGED: tl.constexpr):
    column = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
    if RAGGED:
        live = live & (column < WIDTH)
    return tl.load(matrix + row * WIDTH + column, live, other=0)


@triton.jit
def _high_bits(
    plane, output, live, start, WIDTH: tl.constexpr, BITS: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr
):
    """The one or two bits above each code's low four, in pairs."""
    bits = load_bytes(plane, output, live, start * BITS // 8, WIDTH * BITS // 8, DEPTH * BITS // 8, RAGGED).to(tl.int32)
    bits = tl.interleave(bits & 15, bits >> 4)
    if BITS == 1:
        bits = tl.interleave(bits & 3, bits >> 2)
    # The product puts a second copy where the upper code's bits land at bit 16.
    return bits * (1 + (1 << (16 - BITS))) & ((1 << BITS) - 1) * 0x10001


@triton.jit
def _halves(pairs):
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _linear_levels(pairs, ZERO: tl.constexpr, dtype: tl.constexpr):
    """A conversion is slow. Put into the fraction of 128 or 1,024, where a step is 1, a code is a float already."""
    if dtype == tl.bfloat16:
        levels = _halves(pairs | 0x43004300).to(dtype, bitcast=True) - (128 + ZERO)
    elif dtype == tl.float16:
        levels = _halves(pairs | 0x64006400).to(dtype, bitcast=True) - (1024 + ZERO)
    else:
        levels = (_halves(pairs) - ZERO).to(dtype)
    return levels


@triton.jit
def _fp4_levels(pairs, dtype: tl.constexpr):
    """Moved into a wider float's fields, an e2m1 number is right but for a power of two, subnormals included."""
    signs = (pairs & 0x00080008) << 12
    if dtype == tl.bfloat16:
        levels = _halves(signs | (pairs << 6) & 0x01C001C0).to(dtype, bitcast=True) * 2.0**127
    else:
        levels = (_halves(signs | (pairs << 9) & 0x0E000E00).to(tl.float16, bitcast=True) * 2.0**15).to(dtype)
    return levels


@triton.jit
def _table_levels(codes, FIRST: tl.constexpr, SECOND: tl.constexpr):
    """Each of the two constants holds eight levels, one to a byte."""
    words = tl.where(codes < 8, tl.full((1, 1), FIRST, tl.int64), tl.full((1, 1), SECOND, tl.int64))
    return (words >> (codes & 7) * 8).to(tl.int8)


@triton.jit
def _factors(
    scales, multipliers, output, live, column,
    WIDTH: tl.constexpr, GROUP_SIZE: tl.constexpr, SUBGROUP_SIZE: tl.constexpr, CONVERTS_FP8: tl.constexpr,
):  # fmt: skip
    found = tl.load(scales + output * tl.cdiv(WIDTH, GROUP_SIZE) + column // GROUP_SIZE, live, other=0)
    factors = widen(found, tl.float32, CONVERTS_FP8)
    if multipliers is not None:
        subgroup = output * tl.cdiv(WIDTH, SUBGROUP_SIZE) + column // SUBGROUP_SIZE
        factors *= tl.load(multipliers + subgroup, live, other=0).to(tl.float32)
    return factors
