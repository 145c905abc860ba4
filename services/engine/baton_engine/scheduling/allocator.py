"""What a running sequence holds: a slot, KV blocks and an adapter."""

from baton_engine.scheduling.adapters import AdapterCache
from baton_engine.scheduling.block_pool import BlockPool
from baton_engine.scheduling.plan import AdapterLoad
from baton_engine.scheduling.sequence import Sequence, blocks_for
from baton_engine.scheduling.step import ScheduledStep
from baton_shared.prefix import BLOCK_SIZE


class Allocator:
    """Steps run in order, so what is freed now may go to the next step even while an earlier one still uses it."""

    def __init__(self, pool: BlockPool, num_slots: int, num_adapter_slots: int, prefix_caching: bool) -> None:
        self._pool = pool
        self._num_slots = num_slots
        self._free_slots = list(reversed(range(num_slots)))
        self._adapters = AdapterCache(num_adapter_slots)
        self._prefix_caching = prefix_caching

    def admit(self, step: ScheduledStep, sequence: Sequence) -> bool:
        """Give the sequence blocks for all that it has so far, from the prefix cache where possible."""
        pool, adapter = self._pool, sequence.request.adapter
        if not self._free_slots or (adapter and not self._adapters.has_room_for(adapter.digest)):
            return False
        cached = []
        if self._prefix_caching:
            cached = pool.find(sequence.chain.extend(sequence.token_ids)[: sequence.reusable_blocks])
        num_new = blocks_for(len(sequence.token_ids)) - len(cached)
        # A spare block for each running sequence keeps a newcomer from being preempted at once.
        spare = self._num_slots - len(self._free_slots)
        if num_new + sequence.num_cross_blocks + pool.count_free(cached) + spare > pool.num_free:
            return False
        pool.share(cached)
        blocks = cached + pool.allocate(num_new)
        sequence.enter(self._free_slots.pop(), blocks, len(cached), pool.allocate(sequence.num_cross_blocks))
        adapter_slot = -1
        if adapter:
            adapter_slot, must_load = self._adapters.acquire(adapter.digest)
            if must_load:
                step.plan.adapter_loads.append(AdapterLoad(sequence.slot, adapter_slot, adapter.path))
        step.admit(sequence, adapter_slot)
        return True

    def grow(self, step: ScheduledStep, sequence: Sequence, length: int) -> bool:
        """Make room for `length` tokens."""
        missing = blocks_for(length) - len(sequence.blocks)
        if missing > self._pool.num_free:
            return False
        if missing > 0:
            blocks = self._pool.allocate(missing)
            step.plan.new_blocks.append((sequence.slot, len(sequence.blocks), blocks))
            sequence.blocks += blocks
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer the blocks that are full once the planned steps have run.

        A later sequence of the same step may use them, as each layer writes all its KV before it attends.
        """
        num_full = min(sequence.num_computed_tokens, len(sequence.token_ids)) // BLOCK_SIZE
        if num_full > sequence.num_published and self._prefix_caching:
            digests = sequence.chain.extend(sequence.token_ids)
            for index in range(sequence.num_published, num_full):
                self._pool.publish(sequence.blocks[index], digests[index])
            sequence.num_published = num_full

    def rewind(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """The KV from this token on was not written, or cannot be trusted."""
        sequence.num_computed_tokens = num_computed_tokens
        sequence.num_published = min(sequence.num_published, num_computed_tokens // BLOCK_SIZE)
        self._pool.forget(sequence.blocks[num_computed_tokens // BLOCK_SIZE :])

    def release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.blocks + sequence.cross_blocks)
        self._free_slots.append(sequence.slot)
        if sequence.request.adapter:
            self._adapters.release(sequence.request.adapter.digest)
        sequence.leave()

    def forget_loads(self, step: ScheduledStep) -> None:
        """For a step that did not run, once the sequences that it admitted are released."""
        for load in step.plan.adapter_loads:
            self._adapters.forget(load.adapter_slot)
