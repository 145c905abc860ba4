"""The layout of the KV pool, and the kernel that rotates queries and keys and writes to it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, IntMatrix, Ints, Stored, inline
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import load, store, store_rounded
from baton_shared.prefix import BLOCK_SIZE

assert BLOCK_SIZE == LANES, "a block's keys are the lanes of one vector"


@dataclass(frozen=True)
class Pool:
    """[KV heads, keys or values, blocks, area], so that a run of blocks is a run of memory.

    An area holds panels for the register tile: keys as [width, BLOCK_SIZE], or values as
    [width / LANES, BLOCK_SIZE, LANES], where width is the head size padded to whole vectors.
    """

    data: Tensor
    blocks: int
    kv_heads: int
    head_size: int


@inline
def padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


class Store(NamedTuple):
    q: FloatMatrix
    k: FloatMatrix
    v: FloatMatrix
    pool: Stored
    cache_indices: Ints
    table: FloatMatrix
    axes: Ints
    positions: IntMatrix
    half: int  # of the rotary table's width; 0 without one
    heads: int  # 0 without q
    blocks: int
    kv_heads: int
    head_size: int


def rotate_and_store(op: Store, row: int, scratch: Floats) -> None:
    half, size, cosines, sines = op.half, op.head_size, scratch, scratch + padded(op.half)
    for at in range(half):
        angles = op.table[op.positions[op.axes[at]][row]]
        cosines[at], sines[at] = angles[at], angles[half + at]
    for head in range(op.heads + op.kv_heads):
        x = op.q[row] + head * size if head < op.heads else op.k[row] + (head - op.heads) * size
        for at in range(0, half, LANES):
            left, right = load(x + at, half - at), load(x + half + at, half - at)
            cos, sin = load(cosines + at, half - at), load(sines + at, half - at)
            store(x + at, left * cos - right * sin, half - at)
            store(x + half + at, right * cos + left * sin, half - at)

    index, area = op.cache_indices[row], padded(size) * BLOCK_SIZE
    if index < 0:
        return
    block, offset = divmod(index, BLOCK_SIZE)
    for head in range(op.kv_heads):
        k, v = op.k[row] + head * size, op.v[row] + head * size
        keys = op.pool + (2 * head * op.blocks + block) * area
        values = keys + op.blocks * area
        for at in range(0, size, LANES):
            store_rounded(keys + at * BLOCK_SIZE + offset, load(k + at, size - at), BLOCK_SIZE)
            store_rounded(values + at * BLOCK_SIZE + offset * LANES, load(v + at, size - at))
