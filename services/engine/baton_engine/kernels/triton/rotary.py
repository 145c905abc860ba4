"""Rotates queries and keys, and writes keys and values to the KV cache, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import Rotary
from baton_engine.kernels.reference.attention import PagedKV
from baton_engine.kernels.triton.chip import Chip, rows_per_tile, wait_for_inputs
from baton_engine.kernels.triton.fp8 import as_bytes, narrow
from baton_engine.sizes import ceil_div, power_of_two
from baton_shared.prefix import BLOCK_SIZE

BLOCK = tl.constexpr(BLOCK_SIZE)


def rotate(chip: Chip, q: Tensor, head_size: int, rotary: Rotary, positions: Tensor) -> None:
    heads, half, tile = q.shape[1] // head_size, len(rotary.axes), rows_per_tile(power_of_two(head_size))
    chip.launch(
        _rotate, (ceil_div(len(q) * heads, tile),),
        q, q.stride(0), len(q), rotary.table, rotary.axes, positions, *positions.stride(),
        HEADS=heads, HEAD_SIZE=head_size, HALF=half, TILE=tile, PAIRS=power_of_two(half),
    )  # fmt: skip


def rotate_and_store(
    chip: Chip,
    q: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    cache: PagedKV,
    cache_indices: Tensor,
    rotary: Rotary | None,
    positions: Tensor | None,
) -> None:
    rows, head_size = len(k), cache.head_size
    angles: tuple[Tensor | int | None, ...] = (None, None, None, 0, 0)
    if rotary is None:
        q, half = None, 0
    else:
        assert positions is not None
        angles, half = (rotary.table, rotary.axes, positions, *positions.stride()), len(rotary.axes)
    heads, kv_heads = 0 if q is None else q.shape[1] // head_size, k.shape[1] // head_size
    tile, values = rows_per_tile(power_of_two(head_size)), None if cache.values is None else as_bytes(cache.values)
    chip.launch(
        _rotate_and_store, (ceil_div(rows * kv_heads, tile) + ceil_div(rows * heads, tile),),
        q, 0 if q is None else q.stride(0), k, k.stride(0), v, 0 if v is None else v.stride(0),
        as_bytes(cache.keys), values, cache.keys.stride(0), cache_indices, rows, *angles,
        HEADS=heads, KV_HEADS=kv_heads, HEAD_SIZE=head_size, HALF=half, LARGEST=torch.finfo(cache.keys.dtype).max,
        TILE=tile, COLUMNS=power_of_two(head_size), PAIRS=power_of_two(half),
    )  # fmt: skip


@triton.jit(do_not_specialize=["cache_indices", "rows", "positions", "axis_stride"])
def _rotate_and_store(
    q, q_stride, k, k_stride, v, v_stride, keys, values, block_stride, cache_indices, rows,
    table, axes, positions, axis_stride, position_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, HALF: tl.constexpr, LARGEST: tl.constexpr,
    TILE: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes TILE heads, counted across rows. The first programs take keys and values, the rest queries."""
    wait_for_inputs(OVERLAP)
    stored: tl.constexpr = keys.dtype.element_ty
    pair, column = tl.arange(0, PAIRS)[None, :], tl.arange(0, COLUMNS)[None, :]
    kv_programs = tl.cdiv(rows * KV_HEADS, TILE)
    if tl.program_id(0) < kv_programs:
        row, head = _heads(tl.program_id(0), KV_HEADS, TILE)
        index = tl.load(cache_indices + row, row < rows, other=-1).to(tl.int64)
        live, place = index >= 0, index // BLOCK * block_stride + (index % BLOCK * KV_HEADS + head) * HEAD_SIZE
        key = k + row * k_stride + head * HEAD_SIZE
        if v is not None:
            value = v + row * v_stride + head * HEAD_SIZE
            _copy(values + place + column, value + column, live & (column < HEAD_SIZE), LARGEST)
        if 2 * HALF < HEAD_SIZE:
            _copy(keys + place + column, key + column, live & (column >= 2 * HALF) & (column < HEAD_SIZE), LARGEST)
        if table is not None:
            left, right = _rotated(key, pair, live, table, axes, positions + row * position_stride, axis_stride, HALF)
            tl.store(keys + place + pair, narrow(left, stored, LARGEST), live & (pair < HALF))
            tl.store(keys + place + HALF + pair, narrow(right, stored, LARGEST), live & (pair < HALF))
    elif q is not None:
        row, head = _heads(tl.program_id(0) - kv_programs, HEADS, TILE)
        query = q + row * q_stride + head * HEAD_SIZE
        _rotate_in_place(query, pair, row < rows, table, axes, positions + row * position_stride, axis_stride, HALF)


@triton.jit(do_not_specialize=["rows", "positions", "axis_stride"])
def _rotate(
    q, q_stride, rows, table, axes, positions, axis_stride, position_stride,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    row, head = _heads(tl.program_id(0), HEADS, TILE)
    query, pair = q + row * q_stride + head * HEAD_SIZE, tl.arange(0, PAIRS)[None, :]
    _rotate_in_place(query, pair, row < rows, table, axes, positions + row * position_stride, axis_stride, HALF)


@triton.jit
def _rotate_in_place(head, pair, live, table, axes, positions, axis_stride, HALF: tl.constexpr):
    left, right = _rotated(head, pair, live, table, axes, positions, axis_stride, HALF)
    tl.debug_barrier()  # Several warps may have loaded one element, and none may see it rotated.
    tl.store(head + pair, left, live & (pair < HALF))
    tl.store(head + HALF + pair, right, live & (pair < HALF))


@triton.jit
def _heads(program, HEADS: tl.constexpr, TILE: tl.constexpr):
    unit = (program * TILE + tl.arange(0, TILE))[:, None]
    return (unit // HEADS).to(tl.int64), unit % HEADS


@triton.jit
def _copy(target, source, live, LARGEST: tl.constexpr):
    tl.store(target, narrow(tl.load(source, live).to(tl.float32), target.dtype.element_ty, LARGEST), live)


@triton.jit
def _rotated(head, pair, live, table, axes, positions, axis_stride, HALF: tl.constexpr):
    live &= pair < HALF
    position = tl.load(positions + tl.load(axes + pair, pair < HALF, other=0) * axis_stride, live, other=0)
    angle = table + position.to(tl.int64) * (2 * HALF) + pair
    cos, sin = tl.load(angle, live), tl.load(angle + HALF, live)
    left, right = tl.load(head + pair, live).to(tl.float32), tl.load(head + HALF + pair, live).to(tl.float32)
    return left * cos - right * sin, right * cos + left * sin
