"""Sizes the KV pool, and the context that fits in it. Starting and `baton check` share this."""

import logging
from typing import NamedTuple

from baton_engine.scheduling.sequence import blocks_for
from baton_engine.sizes import spell_bytes
from baton_shared.errors import StartupError
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.engine import EngineSettings

log = logging.getLogger(__name__)

HOST_SHARE = 0.5  # of the memory that is free once the weights are loaded; the rest is for steps and other programs
HOST_MIN_TOKENS = 16384  # room for the prefix cache beside few or short contexts; untouched host memory costs nothing
TOWER_OUTPUT_BYTES = 512 << 20  # kept for later questions: ten pictures of Llama 3.2 11B Vision on a GPU


class MemoryBudget(NamedTuple):
    """The memory that is left for a pool, in bytes."""

    free: int  # all that --kv-cache-tokens may ask for
    allowed: int  # what the pool may take without that flag
    min_tokens: int = 0  # that are worth holding, however few and short the contexts


def host_budget(free: int, local_engines: int) -> MemoryBudget:
    return MemoryBudget(free, int(HOST_SHARE * free) // local_engines, HOST_MIN_TOKENS)


def pool_blocks(settings: EngineSettings, budget: MemoryBudget, block_bytes: int, sequence_tokens: int) -> int:
    """What --kv-cache-tokens says, or all that is allowed, up to what the longest sequence in every slot could use."""
    if not settings.kv_cache_tokens:
        usable = max(settings.max_num_seqs * blocks_for(sequence_tokens), blocks_for(budget.min_tokens))
        return min(budget.allowed // block_bytes, usable)
    num_blocks = blocks_for(settings.kv_cache_tokens)
    if (needed := num_blocks * block_bytes) > budget.free:
        raise StartupError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs {spell_bytes(needed)}, but {spell_bytes(budget.free)}"
            f" is free. At most {budget.free // block_bytes * BLOCK_SIZE} tokens fit."
        )
    return num_blocks


def context_length(wanted: int | None, max_positions: int, num_blocks: int) -> int:
    """An unset --max-model-len shrinks to fit; a set one must fit."""
    fits = num_blocks * BLOCK_SIZE
    if not fits:
        raise StartupError(
            "The weights leave no memory for the KV pool. Try a smaller model, --quantization int8, or on a GPU a"
            " higher --gpu-memory-utilization."
        )
    if wanted is None:
        if fits < max_positions:
            log.warning("The KV pool holds %d tokens, so that is the context, not the model's %d", fits, max_positions)
        return min(fits, max_positions)
    if wanted > fits:
        raise StartupError(
            f"--max-model-len {wanted} does not fit in a KV pool of {fits} tokens. Pass --max-model-len {fits} or less,"
            " or give the pool more memory (--kv-cache-tokens, or on a GPU --gpu-memory-utilization)."
        )
    return wanted
