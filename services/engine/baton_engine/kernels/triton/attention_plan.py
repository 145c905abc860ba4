"""Chooses the tiles and grids of an attention call. It reads only shapes, so a captured launch stays right."""

from dataclasses import dataclass

from baton_engine.kernels.interface import AttentionMetadata
from baton_engine.kernels.reference.attention import PagedKV
from baton_engine.kernels.triton.chip import Chip
from baton_engine.sizes import ceil_div, power_of_two

ANY_ROWS = 1 << 30
MAX_LATENT_GROUP = 32  # the most queries whose sums of 512 columns fit the registers
MAX_LATENT_KEYS = 32  # in one tile; with more, the kernel spills its registers


@dataclass(frozen=True)
class AttentionTile:
    queries: int  # pairs of a row and a query head, all of one sequence and one KV head
    keys: int
    columns: int  # the size of a value, padded
    stages: int
    rotary_columns: int = 0  # what a latent cache's keys have beyond their values, padded

    @property
    def warps(self) -> int:
        return 8 if self.queries * self.columns >= 128 * 128 else 4

    def shared_bytes(self, itemsize: int) -> int:
        """An upper bound: the queries, the softmax weights, and the buffers for keys and values.

        Keys are found through the block table, so each buffer takes two stages of the pipeline.
        """
        buffers = ceil_div(self.stages, 2)
        key_columns = self.columns + self.rotary_columns
        loaded_columns = key_columns if self.rotary_columns else 2 * self.columns
        return itemsize * (self.queries * (key_columns + self.keys) + buffers * self.keys * loaded_columns)


@dataclass(frozen=True)
class SplitPolicy:
    """How finely the keys of one tile of queries may be divided among programs."""

    programs_per_processor: int  # how many programs keep one of the chip's processors busy
    min_keys: int  # a shorter split costs more to merge than it saves
    max_splits: int


DECODE_SPLITS = SplitPolicy(programs_per_processor=3, min_keys=128, max_splits=64)
PROMPT_SPLITS = SplitPolicy(programs_per_processor=2, min_keys=512, max_splits=16)
NO_SPLITS = SplitPolicy(programs_per_processor=0, min_keys=ANY_ROWS, max_splits=1)
DECODE_TILE = (16, 64, 5)  # queries, keys and stages, where shared memory allows them
PROMPT_TILE = (128, 64, 5)
INVARIANT_TILE = (64, 64, 5)


@dataclass(frozen=True)
class AttentionLaunch:
    """Serves the sequences that have from `min_rows` to `max_rows` rows."""

    tile: AttentionTile
    policy: SplitPolicy
    min_rows: int
    max_rows: int
    tiles: int  # no fewer than those sequences need
    shares: int  # the keys of all tiles together are cut into this many equal shares; 0 if no tile is split

    @property
    def programs(self) -> int:
        """For each KV head. A tile's last split may be short, so each tile can need one beyond its shares."""
        return min(self.tiles + self.shares, self.tiles * self.policy.max_splits)


def latent_group(heads: int) -> int:
    """How many query heads share one pass over a latent cache."""
    return max(size for size in range(1, MAX_LATENT_GROUP + 1) if heads % size == 0)


def plan(
    chip: Chip,
    metadata: AttentionMetadata,
    kv_heads: int,
    group: int,
    cache: PagedKV,
    itemsize: int,
    deterministic: bool,
) -> list[AttentionLaunch]:
    """Decodes get small tiles, in which little is padding, and prompts get large ones, which read keys less often."""
    rows, sequences = len(metadata.key_ends), len(metadata.table_rows)

    def shares(policy: SplitPolicy, at_least: int) -> int:
        if metadata.max_keys <= policy.min_keys:
            return 0
        return max(at_least, policy.programs_per_processor * chip.processors // kv_heads)

    def for_any_length(tile: AttentionTile, policy: SplitPolicy, min_rows: int) -> AttentionLaunch:
        tiles = rows // (tile.queries // group) + min(sequences, rows // min_rows)
        return AttentionLaunch(tile, policy, min_rows, ANY_ROWS, tiles, shares(policy, at_least=1))

    if deterministic:
        # With one tile shape and no split, a row's keys are summed in one order, in a prompt as in a decode.
        return [for_any_length(_fit(chip, *INVARIANT_TILE, group, cache, itemsize), NO_SPLITS, 1)]
    tile = _fit(chip, *DECODE_TILE, group, cache, itemsize)
    # With a share for each sequence, no program walks more keys than a sequence has on average.
    short = AttentionLaunch(tile, DECODE_SPLITS, 1, tile.queries // group, sequences, shares(DECODE_SPLITS, sequences))
    if metadata.max_rows <= short.max_rows:
        return [short]
    tile = _fit(chip, *PROMPT_TILE, group, cache, itemsize)
    return [short, for_any_length(tile, PROMPT_SPLITS, short.max_rows + 1)]


def _fit(chip: Chip, queries: int, keys: int, stages: int, group: int, cache: PagedKV, itemsize: int) -> AttentionTile:
    """The largest tile that shared memory holds, with sums that fit the registers."""
    columns, fewest = max(16, power_of_two(cache.value_size)), max(16, power_of_two(group))
    rotary = max(16, power_of_two(cache.head_size - cache.latent_size)) if cache.latent_size else 0
    queries, keys = min(queries, 128 * 128 // columns), min(keys, 128 * 128 // columns)
    if cache.latent_size:  # FP8 keys are held twice, as they are loaded and as they are widened.
        keys = min(keys, MAX_LATENT_KEYS // 2 if cache.keys.element_size() == 1 else MAX_LATENT_KEYS)
    fewer = min(keys, 32)
    choices = [(queries, keys, stages), (queries, fewer, stages), (queries, fewer, 3), (queries // 2, fewer, 3)]
    choices.append((16, 16, 3))
    tiles = [AttentionTile(max(fewest, queries), keys, columns, stages, rotary) for queries, keys, stages in choices]
    tiles.append(AttentionTile(fewest, 16, columns, 1, rotary))
    return next((tile for tile in tiles if tile.shared_bytes(itemsize) <= chip.shared_memory), tiles[-1])
