"""Chooses the tile of a matrix product. It reads only shapes, so a captured launch stays right.

A weight has one tile for each class of row counts. Each class holds a power of two, so a warm-up that doubles its rows
compiles them all.
"""

from typing import NamedTuple

import torch

from baton_engine.kernels.triton.chip import Chip
from baton_engine.kernels.weight import FP4, Weight
from baton_engine.sizes import ceil_div

MAX_SPLITS = 8


class ProductTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int = 1  # programs that share the inputs of a tile
    fp8: bool = False  # whether the activations are rounded to FP8, for its tensor cores


INVARIANT_TILE = ProductTile(64, 64, 128, 4, 4)
TILES = {  # by the most rows that each serves
    16: ProductTile(16, 64, 256, 4, 4),
    64: ProductTile(64, 64, 128, 4, 4),
    256: ProductTile(128, 64, 64, 4, 4),
}
LARGEST_TILE = ProductTile(128, 128, 64, 8, 4)


def choose_tile(chip: Chip, rows: int, weight: Weight, deterministic: bool, experts: int = 0) -> ProductTile:
    """With `experts`, the rows and the weight's outputs are those of all experts together."""
    if deterministic:
        return INVARIANT_TILE
    rows = ceil_div(rows, max(1, experts))
    tile = next((tile for most, tile in TILES.items() if rows <= most), LARGEST_TILE)
    if rows > 64 and has_fp8_product(chip, weight):
        return tile._replace(inputs=128, fp8=True)
    if (codes := weight.encoding) and (codes.bits == 5 or (codes.levels and codes != FP4)):
        tile = tile._replace(inputs=min(tile.inputs, 128))  # Widening more of these at once would spill registers.
    if experts or rows > 64:
        return tile
    # Reading the weight is all the work of a small batch, and only a full chip reads at the full rate.
    splits, programs = 1, ceil_div(weight.outputs, tile.outputs)
    while splits < MAX_SPLITS and splits * programs < 2 * chip.processors and 4 * splits * tile.inputs <= weight.width:
        splits *= 2
    return tile._replace(splits=splits)


def has_fp8_product(chip: Chip, weight: Weight) -> bool:
    """Whether tensor cores can take the stored bytes as they are, with the scales applied to their sums."""
    has_coarse_scales = weight.group_size >= weight.width or weight.group_size % 32 == 0
    return chip.converts_fp8 and weight.values.dtype == torch.float8_e4m3fn and has_coarse_scales
