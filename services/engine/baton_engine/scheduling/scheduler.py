"""Continuous batching by one rule: give each sequence tokens, within the step's budget, until it has caught up.

Chunked prefill, prefix hits, preemption and a resume after another engine's death are all that one path.
"""

from collections import OrderedDict
from dataclasses import dataclass
from math import isfinite
from typing import TypeAlias

from msgspec.structs import replace

from baton_engine.scheduling.allocator import Allocator
from baton_engine.scheduling.block_pool import BlockPool
from baton_engine.scheduling.budget import StepBudget
from baton_engine.scheduling.lookup import PromptLookup
from baton_engine.scheduling.media import MediaPlanner
from baton_engine.scheduling.plan import OutOfMemory, SequenceFailed, StepResult
from baton_engine.scheduling.sequence import Sequence
from baton_engine.scheduling.step import ScheduledStep
from baton_engine.sizes import ceil_div
from baton_shared.errors import RequestError
from baton_shared.messages.engine import EngineLoad, Output
from baton_shared.prefix import BLOCK_SIZE

Event: TypeAlias = tuple[Sequence, Output | RequestError]

NOT_A_NUMBER = (
    "The model gave NaN or infinite logits for this request. If it runs in float16, try --dtype bfloat16 or"
    " float32; otherwise the checkpoint or the adapter may be damaged."
)
NO_ROOM = "This request runs the engine out of memory even by itself. Send less, or lower --kv-cache-tokens."


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    max_num_seqs: int
    max_step_tokens: int
    interleaved_prefill_tokens: int  # prompt tokens in a step that streams are waiting for
    prefix_caching: bool = True
    max_loras: int = 1
    async_scheduling: bool = False  # plan a sequence's next token while its last is still being drawn
    max_drafts: int = 0
    max_drafting_seqs: int = 4  # with more running, a step has no idle arithmetic to spend on guesses
    cached_media_rows: int = 16384
    stages: int = 1  # of a pipeline: the streams are dealt out to so many steps, for each stage to have one


