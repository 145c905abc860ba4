"""Decides which state page each sequence of a hybrid model reads and writes, and which pages stay as checkpoints.

A page holds the state of every recurrent layer after some number of a sequence's tokens. A step advances it in place,
so unlike KV it cannot be computed twice or taken back. A state is kept by leaving its page behind and going on in a new
one. That needs no copy and no shorter chunk, since a step can write the state after any of its rows to any page.
"""

from collections import abc
from dataclasses import dataclass

from baton_engine.scheduling.block_pool import BlockPool, PrefixDigests
from baton_engine.scheduling.plan import NO_PAGE, SchedulerConfig, StepPlan
from baton_engine.scheduling.sequence import Sequence
from baton_shared.prefix import BLOCK_SIZE

HELD_PAGES = 2  # by a running sequence: the one that it advances, and its last checkpoint
RUNNING_SHARE = 0.75  # of the pages; without the rest, a busy engine could keep no checkpoint
# A chat template may end a prompt with a few tokens, such as "<think>\n", that the next turn's prompt does not have.
TEMPLATE_TAIL_TOKENS = 8


def max_running(num_pages: int) -> int:
    return max(1, int(RUNNING_SHARE * num_pages))


@dataclass
class HeldPage:
    page: int
    position: int  # it holds the state after so many tokens, once the steps in flight have run


@dataclass
class SequenceState:
    """The pages of a running sequence. No other sequence can find one of `pages` until this one has let it go."""

    pages: list[HeldPage]  # by position; the next step goes on from the last
    resumed_at: int  # the step that starts here reads `hit`
    hit: int  # a cached page, which it only reads. NO_PAGE at position 0, and once that step is over.
    planned: set[int]  # the positions of the checkpoints that it is to leave, besides the periodic ones
    confirmed: int  # the steps up to this position are known to have succeeded
    latest: bytes = b""  # the digest of the checkpoint that follows its answer


