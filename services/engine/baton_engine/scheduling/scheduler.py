"""Continuous batching by one rule: give each sequence tokens, within the step's budget, until it has caught up.

Chunked prefill, prefix hits, preemption and a resume after another engine's death are all that one path.
"""

from collections import OrderedDict
from math import isfinite
from typing import TypeAlias

from msgspec.structs import replace

from baton_engine.scheduling.allocator import Allocator
from baton_engine.scheduling.lookup import PromptLookup
from baton_engine.scheduling.media import MediaPlanner, keep_pictures_whole
from baton_engine.scheduling.plan import OutOfMemory, SchedulerConfig, SequenceFailed, StepResult
from baton_engine.scheduling.pooling import EmbedCall, EmbedQueue, PoolingSequence
from baton_engine.scheduling.sequence import Sequence
from baton_engine.scheduling.step import ScheduledStep, TokenBudget
from baton_engine.sizes import ceil_div
from baton_shared.errors import RequestError
from baton_shared.messages.engine import EngineLoad, Output
from baton_shared.prefix import BLOCK_SIZE

SequenceUpdate: TypeAlias = tuple[Sequence, Output | RequestError]

NOT_A_NUMBER = (
    "The model gave NaN or infinite logits for this request. If it runs in float16, try --dtype bfloat16 or"
    " float32; otherwise the checkpoint or the adapter may be damaged."
)
TOO_LARGE = "This request runs the engine out of memory even by itself. Send less, or lower --kv-cache-tokens."


