"""A step while it is put together and in flight: its plan, and the sequences behind the plan's entries."""

from collections import abc

from baton_engine.scheduling.plan import LAST_SAMPLED, Admission, PromptScoring, StepPlan
from baton_engine.scheduling.sequence import Sequence
from baton_shared.messages.prompt import TensorRef


class ScheduledStep:
    def __init__(self, tokens: int, prefill_tokens: int, alone: Sequence | None) -> None:
        self.plan = StepPlan()
        self.sequences: list[Sequence] = []
        self.epochs: list[int] = []
        self.blocks: list[list[int]] = []  # each one's, even if it has left since
        self.admitted: list[Sequence] = []
        self.with_media: set[Sequence] = set()  # those whose media it works on; they may have no rows in it
        self.alone = alone  # the sequence that has this step to itself
        # What is left of the budget.
        self.tokens = tokens
        self.prefill_tokens = prefill_tokens
        self.encoder_tokens = min(tokens, prefill_tokens)

    def admit(self, sequence: Sequence, adapter_slot: int) -> None:
        request, positions = sequence.request, sequence.request.prompt.positions
        self.admitted.append(sequence)
        self.plan.new_blocks.append((sequence.slot, 0, sequence.blocks.copy()))
        self.plan.admissions.append(
            Admission(
                sequence.slot,
                sequence.token_ids.copy(),
                sequence.prompt_length,
                request.sampling,
                request.choice,
                adapter_slot,
                positions and self.attach(sequence, positions),
                sequence.cross_blocks,
                sequence.cross_spans,
            )
        )

    def attach(self, sequence: Sequence, ref: TensorRef) -> TensorRef:
        """Take one of a request's tensors into the plan."""
        self.plan.frames.append(sequence.frames[ref.frame])
        return TensorRef(len(self.plan.frames) - 1, ref.dtype, ref.shape)

    def add(self, sequence: Sequence, count: int, drafts: abc.Sequence[int] = ()) -> None:
        """Compute the sequence's next `count` tokens and then `drafts`, and draw if that catches up with it."""
        plan, start, known = self.plan, sequence.num_computed_tokens, sequence.token_ids
        stop = start + count
        if sequence.prompt_logprobs is not None and start < sequence.prompt_length - 1:
            targets = known[start + 1 : min(stop + 1, sequence.prompt_length)]
            top = sequence.request.sampling.prompt_logprobs or 0
            plan.scorings.append(PromptScoring(sequence.slot, len(plan.token_ids), targets, top))
        plan.token_ids += known[start:stop] if stop <= len(known) else (LAST_SAMPLED,)
        plan.token_ids += drafts
        draws = len(known) <= stop < sequence.max_length
        count += len(drafts)
        plan.slots.append(sequence.slot)
        plan.starts.append(start)
        plan.counts.append(count)
        plan.samples.append(1 + len(drafts) if draws else 0)
        self.sequences.append(sequence)
        self.epochs.append(sequence.epoch)
        self.blocks.append(sequence.blocks)
        sequence.num_computed_tokens = stop  # drafts count only once they are accepted
        sequence.num_pending_tokens += draws
        self.tokens -= count