class Scheduler:
    """`schedule` plans a step; planned steps then go to `update` oldest first, or to `undo` newest first."""

    def __init__(self, limits: SchedulerConfig) -> None:
        self.pool = BlockPool(limits.num_blocks)
        self._limits = limits
        self._allocator = Allocator(self.pool, limits.max_num_seqs, limits.max_loras, limits.prefix_caching)
        self._media = MediaPlanner(limits.cached_media_rows)
        self._budget = StepBudget(limits.max_step_tokens)
        self._running: list[Sequence] = []  # oldest first
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._waiting_tokens = 0
        self._suspects: set[Sequence] = set()  # those that run alone
        self._suspect_went_last = False
        self._counts = EngineLoad()

    @property
    def load(self) -> EngineLoad:
        unread = sum(
            s.prompt_length - s.num_computed_tokens for s in self._running if s.num_computed_tokens < s.prompt_length
        )
        return replace(
            self._counts,
            running=len(self._running),
            waiting=len(self._waiting),
            queued_tokens=self._waiting_tokens + unread,
            used_blocks=self.pool.num_used,
        )

    @property
    def has_sequences(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        self._waiting_tokens += len(sequence.token_ids)
        if sequence.runs_alone:
            self._suspects.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Finish or abort a sequence."""
        self._suspects.discard(sequence)
        if sequence.slot >= 0:
            self._running.remove(sequence)
            self._allocator.release(sequence)
        elif sequence in self._waiting:
            del self._waiting[sequence]
            self._waiting_tokens -= len(sequence.token_ids)

    def schedule(self) -> ScheduledStep | None:
        """Suspects take every other step, each by itself."""
        turns: list[Sequence | None] = [None]
        if self._suspects:
            in_line = [*self._running, next(iter(self._waiting), None)]
            if suspect := next((sequence for sequence in in_line if sequence in self._suspects), None):
                turns.insert(self._suspect_went_last, suspect)
        for alone in turns:
            step = self._plan(alone)
            if step.sequences or step.with_media:
                self._suspect_went_last = alone is not None
                self._media.trim(step)
                return step
        return None

    def _plan(self, alone: Sequence | None) -> ScheduledStep:
        tokens, running = self._budget.tokens, self._running
        streaming = any(len(sequence.token_ids) - sequence.num_computed_tokens <= 1 for sequence in running)
        step = ScheduledStep(tokens, self._limits.interleaved_prefill_tokens if streaming else tokens, alone)
        preemptions = self._counts.preemptions
        seats = len(running)  # for streams
        if self._limits.stages > 1 and not self._suspects:
            seats = ceil_div(seats, self._limits.stages)
        # A preemption takes sequences off the end of the list, which then just ends sooner.
        for index, sequence in enumerate(running):
            is_stream = len(sequence.token_ids) - sequence.num_computed_tokens == 1
            if step.tokens and (seats or not is_stream) and self._belongs(step, sequence):
                self._schedule_tokens(step, sequence, reserved=len(running) - index - 1)
                seats -= is_stream
        while self._waiting and step.tokens and step.prefill_tokens > 0 and preemptions == self._counts.preemptions:
            sequence = next(iter(self._waiting))
            if not (self._belongs(step, sequence) and self._admit(step, sequence)):
                break
        return step

    def _belongs(self, step: ScheduledStep, sequence: Sequence) -> bool:
        return sequence is step.alone if step.alone else sequence not in self._suspects

    def _admit(self, step: ScheduledStep, sequence: Sequence) -> bool:
        is_new = sequence.is_new
        if not self._allocator.admit(step, sequence):
            return False
        del self._waiting[sequence]
        self._waiting_tokens -= len(sequence.token_ids)
        self._running.append(sequence)
        if is_new:
            self._counts.prefix_queries += len(sequence.token_ids)
            self._counts.prefix_hits += sequence.num_computed_tokens
        self._schedule_tokens(step, sequence, reserved=0)
        return True

    def _schedule_tokens(self, step: ScheduledStep, sequence: Sequence, reserved: int) -> None:
        """`reserved` tokens are left for the younger sequences, so that a long prompt holds up no stream."""
        length = len(sequence.token_ids) + sequence.num_pending_tokens
        count = length - sequence.num_computed_tokens
        if count <= 0 or (
            sequence.num_pending_tokens and (not self._limits.async_scheduling or length >= sequence.max_length)
        ):
            return
        is_prefill = count > 1
        if is_prefill:
            count = min(count, max(1, step.tokens - reserved), step.prefill_tokens)
        if len(sequence.blocks) * BLOCK_SIZE < length and not self._make_room(step, sequence, length):
            return
        if count and sequence.request.prompt.media:
            count = self._media.plan(step, sequence, count)
        if not count:
            return
        if is_prefill:
            step.prefill_tokens -= count
        drafting = self._limits.max_drafts and not is_prefill
        step.add(sequence, count, self._draft(step, sequence, reserved) if drafting else ())
        self._allocator.publish(sequence)

    def _make_room(self, step: ScheduledStep, sequence: Sequence, length: int) -> bool:
        while not self._allocator.grow(step, sequence, length):
            youngest = self._running[-1]
            self._requeue(youngest)
            self._counts.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self._waiting.move_to_end(sequence, last=False)

    def _draft(self, step: ScheduledStep, sequence: Sequence, reserved: int) -> list[int]:
        length = len(sequence.token_ids)
        limit = min(self._limits.max_drafts, step.tokens - reserved - 1, sequence.max_length - length - 1)
        crowded = len(self._running) > self._limits.max_drafting_seqs
        if limit <= 0 or crowded or sequence.num_pending_tokens or sequence.request.sampling.depends_on_history:
            return []
        sequence.lookup = sequence.lookup or PromptLookup()
        drafts = sequence.lookup.guess(sequence.token_ids, limit)
        return drafts if self._allocator.grow(step, sequence, length + len(drafts)) else []

    def update(self, step: ScheduledStep, result: StepResult) -> list[Event]:
        self._budget.note_success()
        plan, events, row, sample = step.plan, [], 0, 0
        for sequence, epoch, start, count, samples in zip(
            step.sequences, step.epochs, plan.starts, plan.counts, plan.samples, strict=True
        ):
            row, sample = row + count, sample + samples
            if sequence.epoch != epoch:
                continue  # It has ended or been preempted since. If it runs again, it draws the same token again.
            drafts = plan.token_ids[row - samples + 1 : row]
            outcome = self._take_result(sequence, result, start, start + count, sample - samples, samples, drafts)
            if outcome is not None:
                events.append((sequence, outcome))
                if isinstance(outcome, RequestError) or outcome.finish_reason:
                    self._allocator.publish(sequence)
                    self.remove(sequence)
            sequence.failed_steps = 0
            if self._suspects and not sequence.runs_alone:
                self._suspects.discard(sequence)
        return events

    def _take_result(
        self, sequence: Sequence, result: StepResult, start: int, stop: int, first: int, samples: int, drafts: list[int]
    ) -> Output | RequestError | None:
        if sequence.prompt_logprobs is not None and (scored := result.prompt_logprobs.get(sequence.slot)):
            sequence.prompt_logprobs[start : start + len(scored)] = scored
            if not all(isfinite(entry.logprob) for entry in scored):
                return self._give_up(sequence, None)
        if not samples:
            return sequence.extend([], None) if stop >= sequence.max_length else None
        accepted = 0
        while accepted < len(drafts) and drafts[accepted] == result.token_ids[first + accepted]:
            accepted += 1
        if drafts:
            self._counts.draft_tokens += len(drafts)
            self._counts.accepted_tokens += accepted
            sequence.num_computed_tokens += accepted
        sequence.num_pending_tokens -= 1
        token_ids = result.token_ids[first : first + accepted + 1]
        if token_ids[-1] < 0:
            return self._give_up(sequence, result.errors.get(sequence.slot))
        wants_logprobs = sequence.request.sampling.logprobs is not None
        return sequence.extend(token_ids, result.logprobs[first : first + samples] if wants_logprobs else None)

    def _give_up(self, sequence: Sequence, reason: str | None) -> RequestError:
        if reason:
            return RequestError(reason)
        self._allocator.rewind(sequence, 0)  # so that no other request finds its KV
        return RequestError(NOT_A_NUMBER, status=500, code="nan_logits")

    def undo(self, step: ScheduledStep, cause: OutOfMemory | SequenceFailed | None) -> list[Event]:
        """Take back the newest step in flight. One that has no `cause` only came after a step that failed."""
        plan = step.plan
        culprit: Event | None = None
        if isinstance(cause, SequenceFailed):
            culprit = next(sequence for sequence in self._running if sequence.slot == cause.slot), cause.error
        elif cause and len(plan.token_ids) <= 1 and step.alone and step.alone.slot >= 0:
            culprit = step.alone, RequestError(NO_ROOM, status=413, code="out_of_memory")
            self._budget.restore()
        elif cause:
            self._budget.shrink(len(plan.token_ids))
        self._media.undo(step)
        for sequence, epoch, blocks, start, samples in zip(
            step.sequences, step.epochs, step.blocks, plan.starts, plan.samples, strict=True
        ):
            if sequence.epoch == epoch:
                self._allocator.rewind(sequence, start)
                sequence.num_pending_tokens -= bool(samples)
            else:
                self.pool.forget(blocks[start // BLOCK_SIZE :])
        for sequence in step.with_media.union(step.sequences):
            sequence.failed_steps += isinstance(cause, OutOfMemory)
            if sequence.runs_alone and sequence.slot >= 0:
                self._suspects.add(sequence)
        # These may rest on blocks or adapters that this very step was to fill.
        for sequence in reversed(step.admitted):
            if sequence.slot >= 0:
                self._requeue(sequence)
        self._allocator.forget_loads(step)
        if culprit is None:
            return []
        self.remove(culprit[0])
        return [culprit]
