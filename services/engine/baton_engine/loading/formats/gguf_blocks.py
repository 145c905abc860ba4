"""Reads each of GGUF's types of block into a `Weight`, exactly: nothing is rounded or turned into floats.

A reader is given uint8 [rows, blocks, bytes], and begins by cutting the bytes into the fields of the type.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.bits import pack_bits, unpack_bits
from baton_engine.kernels.weight import FP4, Encoding, Weight
from baton_shared.model.gguf.header import TENSOR_TYPES

BLOCK_TYPES = {kind.name: kind for kind in TENSOR_TYPES.values()}
IQ4 = Encoding(4, levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
# Eight times IQ1's levels: -1, 0 or 1 plus an eighth, and from code 8 on the same minus an eighth.
IQ1 = Encoding(4, levels=(-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0))
EVERY_BYTE = 0x0101010101010101


def read_rows(kind: str, rows: Tensor) -> Weight:
    """From uint8 [rows, bytes]."""
    return BLOCK_READERS[kind](rows.unflatten(1, (-1, BLOCK_TYPES[kind].block_bytes)))


def _as(field: Tensor, dtype: torch.dtype) -> Tensor:
    """A field's bytes, read as another type: [rows, numbers]. It is a copy, since a field may start at any byte."""
    return field.clone(memory_format=torch.contiguous_format).view(len(field), -1).view(dtype)


