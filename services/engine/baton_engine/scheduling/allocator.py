"""Gives a running sequence what it holds, and takes it back: a slot, KV blocks, state pages and an adapter."""

from collections import Counter, OrderedDict, abc
from enum import Enum, auto
from itertools import chain, zip_longest

from baton_engine.cache_groups import Window
from baton_engine.scheduling.block_pool import BlockPool, PrefixDigests
from baton_engine.scheduling.plan import AdapterLoad, SchedulerConfig
from baton_engine.scheduling.scores import ScoreCache
from baton_engine.scheduling.sequence import Sequence
from baton_engine.scheduling.states import StateAllocator
from baton_engine.scheduling.step import ScheduledStep
from baton_shared.prefix import BLOCK_SIZE

NO_BLOCK = -1  # in a block table, behind the window of a sequence that started from a prefix hit


class Obstacle(Enum):
    """Why a sequence cannot start yet."""

    NO_PLACE = auto()
    NO_BLOCKS = auto()
    NOT_READY = auto()  # It waits for something that others do not need, so they may pass it.


class AdapterCache:
    """Decides which LoRA adapter the model holds at which index. An unused one stays until its index is needed."""

    def __init__(self, max_loras: int) -> None:
        self._unused_indices = list(reversed(range(max_loras)))
        self._index_of: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._ref_counts: Counter[str] = Counter()

    def __contains__(self, digest: str) -> bool:
        return digest in self._index_of

    def can_hold(self, digest: str) -> bool:
        can_evict = len(self._ref_counts) < len(self._index_of)
        return digest in self._index_of or bool(self._unused_indices) or can_evict

    def acquire(self, digest: str) -> tuple[int, bool]:
        """Returns the adapter's index, and whether it has yet to be loaded there."""
        is_new = digest not in self._index_of
        if is_new:
            if not self._unused_indices:
                self._evict(next(loaded for loaded in self._index_of if loaded not in self._ref_counts))
            self._index_of[digest] = self._unused_indices.pop()
        self._index_of.move_to_end(digest)
        self._ref_counts[digest] += 1
        return self._index_of[digest], is_new

    def release(self, digest: str) -> None:
        self._ref_counts[digest] -= 1
        if not self._ref_counts[digest]:
            del self._ref_counts[digest]

    def invalidate(self, index: int) -> None:
        """The load at this index may not have happened. No sequence may be using it."""
        for digest in [digest for digest, taken in self._index_of.items() if taken == index]:
            self._evict(digest)

    def _evict(self, digest: str) -> None:
        self._unused_indices.append(self._index_of.pop(digest))


