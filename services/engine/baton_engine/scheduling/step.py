"""A step while it is scheduled and in flight: its plan, the sequences behind the plan's entries, and its budget."""

from collections import abc

from baton_engine.scheduling.plan import LAST_SAMPLED, NewSequence, PooledRows, PromptScoring, StepPlan
from baton_engine.scheduling.sequence import Sequence
from baton_shared.messages.prompt import TensorRef

STEPS_BEFORE_GROWING = 16
FAILURES_BETWEEN_SUCCESSES = 3
MAX_FAILURES_IN_A_ROW = 120  # With the step loop's pause after each, that is a minute.


class TokenBudget:
    """How many tokens a step may hold: fewer after one has run out of memory, and more again as steps succeed."""

    def __init__(self, max_tokens: int) -> None:
        self.tokens = self._max_tokens = max_tokens
        self._successes = 0  # in a row
        self._all_successes = 0
        self._failures = 0  # in a row

    def shrink(self, failed_tokens: int) -> None:
        self.tokens, self._successes = max(1, failed_tokens // 2), 0
        self._failures += 1

    def note_success(self) -> None:
        self._successes += 1
        self._all_successes += 1
        self._failures = 0
        if self._successes % STEPS_BEFORE_GROWING == 0:
            self.tokens = min(self._max_tokens, 2 * self.tokens)

    def blames(self, sequence: Sequence) -> bool:
        """Whether a sequence whose smallest step has just failed is itself too large.

        It is if other steps succeed between its failures. While none does, another program may hold the memory.
        """
        sequence.failed_alone_at.add(self._all_successes)
        return len(sequence.failed_alone_at) >= FAILURES_BETWEEN_SUCCESSES or self._failures >= MAX_FAILURES_IN_A_ROW

    def restore(self) -> None:
        self.tokens = self._max_tokens


class ScheduledStep:
    def __init__(self, max_tokens: int, max_prefill_tokens: int, isolated: Sequence | None) -> None:
        self.plan = StepPlan()
        self.isolated = isolated  # the sequence that has this step to itself
        # For each entry of the plan: its sequence, and that sequence's run_id and block tables when it was scheduled.
        self.sequences: list[Sequence] = []
        self.run_ids: list[int] = []
        self.block_tables: list[list[list[int]]] = []
        self.admitted: list[Sequence] = []
        self.drafts: dict[Sequence, list[int]] = {}  # as proposed; the plan takes those that fit
        self.with_media: set[Sequence] = set()  # those whose media the step works on; they may have no rows in it
        self.tokens_left = max_tokens
        self.prefill_tokens_left = max_prefill_tokens
        self.encoder_tokens_left = min(max_tokens, max_prefill_tokens)
        # Whether a waiting sequence has been passed over for one of these reasons.
        self.lacks_adapter_index = self.awaits_adapter_files = False

    @property
    def has_room_for_prompts(self) -> bool:
        return self.tokens_left > 0 and self.prefill_tokens_left > 0

    def admit(self, sequence: Sequence, adapter_index: int) -> None:
        request, positions = sequence.request, sequence.request.prompt.positions
        self.admitted.append(sequence)
        self.plan.new_sequences.append(
            NewSequence(
                slot=sequence.slot,
                token_ids=sequence.token_ids.copy(),
                prompt_length=sequence.prompt_length,
                sampling=request.sampling,
                choice=request.choice,
                adapter_index=adapter_index,
                matcher_id=sequence.grammar.matcher_id if sequence.grammar else 0,
                positions=self.attach(sequence, positions) if positions else None,
                cross_spans=sequence.cross_spans,
                media_spans=sequence.media_spans,
            )
        )
        if sequence.pooled_input and sequence.pooled_input.second_text_start is not None:
            self.plan.new_sequences[-1].second_text_start = sequence.pooled_input.second_text_start

    def attach(self, sequence: Sequence, ref: TensorRef) -> TensorRef:
        """Take one of a request's tensors into the plan."""
        self.plan.frames.append(sequence.frames[ref.frame])
        return TensorRef(len(self.plan.frames) - 1, ref.dtype, ref.shape)

    def add(self, sequence: Sequence, count: int, drafts: abc.Sequence[int] = ()) -> None:
        """Compute the sequence's next `count` tokens and then `drafts`, and sample if that reaches its last token."""
        plan, start, token_ids = self.plan, sequence.num_computed_tokens, sequence.token_ids
        stop = start + count
        if sequence.prompt_logprobs is not None and start < sequence.prompt_length - 1:
            targets = token_ids[start + 1 : min(stop + 1, sequence.prompt_length)]
            top = sequence.request.sampling.prompt_logprobs or 0
            plan.scorings.append(PromptScoring(sequence.slot, len(plan.token_ids), targets, top))
        if sequence.pooled_input and stop == len(token_ids):
            origin, first = len(plan.token_ids) - start, max(start, sequence.pooled_input.pooling_start)
            plan.poolings.append(PooledRows(sequence.slot, origin, origin + first, origin + stop))
        if stop <= len(token_ids):
            plan.token_ids += token_ids[start:stop]
        else:
            plan.token_ids.append(LAST_SAMPLED)
        if drafts:
            plan.token_ids += drafts
            count += len(drafts)
        if len(token_ids) <= stop < sequence.max_length:
            plan.sample_counts.append(1 + len(drafts))
            sequence.num_pending_tokens += 1
        else:
            plan.sample_counts.append(0)
        plan.slots.append(sequence.slot)
        plan.starts.append(start)
        plan.counts.append(count)
        self.sequences.append(sequence)
        self.run_ids.append(sequence.run_id)
        self.block_tables.append(sequence.block_tables)
        sequence.num_computed_tokens = stop  # Drafts count only once they are accepted.
        self.tokens_left -= count