class StateAllocator:
    """Checkpoints lie at the ends of blocks, where the KV groups can resume too. A sequence leaves one

    - at the end of its prompt, for the same prompt again and for a next turn that drops the reasoning;
    - at the last block of its answer so far, for the next turn and for its own return after a preemption;
    - where its KV hit ended, since that is where it parts from an earlier prompt, such as after a system prompt;
    - every `checkpoint_interval` tokens.

    Only the page that a sequence is admitted with is indispensable. When no other is free, it leaves no checkpoint.
    """

    def __init__(self, config: SchedulerConfig, digests: PrefixDigests) -> None:
        self._config = config
        self._max_running = max_running(config.num_state_pages)
        self._states: dict[Sequence, SequenceState] = {}
        self._provisional: set[bytes] = set()  # checkpoints inside an answer, which its next one replaces
        self.pool = BlockPool(config.num_state_pages, digests=digests)
        self._cached = self.pool.cached[0]

    @property
    def max_drafts(self) -> int:
        """Each draft token's state needs a page, until it is known how many were accepted. Half stay for the cache."""
        return (self.pool.num_free - 1) // 2

    def longest_hit(self, digests: abc.Sequence[bytes], limit: int) -> int:
        return next((count for count in range(limit, 0, -1) if digests[count - 1] in self._cached), 0)

    def has_room(self, num_hit_blocks: int) -> bool:
        return len(self._states) < self._max_running and self.pool.num_free >= (2 if num_hit_blocks else 1)

    def is_about_to_hit(self, sequence: Sequence, num_hit_blocks: int, num_kv_blocks: int) -> bool:
        """Whether a step in flight writes a later checkpoint of its prefix. Waiting for that beats computing it.

        `num_kv_blocks` is the hit that the KV groups alone would allow.
        """
        return num_hit_blocks < num_kv_blocks and any(
            num_hit_blocks * BLOCK_SIZE < held.position <= min(num_kv_blocks * BLOCK_SIZE, len(other.token_ids))
            and self._is_lasting(state, held.position)
            and _digest(other, held.position) == _digest(sequence, held.position)
            for other, state in self._states.items()
            for held in state.pages
        )

    def admit(self, sequence: Sequence, num_hit_blocks: int, num_kv_blocks: int) -> None:
        start, hit = num_hit_blocks * BLOCK_SIZE, NO_PAGE
        if start:
            digest = _digest(sequence, start)
            self._provisional.discard(digest)
            self.pool.share([hit := self._cached[digest]])
        prompt_ends = [sequence.prompt_length - tail for tail in (1, TEMPLATE_TAIL_TOKENS)]
        planned = {num_kv_blocks * BLOCK_SIZE, *(end - end % BLOCK_SIZE for end in prompt_ends)}
        self._states[sequence] = SequenceState([self._new_page(start)], start, hit, planned, confirmed=start)

    def advance(self, plan: StepPlan, sequence: Sequence, num_drafts: int) -> None:
        """Give the plan's last entry, which is this sequence's, its page to read and its pages to write."""
        state, start = self._states[sequence], plan.starts[-1]
        pages, end = state.pages, start + plan.counts[-1]
        stop = end - num_drafts
        plan.state_reads.append(state.hit if start == state.resumed_at else pages[-1].page)
        # A sequence that has lost its state to a failed step keeps each one from then on, so that it can be rewound.
        is_kept = self._is_checkpoint(sequence, state, start) or sequence.has_lost_state
        if is_kept and start > state.resumed_at and self.pool.num_free:
            pages.append(self._new_page(start))
        inner = range(start - start % BLOCK_SIZE + BLOCK_SIZE, stop, BLOCK_SIZE)
        checkpoints = [position for position in inner if self._is_checkpoint(sequence, state, position)]
        del checkpoints[: max(0, len(checkpoints) - self.pool.num_free)]
        positions = [*checkpoints, *range(stop, end + 1)]
        pages[-1].position = positions[0]
        pages += map(self._new_page, positions[1:])
        last_row = len(plan.token_ids) - 1
        plan.state_writes += [(last_row - (end - held.position), held.page) for held in pages[-len(positions) :]]

    def commit(self, sequence: Sequence, position: int, drop_later: bool) -> None:
        """A step has taken the sequence to `position`. Any later pages are those of rejected drafts or later steps."""
        state = self._states[sequence]
        state.confirmed = position
        if drop_later:
            self._drop_after(state, position)
        self._release_hit(state)
        while state.pages[0].position < position:
            self._release(sequence, state, state.pages.pop(0))

    def rewind(self, sequence: Sequence, position: int, has_run: bool) -> bool:
        """Take back the step that started at `position`. False if it may have overwritten the state there."""
        state = self._states[sequence]
        first = next(held for held in state.pages if held.position >= position)
        if has_run and first.position > position > state.resumed_at:
            sequence.has_lost_state = True
            return False
        first.position = position
        self._drop_after(state, position)
        return True

    def uncache(self, sequence: Sequence) -> None:
        """Its states cannot be trusted, so no other sequence may find one."""
        self._states[sequence].confirmed = 0
        self.pool.evict([self._cached[digest] for digest in sequence.prefix_chain.digests if digest in self._cached])

    def free(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence)
        self._release_hit(state)
        for held in state.pages:
            self._release(sequence, state, held)
        self._provisional.discard(state.latest)

    def _is_lasting(self, state: SequenceState, position: int) -> bool:
        is_wanted = position in state.planned or position % self._config.checkpoint_interval == 0
        return is_wanted and position > state.resumed_at

    def _is_checkpoint(self, sequence: Sequence, state: SequenceState, position: int) -> bool:
        if position % BLOCK_SIZE or not self._config.prefix_caching:
            return False
        return self._is_lasting(state, position) or position + BLOCK_SIZE >= len(sequence.token_ids)

    def _new_page(self, position: int) -> HeldPage:
        return HeldPage(self.pool.allocate(1)[0], position)

    def _drop_after(self, state: SequenceState, position: int) -> None:
        while state.pages[-1].position > position:
            self.pool.free([state.pages.pop().page])

    def _release_hit(self, state: SequenceState) -> None:
        if state.hit != NO_PAGE:
            self.pool.free([state.hit])
            state.hit = NO_PAGE

    def _release(self, sequence: Sequence, state: SequenceState, held: HeldPage) -> None:
        """Free the page, into the prefix cache if it is known to hold the state at the end of a block."""
        is_known = state.resumed_at < held.position <= min(state.confirmed, len(sequence.token_ids))
        if is_known and held.position % BLOCK_SIZE == 0 and self._config.prefix_caching:
            digest = _digest(sequence, held.position)
            if state.latest in self._provisional:
                self._provisional.remove(state.latest)
                if state.latest in self._cached:
                    self.pool.evict([self._cached[state.latest]])
            if self._is_lasting(state, held.position):
                self._provisional.discard(digest)
            elif digest not in self._cached:
                self._provisional.add(digest)
                state.latest = digest
            self.pool.cache(held.page, digest)
        self.pool.free([held.page])


def _digest(sequence: Sequence, position: int) -> bytes:
    return sequence.prefix_chain.extend(sequence.token_ids)[position // BLOCK_SIZE - 1]
