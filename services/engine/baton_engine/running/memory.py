"""Sizes the KV pool, any state pages, and the context that fits in them. Starting and `baton check` share this."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from baton_engine.cache_groups import CacheKind, blocks_to_hold, longest_sequence, tokens_held
from baton_engine.scheduling.plan import SchedulerConfig
from baton_engine.sizes import power_of_two, spell_bytes
from baton_shared.errors import StartupError
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.engine import EngineSettings

log = logging.getLogger(__name__)

HOST_SHARE = 0.5  # of the memory that is free once the weights are loaded; the rest is for steps and other programs
HOST_MIN_TOKENS = 16384  # room for the prefix cache beside few or short contexts; untouched host memory costs nothing
STATE_SHARE = 0.5  # of a hybrid model's budget, the most that goes to state pages
MIN_STATE_PAGES = 6
PAGES_PER_SEQUENCE = 4  # the one that it advances, and checkpoints at a shared prefix, its prompt's end and its own
CHECKPOINT_INTERVALS = 256, 8192  # the fewest and the most tokens
TOWER_OUTPUT_BYTES = 512 << 20  # kept for later questions: ten pictures of Llama 3.2 11B Vision on a GPU


class MemoryBudget(NamedTuple):
    """The memory that is left for a pool, in bytes."""

    free: int  # all that --kv-cache-tokens may ask for
    allowed: int  # what the pool may take without that flag
    min_tokens: int = 0  # that are worth holding, however few and short the contexts

    def less(self, taken: int) -> "MemoryBudget":
        return self._replace(free=max(0, self.free - taken), allowed=max(0, self.allowed - taken))


def host_budget(free: int, local_engines: int) -> MemoryBudget:
    return MemoryBudget(free, int(HOST_SHARE * free) // local_engines, HOST_MIN_TOKENS)


def pool_blocks(
    settings: EngineSettings, budget: MemoryBudget, groups: Sequence[CacheKind], block_bytes: int, max_useful: int
) -> int:
    """What --kv-cache-tokens says, or else all that the budget allows, up to `max_useful` blocks for each slot."""
    if not settings.kv_cache_tokens:
        useful = max(settings.max_num_seqs * max_useful, blocks_to_hold(groups, budget.min_tokens))
        return min(budget.allowed // block_bytes, useful)
    num_blocks = blocks_to_hold(groups, settings.kv_cache_tokens)
    if (needed := num_blocks * block_bytes) > budget.free:
        raise StartupError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs {spell_bytes(needed)}, but {spell_bytes(budget.free)}"
            f" is free. At most {tokens_held(groups, budget.free // block_bytes)} tokens fit."
        )
    return num_blocks


def checkpoint_interval(groups: Sequence[CacheKind], block_bytes: int, page_bytes: int) -> int:
    """So many tokens that the checkpoints along a sequence take no more memory than its KV."""
    tokens = BLOCK_SIZE * page_bytes // (blocks_to_hold(groups, BLOCK_SIZE) * block_bytes)
    fewest, most = CHECKPOINT_INTERVALS
    return min(power_of_two(max(fewest, tokens)), most)


def state_pages(
    settings: EngineSettings, budget: MemoryBudget, config: SchedulerConfig, block_bytes: int, page_bytes: int
) -> int:
    """As many as `config`'s sequences and KV pool have a use for, as far as they leave room for what the flags ask."""
    asked = block_bytes * blocks_to_hold(config.cache_groups, settings.kv_cache_tokens or settings.max_model_len or 0)
    room = min(int(STATE_SHARE * budget.allowed), (budget.free if settings.kv_cache_tokens else budget.allowed) - asked)
    periodic = tokens_held(config.cache_groups, config.num_blocks) // config.checkpoint_interval
    useful = PAGES_PER_SEQUENCE * config.max_num_seqs + periodic
    return max(MIN_STATE_PAGES, min(useful, room // max(1, page_bytes)))


def context_length(wanted: int | None, max_positions: int, config: SchedulerConfig) -> int:
    """An unset --max-model-len shrinks to fit the pool; a set one must fit."""
    groups, context = config.cache_groups, wanted or max_positions
    fits = longest_sequence(groups, config.num_blocks, context, 0, config.max_chunk_tokens)
    if not fits:
        raise StartupError(
            "The weights leave no memory for the KV pool. Try a smaller model, or on a GPU a higher"
            " --gpu-memory-utilization."
        )
    if fits < context and wanted:
        raise StartupError(
            f"--max-model-len {wanted} does not fit in a KV pool of {tokens_held(groups, config.num_blocks)} tokens."
            f" Pass --max-model-len {fits} or less, or give the pool more memory (--kv-cache-tokens, or on a GPU"
            " --gpu-memory-utilization)."
        )
    if fits < context:
        log.warning("The KV pool holds %d tokens, so that is the context, not the model's %d", fits, max_positions)
    return fits