class Allocator:
    """Steps run in order, so a block that is freed now may go to the next step while an earlier one still reads it."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._groups = config.cache_groups
        self._token_groups = [index for index, group in enumerate(self._groups) if group.holds_tokens]
        self._windows = [(index, group) for index, group in enumerate(self._groups) if isinstance(group, Window)]
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._prefilling: set[Sequence] = set()  # admitted, and yet to take blocks for some of their tokens
        digests = PrefixDigests(len(self._token_groups) + (1 if config.num_state_pages else 0))
        self.pool = BlockPool(config.num_blocks, digests)
        self.states = StateAllocator(config, digests) if config.num_state_pages else None
        self.adapters = AdapterCache(config.max_loras)
        self.scores = ScoreCache() if config.prefix_caching else None

    def tokens_to_compute(self, sequence: Sequence) -> int:
        """Those of a waiting sequence that the prefix cache does not have now."""
        if self.scores:
            self.scores.fill(sequence)
        return len(sequence.token_ids) - BLOCK_SIZE * self._longest_hit(sequence, sequence.max_hit_blocks)

    def admit(self, step: ScheduledStep, sequence: Sequence) -> Obstacle | None:
        """Give the sequence a slot and its cached blocks, if the pool will have blocks for all its other tokens.

        `adapters` must be able to hold its adapter.
        """
        adapter = sequence.request.adapter
        if not self._free_slots:
            return Obstacle.NO_PLACE
        if self.scores:
            self.scores.fill(sequence)
            if self.scores.is_about_to_hit(sequence):
                return Obstacle.NOT_READY
        num_hit_blocks = num_kv_blocks = self._longest_hit(sequence, sequence.max_hit_blocks)
        if self._is_being_computed(sequence, num_kv_blocks):
            return Obstacle.NOT_READY
        if self.states:
            num_hit_blocks = self._longest_hit(sequence, num_kv_blocks, self.states)
            if not self.states.has_room(num_hit_blocks):
                return Obstacle.NO_PLACE
            if self.states.is_about_to_hit(sequence, num_hit_blocks, num_kv_blocks):
                return Obstacle.NOT_READY
        first_blocks = [group.first_block(num_hit_blocks * BLOCK_SIZE) for group in self._groups]
        hits: list[list[int]] = [[] for _ in self._groups]
        for group in self._token_groups:
            digests = sequence.prefix_chain.digests[first_blocks[group] : num_hit_blocks]
            hits[group] = [self.pool.cached[group][digest] for digest in digests]
        needed = self._peak_blocks(sequence, first_blocks) - self.pool.count_used(chain(*hits))
        if needed + self._num_promised_blocks() > self.pool.num_free:
            return Obstacle.NO_BLOCKS

        self.pool.share(chain(*hits))
        block_tables = [[NO_BLOCK] * first + blocks for first, blocks in zip(first_blocks, hits, strict=True)]
        sequence.start_running(self._free_slots.pop(), block_tables, first_blocks, num_hit_blocks)
        self._prefilling.add(sequence)
        if self.scores:
            self.scores.admit(sequence)
        if self.states:
            self.states.admit(sequence, num_hit_blocks, num_kv_blocks)
        for group, blocks in enumerate(hits):
            if blocks:
                step.plan.new_blocks.append((group, sequence.slot, first_blocks[group], blocks))
        adapter_index = -1
        if adapter:
            adapter_index, must_load = self.adapters.acquire(adapter.digest)
            if must_load:
                step.plan.adapter_loads.append(AdapterLoad(sequence.slot, adapter_index, adapter))
        step.admit(sequence, adapter_index)
        return None

    def _is_being_computed(self, sequence: Sequence, block: int) -> bool:
        """Whether a running prompt has yet to reach this same block. If it were overtaken, both would compute it."""
        if not self._config.prefix_caching or block >= sequence.max_hit_blocks:
            return False
        digest = sequence.prefix_chain.digests[block]
        return any(
            other.num_computed_tokens < (block + 1) * BLOCK_SIZE
            and digest in other.prefix_chain.digests[block : block + 1]
            for other in self._prefilling
        )

    def _longest_hit(self, sequence: Sequence, limit: int, states: StateAllocator | None = None) -> int:
        """The longest prefix hit, in blocks. When one cache group shortens it, the others must be asked again."""
        if not self._config.prefix_caching:
            return 0
        digests, hit = sequence.prefix_chain.extend(sequence.token_ids), limit
        while True:
            limit = hit
            if states:
                hit = states.longest_hit(digests, hit)
            for index, group in enumerate(self._groups):
                hit = group.longest_hit(self.pool.cached[index], digests, hit)
            if hit == limit:
                return hit

    def _peak_blocks(self, sequence: Sequence, first_blocks: list[int]) -> int:
        """The most blocks that the sequence holds at one time during its prefill."""
        length, max_chunk_tokens = len(sequence.token_ids), self._config.max_chunk_tokens
        return sum(
            group.peak_blocks(length - first * BLOCK_SIZE, sequence.num_cross_keys, max_chunk_tokens)
            for group, first in zip(self._groups, first_blocks, strict=True)
        )

    def _num_promised_blocks(self) -> int:
        """The blocks that the running sequences will soon need. A new sequence that took them would be preempted."""
        num_running = self._config.max_num_seqs - len(self._free_slots)
        promised = num_running * len(self._token_groups)
        for sequence in self._prefilling:
            held = sum(map(len, sequence.block_tables)) - sum(sequence.first_blocks)
            promised += max(0, self._peak_blocks(sequence, sequence.first_blocks) - held)
        return promised

    def allocate(self, step: ScheduledStep, sequence: Sequence, num_tokens: int) -> bool:
        """Give the sequence blocks for its first `num_tokens` tokens: in all groups, or if they do not fit, in none."""
        if num_tokens <= sequence.num_allocated_tokens:
            return True
        self.free_behind_windows(sequence, sequence.num_computed_tokens)
        tables, num_cross_keys = sequence.block_tables, sequence.num_cross_keys
        missing = [
            group.num_blocks(num_tokens, num_cross_keys) - len(tables[i]) for i, group in enumerate(self._groups)
        ]
        if sum(missing) > self.pool.num_free:
            return False
        for group, count in enumerate(missing):
            if count:
                blocks = self.pool.allocate(count)
                step.plan.new_blocks.append((group, sequence.slot, len(tables[group]), blocks))
                tables[group] += blocks
        sequence.num_allocated_tokens = len(tables[self._token_groups[0]]) * BLOCK_SIZE
        if num_tokens >= len(sequence.token_ids):
            self._prefilling.discard(sequence)
        return True

    def free_behind_windows(self, sequence: Sequence, position: int) -> None:
        """Free the blocks that no token from `position` on reads. They stay in the prefix cache until evicted."""
        for index, group in self._windows:
            start, stop = sequence.first_blocks[index], group.first_block(position)
            if start < stop:
                self.pool.free(sequence.block_tables[index][start:stop])
                sequence.first_blocks[index] = stop

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Enter into the prefix cache the blocks that are full once the scheduled steps have run.

        A later sequence of the same step may use them, since each layer writes all its KV before it attends.
        """
        num_full = min(sequence.num_computed_tokens, len(sequence.token_ids)) // BLOCK_SIZE
        if num_full <= sequence.num_cached_blocks or not self._config.prefix_caching:
            return
        digests = sequence.prefix_chain.extend(sequence.token_ids)
        for group in self._token_groups:
            # A short window may have freed a block before its last token was known.
            for index in range(max(sequence.num_cached_blocks, sequence.first_blocks[group]), num_full):
                self.pool.cache(sequence.block_tables[group][index], digests[index], group)
        sequence.num_cached_blocks = num_full

    def uncache(self, block_tables: abc.Sequence[list[int]], position: int) -> None:
        """The KV from `position` on was not written, or cannot be trusted, so no other sequence may find it."""
        for group in self._token_groups:
            self.pool.evict(block_tables[group][position // BLOCK_SIZE :])

    def rewind(self, sequence: Sequence, position: int, has_run: bool) -> bool:
        """Have the sequence compute its tokens from `position` on again. False if what they read is gone.

        `has_run` says whether any layer of the step that is taken back may have run.
        """
        if self.states and not self.states.rewind(sequence, position, has_run):
            return False
        sequence.num_computed_tokens = position
        sequence.num_cached_blocks = min(sequence.num_cached_blocks, position // BLOCK_SIZE)
        return all(sequence.first_blocks[index] <= group.first_block(position) for index, group in self._windows)

    def free(self, sequence: Sequence) -> None:
        tables = zip(sequence.block_tables, sequence.first_blocks, strict=True)
        held = [[NO_BLOCK] * first + table[first:] for table, first in tables]
        # In the order of their positions, so that eviction shortens the prefix in all groups together.
        by_position = chain.from_iterable(zip_longest(*held, fillvalue=NO_BLOCK))
        self.pool.free([block for block in by_position if block != NO_BLOCK])
        if self.states:
            self.states.free(sequence)
        if self.scores:
            self.scores.free(sequence)
        self._free_slots.append(sequence.slot)
        self._prefilling.discard(sequence)
        if sequence.request.adapter:
            self.adapters.release(sequence.request.adapter.digest)
        sequence.stop_running()
