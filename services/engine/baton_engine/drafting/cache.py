"""Keeps track of what the draft model's KV pool holds, and plans the steps that add to it.

That pool is apart from the model's, so the draft model reads nothing while the engine is busy. Whatever it then lacks,
after a prefix hit, a preemption or a failover too, it reads from the sequence's tokens.
"""

from dataclasses import dataclass, field
from itertools import count, takewhile
from operator import eq
from weakref import ref

from msgspec.structs import replace

from baton_engine.cache_groups import blocks_for
from baton_engine.drafting.payoff import Acceptance
from baton_engine.scheduling.plan import NO_PAGE, NewSequence, StepPlan
from baton_engine.scheduling.sequence import Sequence

PAGES_PER_SLOT = 2  # A recurrent state cannot be taken back, so the drafts advance a copy of it.


@dataclass(frozen=True)
class DraftLimits:
    num_slots: int
    num_blocks: int  # of each cache group; a window keeps all its blocks here
    num_groups: int
    context: int
    vocab_size: int  # the smaller of the two models', which may pad theirs differently
    is_recurrent: bool
    prefix_caching: bool


@dataclass(eq=False)
class DraftSlot:
    """The draft model's view of one sequence. It outlives that, for a later one that starts with the same tokens."""

    index: int
    owner: ref[Sequence] | None = None
    cache_salt: str = ""
    last_assigned: int = 0
    token_ids: list[int] = field(default_factory=list)  # those that have been computed, drafts included
    num_verified: int = 0  # how many of those are the sequence's own; the first state page holds the state after them
    blocks: list[int] = field(default_factory=list)
    is_new: bool = True  # The runner has yet to hear of its owner.
    idle_steps: int = 0  # that its owner has decoded since the draft model last caught up with it
    guesses: list[tuple[int, float]] = field(default_factory=list)  # the last drafts, each with its probability
    first_guess: int = 0  # their index in the sequence
    acceptance: Acceptance = field(default_factory=Acceptance)

    @property
    def sequence(self) -> Sequence | None:
        """Its owner, while that runs."""
        sequence = self.owner() if self.owner else None
        return sequence if sequence and sequence.is_running else None


class DraftCache:
    def __init__(self, limits: DraftLimits) -> None:
        self._limits = limits
        self._slots = [DraftSlot(index) for index in range(limits.num_slots)]
        self._free_blocks = list(reversed(range(limits.num_blocks)))
        self._assignments = count(1)

    def slot_for(self, sequence: Sequence) -> DraftSlot:
        """Its slot, without what the model has rejected. No more sequences may be running than there are slots."""
        slot = next((each for each in self._slots if each.sequence is sequence), None) or self._assign(sequence)
        # The last token is always computed again, for its logits.
        start, accepted = slot.num_verified, 0
        if not self._limits.is_recurrent:
            accepted = _common_length(slot.token_ids[start:], sequence.token_ids[start:-1])
        self._keep(slot, start + accepted)
        return slot

    def _assign(self, sequence: Sequence) -> DraftSlot:
        """Take a free slot of whose tokens the sequence shares at least half, or else the one used longest ago."""
        free = [slot for slot in self._slots if slot.sequence is None]
        shared = {slot: self._shared_tokens(slot, sequence) for slot in free}
        similar = [slot for slot in free if 2 * shared[slot] >= slot.num_verified > 0]
        slot = max(similar, key=shared.__getitem__) if similar else min(free, key=lambda each: each.last_assigned)
        self._keep(slot, shared[slot])
        self._release(slot, blocks_for(shared[slot]))
        slot.owner, slot.cache_salt = ref(sequence), sequence.request.cache_salt
        slot.last_assigned, slot.is_new, slot.idle_steps, slot.guesses = next(self._assignments), True, 0, []
        return slot

    def _shared_tokens(self, slot: DraftSlot, sequence: Sequence) -> int:
        if not self._limits.prefix_caching or slot.cache_salt != sequence.request.cache_salt:
            return 0
        length = min(slot.num_verified, _common_length(slot.token_ids, sequence.token_ids[:-1]))
        return 0 if self._limits.is_recurrent and length < slot.num_verified else length

    def _keep(self, slot: DraftSlot, num_tokens: int) -> None:
        del slot.token_ids[num_tokens:]
        slot.num_verified = num_tokens

    def _release(self, slot: DraftSlot, num_kept: int) -> None:
        self._free_blocks += slot.blocks[num_kept:]
        del slot.blocks[num_kept:]

    def clear(self) -> None:
        """After a step that failed, and may have written only some of what it was to."""
        for slot in self._slots:
            self._keep(slot, 0)
            self._release(slot, 0)
            slot.owner = None

    def allocate(self, plan: StepPlan, slot: DraftSlot, num_tokens: int) -> bool:
        """Give the slot blocks for so many tokens, if need be from the slots that no running sequence has."""
        missing = blocks_for(num_tokens) - len(slot.blocks)
        for other in sorted(self._slots, key=lambda each: each.last_assigned):
            if missing > len(self._free_blocks) and other.sequence is None:
                self._keep(other, 0)
                self._release(other, 0)
        if missing > len(self._free_blocks):
            return False
        if missing > 0:
            blocks, limits = [self._free_blocks.pop() for _ in range(missing)], self._limits
            for group in range(limits.num_groups):
                ids = [block * limits.num_groups + group for block in blocks]
                plan.new_blocks.append((group, slot.index, len(slot.blocks), ids))
            slot.blocks += blocks
        return True

    def add(self, plan: StepPlan, slot: DraftSlot, token_ids: list[int], num_samples: int) -> None:
        """Have the plan compute the slot's next tokens, which are either its sequence's own or one draft."""
        sequence, start = slot.sequence, len(slot.token_ids)
        assert sequence is not None
        if slot.is_new:
            plan.new_sequences.append(self._describe(slot, sequence))
            slot.is_new = False
        num_verified = min(start + len(token_ids), len(sequence.token_ids) - 1)
        if self._limits.is_recurrent:
            verified_page = PAGES_PER_SLOT * slot.index
            draft_page, first_row = verified_page + 1, len(plan.token_ids)
            plan.state_reads.append(draft_page if start > slot.num_verified else verified_page if start else NO_PAGE)
            if num_verified > start:
                plan.state_writes.append((first_row + num_verified - start - 1, verified_page))
            if num_verified < start + len(token_ids):
                plan.state_writes.append((first_row + len(token_ids) - 1, draft_page))
        plan.slots.append(slot.index)
        plan.starts.append(start)
        plan.counts.append(len(token_ids))
        plan.sample_counts.append(num_samples)
        plan.token_ids += token_ids
        slot.token_ids += token_ids
        slot.num_verified = num_verified

    def _describe(self, slot: DraftSlot, sequence: Sequence) -> NewSequence:
        """The draft model samples as the model does and with the same noise, so that the two tend to agree."""
        sampling, vocab_size = sequence.request.sampling, self._limits.vocab_size
        allowed = sampling.allowed_token_ids
        sampling = replace(
            sampling,
            logprobs=0,
            logprob_token_ids=None,
            allowed_token_ids=None if allowed is None else [token for token in allowed if token < vocab_size],
            bad_words_token_ids=[word for word in sampling.bad_words_token_ids if max(word) < vocab_size],
        )
        return NewSequence(slot.index, sequence.token_ids, sequence.prompt_length, sampling, sequence.request.choice)


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