class Scheduler:
    """`schedule` makes a step. Steps in flight then go to `update`, oldest first, or to `undo`, newest first."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self._allocator = Allocator(config)
        self.pool, self.states = self._allocator.pool, self._allocator.states
        self._media = MediaPlanner(config.cached_media_rows)
        self._budget = TokenBudget(config.max_step_tokens)
        self._running: list[Sequence] = []  # oldest first
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._waiting_tokens = 0
        self.embed_queue = EmbedQueue(config)  # Its inputs join `_waiting` a step's worth at a time.
        self._isolated: set[Sequence] = set()  # see `Sequence.needs_isolation`
        self._isolated_ran_last = False
        self._stats = EngineLoad()

    @property
    def load(self) -> EngineLoad:
        prefilling = [sequence for sequence in self._running if sequence.num_computed_tokens < sequence.prompt_length]
        prefill_tokens = sum(sequence.prompt_length - sequence.num_computed_tokens for sequence in prefilling)
        return replace(
            self._stats,
            running=len(self._running),
            waiting=len(self._waiting) + self.embed_queue.num_inputs,
            queued_tokens=self._waiting_tokens + prefill_tokens + self.embed_queue.num_tokens,
            used_blocks=self.pool.num_used,
        )

    @property
    def has_sequences(self) -> bool:
        return bool(self._running or self._waiting or self.embed_queue.num_inputs)

    @property
    def has_isolated(self) -> bool:
        return bool(self._isolated)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        self._waiting_tokens += len(sequence.token_ids)
        if sequence.needs_isolation:
            self._isolated.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Finish or abort a sequence."""
        self._isolated.discard(sequence)
        if sequence.is_running:
            self._running.remove(sequence)
            self._allocator.free(sequence)
        elif sequence in self._waiting:
            del self._waiting[sequence]
            self._waiting_tokens -= len(sequence.token_ids)

    def remove_call(self, call: EmbedCall) -> None:
        self.embed_queue.remove(call)
        for sequence in call.sequences:
            self.remove(sequence)

    def schedule(self) -> ScheduledStep | None:
        """The next step, or None if nothing can run. An isolated sequence's steps alternate with the shared ones."""
        if self.embed_queue.num_inputs and not self._waiting:
            for sequence in self.embed_queue.take(self._budget.tokens):
                self.add(sequence)
        isolated = self._next_isolated()
        if isolated is None:
            return self._schedule(None)
        if self._isolated_ran_last:
            return self._schedule(None) or self._schedule(isolated)
        return self._schedule(isolated) or self._schedule(None)

    def _next_isolated(self) -> Sequence | None:
        if not self._isolated:
            return None
        candidates = [*self._running, next(iter(self._waiting), None)]
        return next((sequence for sequence in candidates if sequence in self._isolated), None)

    def _schedule(self, isolated: Sequence | None) -> ScheduledStep | None:
        """A step for this isolated sequence alone or, given None, for all sequences that are not isolated."""
        max_tokens, preemptions = self._budget.tokens, self._stats.preemptions
        has_decodes = any(
            len(sequence.token_ids) - sequence.num_computed_tokens <= 1 and not sequence.pooled_input
            for sequence in self._running
        )
        max_prefill_tokens = self.config.interleaved_prefill_tokens if has_decodes else max_tokens
        step = ScheduledStep(max_tokens, max_prefill_tokens, isolated)
        self._schedule_running(step)
        if self._stats.preemptions == preemptions:  # A step that had to preempt admits no new sequence.
            self._schedule_waiting(step)
        if not step.sequences and not step.with_media:
            return None
        self._isolated_ran_last = isolated is not None
        self._media.evict(step)
        return step

    def _schedule_running(self, step: ScheduledStep) -> None:
        running = self._running
        # With pipeline parallelism a step takes only its share of the decodes, so that every stage has a step.
        decode_quota = len(running) if self._isolated else ceil_div(len(running), self.config.stages)
        # A preemption takes sequences off the end of the list, so the loop never reaches them.
        for index, sequence in enumerate(running):
            if step.tokens_left <= 0:
                break
            if self._isolated and not self._may_join(step, sequence):
                continue
            if len(sequence.token_ids) - sequence.num_computed_tokens == 1:
                if not decode_quota:
                    continue
                decode_quota -= 1
            self._schedule_tokens(step, sequence, len(running) - index - 1)

    def _schedule_waiting(self, step: ScheduledStep) -> None:
        while self._waiting and step.tokens_left > 0 and step.prefill_tokens_left > 0:
            sequence = next(iter(self._waiting))
            was_preempted = sequence.has_run
            if self.config.whole_prompts and step.sequences and len(sequence.token_ids) > step.tokens_left:
                return
            if not (self._may_join(step, sequence) and self._allocator.admit(step, sequence)):
                return
            del self._waiting[sequence]
            self._waiting_tokens -= len(sequence.token_ids)
            self._running.append(sequence)
            if not was_preempted:
                self._stats.prefix_queries += len(sequence.token_ids)
                self._stats.prefix_hits += sequence.num_computed_tokens
            self._schedule_tokens(step, sequence, num_younger=0)

    def _may_join(self, step: ScheduledStep, sequence: Sequence) -> bool:
        if step.isolated:
            return sequence is step.isolated
        return sequence not in self._isolated

    def _schedule_tokens(self, step: ScheduledStep, sequence: Sequence, num_younger: int) -> None:
        """Leaves a token of the budget for each younger sequence, so that a long prompt holds up no decode."""
        config, start = self.config, sequence.num_computed_tokens
        length = len(sequence.token_ids) + sequence.num_pending_tokens
        if sequence.num_pending_tokens and (not config.async_scheduling or length >= sequence.max_length):
            return
        count = length - start
        is_prefill = count > 1
        if is_prefill and not config.whole_prompts:
            count = min(count, max(1, step.tokens_left - num_younger), step.prefill_tokens_left)
            if sequence.media_spans and config.has_bidirectional_pictures:
                count = keep_pictures_whole(step, sequence, count)
        if count <= 0:
            return
        if start + count > sequence.num_allocated_tokens and not self._allocate(step, sequence, start + count):
            return
        if sequence.request.prompt.media and not (count := self._media.plan(step, sequence, count)):
            return
        drafts: list[int] = []
        if is_prefill:
            step.prefill_tokens_left -= count
        elif config.max_drafts:
            drafts = self._propose_drafts(step, sequence, num_younger)
        step.add(sequence, count, drafts)
        if self.states:
            self.states.advance(step.plan, sequence, len(drafts))
        if start + count >= (sequence.num_cached_blocks + 1) * BLOCK_SIZE:
            self._allocator.cache_full_blocks(sequence)

    def _allocate(self, step: ScheduledStep, sequence: Sequence, num_tokens: int) -> bool:
        """Preempts the youngest sequences until the blocks fit. False if that came to this sequence itself."""
        while not self._allocator.allocate(step, sequence, num_tokens):
            youngest = self._running[-1]
            self._requeue(youngest)
            self._stats.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        """Take a running sequence back to the head of the queue."""
        self.remove(sequence)
        self.add(sequence)
        self._waiting.move_to_end(sequence, last=False)

    def _propose_drafts(self, step: ScheduledStep, sequence: Sequence, num_younger: int) -> list[int]:
        length = len(sequence.token_ids)
        limit = min(self.config.max_drafts, step.tokens_left - num_younger - 1, sequence.max_length - length - 1)
        if self.states:
            limit = min(limit, self.states.max_drafts)
        is_crowded = len(self._running) > self.config.max_drafting_seqs
        if limit <= 0 or is_crowded or sequence.num_pending_tokens or sequence.request.sampling.depends_on_history:
            return []
        sequence.lookup = sequence.lookup or PromptLookup()
        drafts = sequence.lookup.propose(sequence.token_ids, limit)
        return drafts if self._allocator.allocate(step, sequence, length + len(drafts)) else []

    def update(self, step: ScheduledStep, result: StepResult) -> list[SequenceUpdate]:
        """Give each sequence what the oldest step in flight has sampled for it."""
        self._budget.note_success()
        plan, updates = step.plan, []
        row_stop = sample_stop = 0
        entries = zip(step.sequences, step.run_ids, plan.starts, plan.counts, plan.sample_counts, strict=True)
        for sequence, run_id, start, count, num_samples in entries:
            row_stop += count
            sample_stop += num_samples
            if sequence.run_id != run_id:
                continue  # The sequence has finished or been preempted. If it runs again, it samples the same token.
            # The sequence's sampled rows are its last real token and then its drafts.
            drafts = plan.token_ids[row_stop - num_samples + 1 : row_stop]
            outcome: Output | RequestError | None = None
            if sequence.prompt_logprobs is not None:
                outcome = self._store_prompt_logprobs(sequence, result, start)
            elif isinstance(sequence, PoolingSequence) and (pooled := result.pooled.get(sequence.slot)):
                outcome = None if sequence.store_output(pooled) else self._fail_on_nan(sequence)
            if outcome is None and num_samples:
                outcome = self._accept_tokens(sequence, result, sample_stop - num_samples, drafts)
            elif outcome is None and start + count >= sequence.max_length:
                outcome = sequence.append([], None)  # The request asked for no tokens.
            if self.states and not isinstance(outcome, RequestError):
                position = sequence.num_computed_tokens if drafts else start + count
                self.states.commit(sequence, position, drop_later=bool(drafts))
            if outcome is not None:
                updates.append((sequence, outcome))
            if isinstance(outcome, RequestError):
                self.remove(sequence)
            elif outcome is not None and outcome.finish_reason:
                self._allocator.cache_full_blocks(sequence)
                self.remove(sequence)
            elif count > 1:  # A window would otherwise hold a prompt's last chunk until the next allocation.
                self._allocator.free_behind_windows(sequence, start + count - len(drafts))
            sequence.failed_steps = 0
            if self._isolated and not sequence.needs_isolation:
                self._isolated.discard(sequence)
        return updates

    def _store_prompt_logprobs(self, sequence: Sequence, result: StepResult, start: int) -> RequestError | None:
        assert sequence.prompt_logprobs is not None
        logprobs = result.prompt_logprobs.get(sequence.slot, [])
        sequence.prompt_logprobs[start : start + len(logprobs)] = logprobs
        return None if all(isfinite(entry.logprob) for entry in logprobs) else self._fail_on_nan(sequence)

    def _accept_tokens(
        self, sequence: Sequence, result: StepResult, first: int, drafts: list[int]
    ) -> Output | RequestError:
        """`first` is the sequence's first sampled row. A draft is accepted if it is the token that was sampled."""
        accepted = 0
        if drafts:
            while accepted < len(drafts) and drafts[accepted] == result.token_ids[first + accepted]:
                accepted += 1
            self._stats.draft_tokens += len(drafts)
            self._stats.accepted_tokens += accepted
            sequence.num_computed_tokens += accepted
        sequence.num_pending_tokens -= 1
        stop = first + accepted + 1
        token_ids = result.token_ids[first:stop]
        if token_ids[-1] < 0:
            reason = result.errors.get(sequence.slot)
            return RequestError(reason) if reason else self._fail_on_nan(sequence)
        wants_logprobs = sequence.request.sampling.logprobs is not None
        return sequence.append(token_ids, result.logprobs[first:stop] if wants_logprobs else None)

    def _fail_on_nan(self, sequence: Sequence) -> RequestError:
        self._allocator.uncache(sequence.block_tables, 0)
        if self.states:
            self.states.uncache(sequence)
        return RequestError(NOT_A_NUMBER, status=500, code="nan_logits")

    def undo(self, step: ScheduledStep, cause: OutOfMemory | SequenceFailed | None) -> list[SequenceUpdate]:
        """Take back the newest step in flight. It has no `cause` if it only came after a step that failed."""
        failure = self._find_culprit(step, cause)
        self._media.undo(step)
        # The sequences that this step admitted may depend on blocks or adapters that it never filled.
        must_restart = set(step.admitted)
        plan = step.plan
        entries = zip(step.sequences, step.run_ids, step.block_tables, plan.starts, plan.sample_counts, strict=True)
        for sequence, run_id, block_tables, start, num_samples in entries:
            self._allocator.uncache(block_tables, start)
            if sequence.run_id != run_id:
                continue
            if num_samples:
                sequence.num_pending_tokens -= 1
            if not self._allocator.rewind(sequence, start, has_run=not isinstance(cause, SequenceFailed)):
                must_restart.add(sequence)
        if isinstance(cause, OutOfMemory):
            for sequence in step.with_media.union(step.sequences):
                sequence.failed_steps += 1
                if sequence.needs_isolation and sequence.is_running:
                    self._isolated.add(sequence)
        for sequence in reversed(self._running.copy()):
            if sequence in must_restart:
                self._requeue(sequence)
        for load in plan.adapter_loads:
            self._allocator.adapters.invalidate(load.adapter_index)
        if failure is None:
            return []
        self.remove(failure[0])
        return [failure]

    def _find_culprit(self, step: ScheduledStep, cause: OutOfMemory | SequenceFailed | None) -> SequenceUpdate | None:
        """The sequence that must fail, with its error. If memory ran out and none is to blame, steps get smaller."""
        if cause is None:
            return None
        if isinstance(cause, SequenceFailed):
            return next(sequence for sequence in self._running if sequence.slot == cause.slot), cause.error
        cannot_shrink = len(step.plan.token_ids) <= 1 or step.tokens_left < 0  # A picture or a whole prompt overran.
        if step.isolated and step.isolated.is_running and cannot_shrink:
            self._budget.restore()
            return step.isolated, RequestError(TOO_LARGE, status=413, code="out_of_memory")
        self._budget.shrink(len(step.plan.token_ids))
        return None
