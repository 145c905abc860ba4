"""Sizes the KV pool, and the context that fits in it."""

import logging

from baton_engine.scheduling.sequence import blocks_for
from baton_shared.errors import StartupError
from baton_shared.prefix import BLOCK_SIZE

log = logging.getLogger(__name__)

HOST_SHARE = 0.5  # of the memory that is free once the weights are loaded; the rest is for steps and other programs
HOST_MIN_TOKENS = 16384  # room for the prefix cache beside few or short contexts; untouched host memory costs nothing


def pool_blocks(room_bytes: int, block_bytes: int, max_num_seqs: int, max_model_len: int, min_tokens: int) -> int:
    """As many blocks as there is room for, but no more than full contexts in every slot, or `min_tokens`, could use."""
    usable = max(max_num_seqs * blocks_for(max_model_len), blocks_for(min_tokens))
    return max(0, min(room_bytes // block_bytes, usable))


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
    if wanted > max_positions:
        raise StartupError(f"--max-model-len {wanted} is more than the {max_positions} tokens that this model takes.")
    if wanted > fits:
        raise StartupError(
            f"--max-model-len {wanted} does not fit in a KV pool of {fits} tokens. Pass --max-model-len {fits} or less,"
            " or give the pool more memory (--kv-cache-tokens, or on a GPU --gpu-memory-utilization)."
        )
    return wanted
