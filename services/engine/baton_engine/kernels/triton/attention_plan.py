"""Chooses the tiles and splits of an attention call. It reads only shapes, so a captured launch stays right."""

from dataclasses import dataclass

from baton_engine.kernels.interface import AttentionMetadata
from baton_engine.kernels.triton.chip import Chip
from baton_engine.sizes import ceil_div, power_of_two

MAX_DECODE_SPLITS = 64
MAX_PROMPT_SPLITS = 16
MIN_SPLIT_KEYS = 128  # a shorter split costs more to merge than it saves
PROGRAMS_PER_PROCESSOR = 4
ANY_ROWS = 1 << 30


@dataclass(frozen=True)
class Tile:
    queries: int  # pairs of a row and a query head, all of one sequence and one KV head
    keys: int
    columns: int  # the head size, padded
    stages: int

    def shared_bytes(self, itemsize: int) -> int:
        """An upper bound: the queries, the softmax weights, and keys and values for each stage of the pipeline."""
        return itemsize * (self.queries * (self.columns + self.keys) + 2 * self.stages * self.keys * self.columns)


@dataclass(frozen=True)
class Launch:
    """Serves the sequences that have from `min_rows` to `max_rows` rows."""

    tile: Tile
    min_rows: int
    max_rows: int
    tiles: int  # no fewer than those sequences need
    splits: int  # programs that share the keys of one tile
    max_splits: int  # the same for every step, so that the merge is compiled once


def plan(
    chip: Chip, view: AttentionMetadata, kv_heads: int, group: int, head_size: int, itemsize: int, deterministic: bool
) -> list[Launch]:
    """Decodes get small tiles, in which little is padding, and prompts get large ones, which read keys less often."""
    rows, sequences = len(view.key_ends), len(view.table_rows)

    def launch(queries: int, min_rows: int, one_tile: bool) -> Launch:
        tile = _fit(chip, queries, group, head_size, itemsize)
        tile_rows = tile.queries // group
        tiles = sequences if one_tile else rows // tile_rows + sequences
        wanted = PROGRAMS_PER_PROCESSOR * chip.processors // (tiles * kv_heads)
        most = MAX_DECODE_SPLITS if one_tile else MAX_PROMPT_SPLITS
        splits = 1 if deterministic else max(1, min(wanted, most, ceil_div(view.max_keys, MIN_SPLIT_KEYS)))
        return Launch(tile, min_rows, tile_rows if one_tile else ANY_ROWS, tiles, splits, most)

    if deterministic:
        # One tile shape and no split: a row's keys are summed in one order, whether it is in a prompt or a decode.
        return [launch(64, 1, one_tile=False)]
    short = launch(16, 1, one_tile=True)
    return [short] if view.max_rows <= short.max_rows else [short, launch(128, short.max_rows + 1, one_tile=False)]


def _fit(chip: Chip, queries: int, group: int, head_size: int, itemsize: int) -> Tile:
    """The largest tile that shared memory holds, with sums that fit the registers."""
    columns, fewest = max(16, power_of_two(head_size)), max(16, power_of_two(group))
    queries = min(queries, 128 * 128 // columns)
    choices = [(queries, 64, 3), (queries, 64, 2), (queries, 32, 2), (queries // 2, 32, 2), (16, 16, 2), (16, 16, 1)]
    tiles = [Tile(max(fewest, queries), keys, columns, stages) for queries, keys, stages in choices]
    return next((tile for tile in tiles if tile.shared_bytes(itemsize) <= chip.shared_memory), tiles[-1])