def _planes(field: Tensor, bits: int, run: int) -> Tensor:
    """[rows, numbers]. Each run of bytes holds several runs of numbers: the first in its lowest bits, and so on."""
    if run % 8:
        runs, mask = _as(field, torch.uint8).unflatten(1, (-1, run)), 2**bits - 1
    else:  # eight bytes at a time
        runs, mask = _as(field, torch.int64).unflatten(1, (-1, run // 8)), (2**bits - 1) * EVERY_BYTE
    numbers = torch.stack([runs >> shift for shift in range(0, 8, bits)], dim=2).bitwise_and_(mask)
    return numbers.flatten(1).view(torch.uint8)


def _nibbles(field: Tensor, run: int) -> Tensor:
    """The numbers of `_planes(field, 4, run)`, two to a byte. They are never unpacked, which halves the time."""
    words = _as(field, torch.int16)
    low, high = words.to(torch.uint8).view(torch.int64), (words >> 8).to(torch.uint8).view(torch.int64)
    # Each even byte trades its high nibble for the low nibble of the next byte.
    difference = (low >> 4).bitwise_xor_(high).bitwise_and_(15 * EVERY_BYTE)
    high ^= difference
    low ^= difference << 4
    # The halves of a run take turns, in the largest pieces that torch can copy as one element.
    piece = {8: torch.int32, 16: torch.int64}.get(run, torch.complex128)
    halves = (half.view(piece).unflatten(1, (-1, run // 2 // piece.itemsize)) for half in (low, high))
    return torch.stack([part for half in halves for part in half.unbind(-1)], -1).flatten(1).view(torch.uint8)


def _joined(low: Tensor, high: Tensor, shift: int) -> Tensor:
    return low.add_(high, alpha=1 << shift)


def _weight(values: Tensor, encoding: Encoding, d: Tensor, multipliers: Tensor | None = None, **rest: Any) -> Weight:
    """`values` are packed as a `Weight` holds them, and `d` is the field of float16 scales."""
    scales = _as(d, torch.float16) if d.dtype == torch.uint8 else d
    inputs = values.shape[1] * (1 if encoding.bits == 8 else 2)
    return Weight(
        values=values,
        encoding=encoding,
        scales=scales,
        group_size=inputs // scales.shape[1],
        multipliers=None if multipliers is None else multipliers.to(torch.int8),
        subgroup_size=inputs // (scales if multipliers is None else multipliers).shape[1],
        encoded_inputs=inputs,
        **rest,
    )


def _scaled(weight: Weight, factor: float) -> Weight:
    """A float16 scale could lose bits if the factor went into it."""
    return replace(weight, row_scales=torch.full((weight.outputs,), factor))


# The types with one scale for 32 weights or fewer.


def _q8_0(blocks: Tensor) -> Weight:
    d, codes = blocks.split([2, 32], -1)
    return _weight(_as(codes, torch.int8), Encoding(8), d)


def _four_or_five_bits(encoding: Encoding, has_minimum: bool, blocks: Tensor) -> Weight:
    d, minimum, fifth_bits, nibbles = blocks.split([2, 2 if has_minimum else 0, 4 * (encoding.bits - 4), 16], -1)
    high_bits = _as(fifth_bits, torch.uint8) if encoding.bits == 5 else None
    offsets = -_as(minimum, torch.float16) if has_minimum else None
    return _weight(_nibbles(nibbles, 16), encoding, d, high_bits=high_bits, offsets=offsets)


def _bits_of_bytes(data: Tensor) -> Tensor:
    """[rows, bytes] becomes [rows, 8 * bytes], by a table, which is quicker than shifting."""
    table = unpack_bits(torch.arange(256, dtype=torch.uint8)[:, None], 1)
    return _look_up(table, data)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """The rows of a table, of 4 or 8 bytes each, end to end for each row of `indices`."""
    words = table.view(torch.int64 if table.shape[1] == 8 else torch.int32)[:, 0]
    return words.index_select(0, indices.flatten().int()).view(len(indices), -1).view(torch.uint8)


def _mxfp4(blocks: Tensor) -> Weight:
    exponents, nibbles = blocks.split([1, 16], -1)
    halves = torch.exp2(exponents.flatten(1).float() - 128).to(torch.bfloat16)
    return _weight(_nibbles(nibbles, 16), FP4, halves)


def _nvfp4(blocks: Tensor) -> Weight:
    scale_bytes, nibbles = blocks.split([4, 32], -1)
    unsigned = _as(scale_bytes, torch.uint8) & 0x7F
    scales = unsigned.masked_fill(unsigned == 0x7F, 0).view(torch.float8_e4m3fn)  # llama.cpp reads NaN as zero.
    return _scaled(_weight(_nibbles(nibbles, 8), FP4, scales), 0.5)


# The K types and IQ4_XS, which have a small integer multiplier for every 16 or 32 weights.


def _q2_k(blocks: Tensor) -> Weight:
    factors, pairs, d, minimum = blocks.split([16, 64, 2, 2], -1)
    factors, offsets = factors.flatten(1), _as(minimum, torch.float16)
    offset_multipliers = (factors >> 4).view(torch.int8)
    values = pack_bits(_planes(pairs, 2, 32), 4)
    return _weight(values, Encoding(4), d, factors & 15, offsets=offsets, offset_multipliers=offset_multipliers)


def _q3_k(blocks: Tensor) -> Weight:
    third_bits, pairs, factor_nibbles, factor_pairs, d = blocks.split([32, 64, 8, 4, 2], -1)
    multipliers = _joined(_planes(factor_nibbles, 4, 8), _planes(factor_pairs, 2, 4), 4).view(torch.int8) - 32
    codes = _joined(_planes(pairs, 2, 32), _planes(third_bits, 1, 32), 2)
    return _weight(pack_bits(codes, 4), Encoding(4, zero_point=4), d, multipliers)


def _q4_k_or_q5_k(bits: int, blocks: Tensor) -> Weight:
    d, minimum, factors, fifth_bits, nibbles = blocks.split([2, 2, 12, 32 * (bits - 4), 128], -1)
    high_bits = pack_bits(_planes(fifth_bits, 1, 32), 1) if bits == 5 else None
    # Sixteen numbers of six bits, in three words. Eight are whole in a byte, and lend its top bits to the other eight.
    first, second, last = _as(factors, torch.int32).unflatten(1, (-1, 3)).unbind(-1)
    multipliers, offset_multipliers = (
        torch.stack([whole & 0x3F3F3F3F, (low & 0x0F0F0F0F) | (whole >> 2 & 0x30303030)], -1)
        .flatten(1)
        .view(torch.int8)
        for whole, low in ((first, last), (second, last >> 4))
    )
    rest = {"high_bits": high_bits, "offsets": _as(minimum, torch.float16), "offset_multipliers": offset_multipliers}
    return _weight(_nibbles(nibbles, 32), Encoding(bits), d, multipliers, **rest)


def _q6_k(blocks: Tensor) -> Weight:
    nibbles, pairs, multipliers, d = blocks.split([128, 64, 16, 2], -1)
    values, high_bits = _nibbles(nibbles, 64), pack_bits(_planes(pairs, 2, 32), 2)
    return _weight(values, Encoding(6, zero_point=32), d, _as(multipliers, torch.int8), high_bits=high_bits)


def _iq4_xs(blocks: Tensor) -> Weight:
    d, factor_pairs, factor_nibbles, nibbles = blocks.split([2, 2, 4, 128], -1)
    multipliers = _joined(_planes(factor_nibbles, 4, 1), _planes(factor_pairs, 2, 1), 4).view(torch.int8) - 32
    return _weight(_nibbles(nibbles, 16), IQ4, d, multipliers)


# The other IQ types, which store indices into a fixed grid of 4 or 8 weights, with a sign for each weight.


@cache
def _grid(kind: str) -> tuple[Tensor, Encoding]:
    """Each point of the grid as codes. Setting bit 3 of a code negates its level."""
    from gguf import quants

    holder = getattr(quants, kind)
    holder.init_grid()
    levels = [*holder.grid_map, *[0] * (8 - len(holder.grid_map))]
    points = torch.tensor(holder.grid).view(holder.grid_shape)
    codes = torch.searchsorted(torch.tensor(holder.grid_map, dtype=points.dtype), points).to(torch.uint8)
    return codes, Encoding(4, levels=(*levels, *(-level for level in levels)))


def _from_grid(kind: str, indices: Tensor, sign_bytes: Tensor, d: Tensor, factors: Tensor) -> Weight:
    points, encoding = _grid(kind)
    codes = _joined(_look_up(points, indices), _bits_of_bytes(sign_bytes), 3)
    return _weight(pack_bits(codes, 4), encoding, d, 2 * factors + 1)


def _fields(words: Tensor, bits: int) -> Tensor:
    """The four lowest fields of each word, in turn."""
    return torch.stack([words >> (bits * index) for index in range(4)], -1).flatten(1).bitwise_and_(2**bits - 1)


def _with_parity(signs: Tensor) -> Tensor:
    """Seven signs are stored, and the eighth makes the number of negative weights even."""
    parity = signs ^ signs >> 4
    parity ^= parity >> 2
    return signs | ((parity ^ parity >> 1) & 1) << 7


def _iq2_xxs(blocks: Tensor) -> Weight:
    d, groups = blocks.split([2, 64], -1)
    indices, words = groups.unflatten(-1, (8, 2, 4)).unbind(-2)
    words = _as(words, torch.int32)
    return _scaled(_from_grid("IQ2_XXS", indices, _with_parity(_fields(words, 7)), d, words >> 28 & 15), 1 / 8)


def _iq2_xs(blocks: Tensor) -> Weight:
    d, words, factors = blocks.split([2, 64, 8], -1)
    words = _as(words, torch.int16)
    signs = _with_parity(words >> 9 & 127)
    return _scaled(_from_grid("IQ2_XS", words & 511, signs, d, _planes(factors, 4, 1)), 1 / 8)


def _iq2_s(blocks: Tensor) -> Weight:
    d, low, signs, high, factors = blocks.split([2, 32, 32, 8, 8], -1)
    indices = _joined(low.flatten(1).int(), _planes(high, 2, 1), 8)
    return _scaled(_from_grid("IQ2_S", indices, signs, d, _planes(factors, 4, 1)), 1 / 8)


def _iq3_xxs(blocks: Tensor) -> Weight:
    d, indices, words = blocks.split([2, 64, 32], -1)
    words = _as(words, torch.int32)
    return _scaled(_from_grid("IQ3_XXS", indices, _with_parity(_fields(words, 7)), d, words >> 28 & 15), 1 / 4)


def _iq3_s(blocks: Tensor) -> Weight:
    d, low, high, signs, factors = blocks.split([2, 64, 8, 32, 4], -1)
    indices = _joined(low.flatten(1).int(), _bits_of_bytes(high), 8)
    return _from_grid("IQ3_S", indices, signs, d, _planes(factors, 4, 1))


def _iq1(indices: Tensor, is_lowered: Tensor, d: Tensor, factors: Tensor) -> Weight:
    """In place of signs, all eight weights of a point are raised or lowered by an eighth."""
    codes = _look_up(_grid("IQ1_S")[0], indices)
    codes.view(*is_lowered.shape, -1).add_(is_lowered.to(torch.uint8)[..., None], alpha=8)
    return _scaled(_weight(pack_bits(codes, 4), IQ1, d, 2 * factors + 1), 1 / 8)


def _iq1_s(blocks: Tensor) -> Weight:
    d, low, words = blocks.split([2, 32, 16], -1)
    words = _as(words, torch.int16)
    return _iq1(_joined(low.flatten(1).int(), _fields(words, 3), 8), words < 0, d, words >> 12 & 7)


def _iq1_m(blocks: Tensor) -> Weight:
    low, nibbles, words = blocks.split([32, 16, 8], -1)
    nibbles, words = _planes(nibbles, 4, 1), _as(words, torch.int16)
    first, second, third, fourth = (words >> 12 & 15).unflatten(1, (-1, 4)).unbind(-1)  # the four nibbles of the scale
    d = (first | second << 4 | third << 8 | fourth << 12).view(torch.float16)
    return _iq1(_joined(low.flatten(1).int(), nibbles & 7, 8), nibbles >= 8, d, _fields(words, 3))


BLOCK_READERS: dict[str, Callable[[Tensor], Weight]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_four_or_five_bits, Encoding(4, zero_point=8), False),
    "Q4_1": partial(_four_or_five_bits, Encoding(4), True),
    "Q5_0": partial(_four_or_five_bits, Encoding(5, zero_point=16), False),
    "Q5_1": partial(_four_or_five_bits, Encoding(5), True),
    "IQ4_NL": partial(_four_or_five_bits, IQ4, False),
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_k_or_q5_k, 4),
    "Q5_K": partial(_q4_k_or_q5_k, 5),
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
}
