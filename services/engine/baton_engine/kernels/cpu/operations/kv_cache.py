"""The layout of the KV cache, and the kernel that rotates queries and keys and writes to it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, IntMatrix, Ints, Stored, inline
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import load, pad_to_lanes, store, store_rounded
from baton_shared.prefix import BLOCK_SIZE

assert BLOCK_SIZE == LANES, "a block's keys are the lanes of one vector"


@dataclass(frozen=True)
class PackedKV:
    """[KV heads, keys or values, blocks, one block]. In a cache of its own, consecutive blocks are adjacent in memory.

    A block holds panels for the register tile: its keys as [width, BLOCK_SIZE], or its values as
    [width / LANES, BLOCK_SIZE, LANES]. The width is the head size, padded to whole vectors.
    A latent cache has only keys.
    """

    data: Tensor
    kv_heads: int
    head_size: int
    block_stride: int  # in elements
    keys_to_values: int  # and as far again to the next head's keys; 0 if the cache is latent
    latent_size: int


class RotateAndStoreArgs(NamedTuple):
    head_size: int
    q: FloatMatrix
    heads: int  # 0 without q
    table: FloatMatrix
    axes: Ints
    positions: IntMatrix
    half: int  # of the rotary table's width; 0 without one
    rows: int
    item_rows: int = 1
    k: FloatMatrix = None
    v: FloatMatrix = None
    kv_heads: int = 0  # 0 if nothing is stored
    cache: Stored = None
    cache_indices: Ints = None
    block_stride: int = 0
    keys_to_values: int = 0


def rows_per_item(rows: int, threads: int) -> int:
    """The keys of a block's rows share their cache lines, so an item has several rows if there are enough."""
    return max(1, min(BLOCK_SIZE, rows // (2 * threads)))


@inline
def _rotate(args: RotateAndStoreArgs, row: int, scratch: Floats) -> None:
    half, size, cosines, sines = args.half, args.head_size, scratch, scratch + pad_to_lanes(args.half)
    for at in range(half):
        angles = args.table[args.positions[args.axes[at]][row]]
        cosines[at], sines[at] = angles[at], angles[half + at]
    for head in range(args.heads + args.kv_heads):
        x = args.q[row] + head * size if head < args.heads else args.k[row] + (head - args.heads) * size
        for at in range(0, half, LANES):
            left, right = load(x + at, half - at), load(x + half + at, half - at)
            cos, sin = load(cosines + at, half - at), load(sines + at, half - at)
            store(x + at, left * cos - right * sin, half - at)
            store(x + half + at, right * cos + left * sin, half - at)


@inline
def _store(args: RotateAndStoreArgs, row: int, head: int) -> None:
    size, (block, offset) = args.head_size, divmod(args.cache_indices[row], BLOCK_SIZE)
    k, keys = args.k[row] + head * size, args.cache + 2 * head * args.keys_to_values + block * args.block_stride
    for at in range(0, size, LANES):
        store_rounded(keys + at * BLOCK_SIZE + offset, load(k + at, size - at), BLOCK_SIZE)
    if args.keys_to_values:
        v, values = args.v[row] + head * size, keys + args.keys_to_values
        for at in range(0, size, LANES):
            store_rounded(values + at * BLOCK_SIZE + offset * LANES, load(v + at, size - at))


def rotate_and_store(args: RotateAndStoreArgs, item: int, scratch: Floats) -> None:
    first, end = item * args.item_rows, min((item + 1) * args.item_rows, args.rows)
    for row in range(first, end):
        _rotate(args, row, scratch)
    for head in range(args.kv_heads):
        for row in range(first, end):
            if args.cache_indices[row] >= 0:
                _store(args, row, head)
