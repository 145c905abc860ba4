"""Proposes each sequence's next tokens by running the draft model, for as long as one more token is likely to pay."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from math import exp

from baton_engine.drafting.cache import DraftCache, DraftLimits, DraftSlot
from baton_engine.drafting.payoff import Payoff, StepTimes
from baton_engine.scheduling.lookup import LookupDrafter
from baton_engine.scheduling.plan import Executor, OutOfMemory, StepPlan
from baton_engine.scheduling.sequence import Sequence

MAX_CATCH_UP_TOKENS = 256  # that the draft model reads before one step of the model
# The draft model reads what it has missed only once the sequence has decoded a step for each so many tokens of that.
# By then drafting would have saved about as much as the reading costs, and a short answer has lost nothing.
MISSED_TOKENS_PER_STEP = 32
# Only a step that samples from all its rows is replayed from a capture, which is worth so many needless samples.
MAX_SAMPLED_ROWS = 4


@dataclass
class Proposal:
    """One sequence's drafts, while they are being made."""

    slot: DraftSlot
    limit: int
    token_ids: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all of those are accepted

    @property
    def next_chance(self) -> float:
        return self.chance * self.slot.acceptance.mean


class ModelDrafter:
    """Implements `Drafter`. The timings decide only how many tokens are drafted, and so never an answer."""

    def __init__(
        self, runner: Executor, limits: DraftLimits, tries_lookup: bool, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.runner, self.limits = runner, limits
        self._clock = clock
        self._lookup = LookupDrafter() if tries_lookup else None
        self._cache = DraftCache(limits)
        self._model_times, self._draft_times = StepTimes(), StepTimes()
        self._last_step: tuple[int, float] | None = None  # the rows of the model's last step, and when it started

    def propose(self, limits: Mapping[Sequence, int], reads_prompts: bool) -> dict[Sequence, list[int]]:
        if self._last_step:
            self._model_times.note(self._last_step[0], self._clock() - self._last_step[1])
        self._last_step = None
        drafts = self._lookup.propose(limits, reads_prompts) if self._lookup else {}
        if reads_prompts or not any(limits.values()):  # A step with a prompt has no arithmetic to spare.
            return drafts
        if not any(drafts.values()):
            try:
                drafts = self._draft(limits)
            except OutOfMemory:
                self._cache.clear()
        self._last_step = len(limits) + sum(map(len, drafts.values())), self._clock()
        return drafts

    def _draft(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        proposals = {}
        for sequence, limit in limits.items():
            if (limit := min(limit, self.limits.context - len(sequence.token_ids))) > 0:
                slot = self._cache.slot_for(sequence)
                _learn(slot, sequence)
                if len(sequence.token_ids) - slot.num_verified <= MISSED_TOKENS_PER_STEP * slot.idle_steps:
                    proposals[sequence] = Proposal(slot, limit)
        payoff = Payoff(self._model_times, self._draft_times, len(limits))
        # Until a plain step has been timed, there is nothing to compare with.
        if len(limits) not in self._model_times or not payoff.add_pass([x.next_chance for x in proposals.values()]):
            return {}
        plan, growing = self._first_pass(proposals)
        while plan.slots:
            for proposal, (token, confidence) in zip(growing.copy(), self._run(plan), strict=True):
                if not self._take(proposal, token, confidence, payoff):
                    growing.remove(proposal)
            growing = [each for each in growing if payoff.is_worth_a_row(each.next_chance)]
            plan = StepPlan()
            if payoff.add_pass([each.next_chance for each in growing]):
                for each in growing:
                    self._cache.add(plan, each.slot, each.token_ids[-1:], num_samples=1)
        return {sequence: proposal.token_ids for sequence, proposal in proposals.items()}

    def _first_pass(self, proposals: Mapping[Sequence, Proposal]) -> tuple[StepPlan, list[Proposal]]:
        """Reads what the draft model has missed. Also gives the proposals whose sequences that brings to their end."""
        plan, caught_up = StepPlan(), []
        for sequence, proposal in proposals.items():
            slot, length = proposal.slot, len(sequence.token_ids)
            room = MAX_CATCH_UP_TOKENS - len(plan.token_ids)
            missed = sequence.token_ids[slot.num_verified : slot.num_verified + room]
            if not missed or not self._cache.allocate(plan, slot, length + proposal.limit):
                continue
            num_samples = 0
            if slot.num_verified + len(missed) == length:
                num_samples = len(missed) if len(missed) <= MAX_SAMPLED_ROWS else 1
                slot.idle_steps, slot.first_guess = 0, length
                caught_up.append(proposal)
            self._cache.add(plan, slot, missed, num_samples)
        return plan, caught_up

    def _run(self, plan: StepPlan) -> list[tuple[int, float]]:
        """For each entry that samples, the token after its last row and that token's probability."""
        started = self._clock()
        result = self.runner.submit(plan).result()
        if len(plan.token_ids) <= MAX_SAMPLED_ROWS * len(plan.slots):
            self._draft_times.note(len(plan.slots), self._clock() - started)
        stops = accumulate(filter(None, plan.sample_counts))
        return [(result.token_ids[stop - 1], exp(result.logprobs[stop - 1].logprob)) for stop in stops]

    def _take(self, proposal: Proposal, token: int, confidence: float, payoff: Payoff) -> bool:
        """Adds the token if it pays. Returns whether another may follow it."""
        if not 0 <= token < self.limits.vocab_size:
            proposal.slot.acceptance.note(0.0, is_accepted=False)
            return False
        proposal.slot.guesses.append((token, confidence))
        proposal.chance *= proposal.slot.acceptance.chance(confidence)
        if not payoff.add_token(proposal.chance):
            return False
        proposal.token_ids.append(token)
        return len(proposal.token_ids) < proposal.limit


def _learn(slot: DraftSlot, sequence: Sequence) -> None:
    """Once a step, compare the last drafts with what the model has written since."""
    for (token, confidence), written in zip(slot.guesses, sequence.token_ids[slot.first_guess :], strict=False):
        slot.acceptance.note(confidence, token == written)
        if token != written:
            break
    slot.guesses = []
    slot.acceptance.fade()
    slot.idle_steps += 1
