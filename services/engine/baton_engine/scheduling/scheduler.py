"""Continuous batching by one rule: give each sequence tokens, within the step's budget, until it has caught up.

Chunked prefill, prefix hits, preemption and a resume after another engine's death are all that one path. A step
takes the decodes first, and then prompts in the order that `fairness.py` gives.
"""

from typing import TypeAlias

from msgspec.structs import replace

from baton_engine.scheduling.allocator import Allocator, Obstacle
from baton_engine.scheduling.fairness import FairQueue
from baton_engine.scheduling.lookup import Drafter, LookupDrafter
from baton_engine.scheduling.media import MediaPlanner, keep_pictures_whole
from baton_engine.scheduling.outcomes import OutcomeReader
from baton_engine.scheduling.plan import BackgroundWork, OutOfMemory, SchedulerConfig, SequenceFailed, StepResult
from baton_engine.scheduling.pooling import EmbedCall, EmbedQueue
from baton_engine.scheduling.sequence import Sequence
from baton_engine.scheduling.step import ScheduledStep, TokenBudget
from baton_engine.sizes import ceil_div
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Adapter, EngineLoad, Output
from baton_shared.prefix import BLOCK_SIZE

SequenceUpdate: TypeAlias = tuple[Sequence, Output | RequestError]

TOO_LARGE = "This request runs the engine out of memory even by itself. Send less, or lower --kv-cache-tokens."
# A newcomer waits for the step under way, and attention makes a prompt's later chunks slow. So after this many steps'
# worth of tokens, its chunks are halved.
DEEP_STEPS = 4
OVERTAKEN_DIVISOR = 8  # A prompt that a short request has overtaken gets this part of `interleaved_prefill_tokens`.


class Scheduler:
    """`schedule` makes a step. Steps in flight then go to `update`, oldest first, or to `undo`, newest first."""

    background: BackgroundWork  # `EngineCore` sets this.

    def __init__(self, config: SchedulerConfig, drafter: Drafter | None = None) -> None:
        self.config, self.drafter = config, drafter or LookupDrafter()
        self._allocator = Allocator(config)
        self.pool, self.states = self._allocator.pool, self._allocator.states
        self._media = MediaPlanner(config.cached_media_rows)
        self._budget = TokenBudget(config.max_step_tokens)
        self._running: list[Sequence] = []  # oldest first
        self._queue = FairQueue()
        # It is preempted only before the next step, since it may be in the one during which it was chosen.
        self._must_make_way: Sequence | None = None
        self.embed_queue = EmbedQueue(config)  # Its inputs join `_queue` a step's worth at a time.
        self._isolated: set[Sequence] = set()  # see `Sequence.needs_isolation`
        self._isolated_ran_last = False
        self._stats = EngineLoad()
        self._outcomes = OutcomeReader(self._allocator, self._stats)

    @property
    def load(self) -> EngineLoad:
        prefilling = [sequence for sequence in self._running if sequence.num_computed_tokens < sequence.prompt_length]
        prefill_tokens = sum(sequence.prompt_length - sequence.num_computed_tokens for sequence in prefilling)
        return replace(
            self._stats,
            running=len(self._running),
            waiting=self._queue.num_waiting + self.embed_queue.num_inputs,
            queued_tokens=self._queue.waiting_tokens + prefill_tokens + self.embed_queue.num_tokens,
            used_blocks=self.pool.num_used,
        )

    @property
    def has_sequences(self) -> bool:
        return bool(self._running or self._queue.num_waiting or self.embed_queue.num_inputs)

    @property
    def has_isolated(self) -> bool:
        return bool(self._isolated)

    def add(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.sampling.grammar is not None:
            sequence.grammar = self.background.open_grammar(request.sampling.grammar, request.tenant)
        # A request's further choices will find the prompt in the cache, and hashing it for each can wait.
        follows = request.choice > 0 and self.config.prefix_caching and not request.output_ids
        self._queue.add(sequence, 1 if follows else self._allocator.tokens_to_compute(sequence))
        if sequence.needs_isolation:
            self._isolated.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Finish or abort a sequence."""
        if sequence not in self._queue:
            return
        self._queue.remove(sequence)
        self._isolated.discard(sequence)
        if sequence.is_running:
            self._running.remove(sequence)
            self._allocator.free(sequence)
        if sequence.grammar:
            sequence.grammar.close()

    def remove_call(self, call: EmbedCall) -> None:
        self.embed_queue.remove(call)
        for sequence in call.sequences:
            self.remove(sequence)

    def schedule(self) -> ScheduledStep | None:
        """The next step, or None if nothing can run. An isolated sequence's steps alternate with the shared ones."""
        if self.embed_queue.num_inputs and not self._queue.num_waiting:
            for sequence in self.embed_queue.take(self._budget.tokens):
                self.add(sequence)
        victim, self._must_make_way = self._must_make_way, None
        if victim and victim.is_running:
            self._preempt(victim)
        if not self._isolated:
            return self._schedule(None)
        if self._isolated_ran_last:
            return self._schedule(None) or self._schedule_isolated()
        return self._schedule_isolated() or self._schedule(None)

    def _schedule_isolated(self) -> ScheduledStep | None:
        """Those that keep running out of memory take turns, so that one that never fits holds no other up."""
        running = [sequence for sequence in self._running if sequence in self._isolated]
        first = self._queue.first_waiting()
        waiting = [first] if first and first in self._isolated else []
        if first and first.failed_alone_at:
            waiting = [sequence for sequence in self._isolated if not sequence.is_running]
        if not (running or waiting):
            return None
        chosen = min(running + waiting, key=lambda sequence: sequence.failed_steps)
        return self._schedule(chosen) or (self._schedule(running[0]) if running and not chosen.is_running else None)

    def _schedule(self, isolated: Sequence | None) -> ScheduledStep | None:
        """A step for this isolated sequence alone or, given None, for all sequences that are not isolated."""
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in self._running:
            is_decoding = len(sequence.token_ids) - sequence.num_computed_tokens <= 1
            (decoding if is_decoding else prefilling).append(sequence)
        max_tokens, preemptions = self._budget.tokens, self._stats.preemptions
        has_decodes = any(not sequence.pooled_input for sequence in decoding)
        max_prefill_tokens = self.config.interleaved_prefill_tokens if has_decodes else max_tokens
        step = ScheduledStep(max_tokens, max_prefill_tokens, isolated)
        if self._isolated:
            decoding = [sequence for sequence in decoding if self._may_join(step, sequence)]
            prefilling = [sequence for sequence in prefilling if self._may_join(step, sequence)]
        elif self.config.max_drafts and len(self._running) <= self.config.max_drafting_seqs:
            step.drafts = self._propose_drafts(decoding, reads_prompts=bool(prefilling))
        self._schedule_decodes(step, decoding, len(prefilling))
        if isolated is None:
            self._schedule_prompts(step, prefilling, preemptions)
        elif prefilling or (not decoding and self._start(step, isolated) is None):
            self._schedule_chunk(step, isolated)
        if not step.sequences and not step.with_media:
            return None
        self._isolated_ran_last = isolated is not None
        self._media.evict(step)
        return step

    def _schedule_decodes(self, step: ScheduledStep, decoding: list[Sequence], num_prefilling: int) -> None:
        # With pipeline parallelism a step takes only its share of the decodes, so that every stage has a step.
        quota = len(decoding) if self._isolated else ceil_div(len(self._running), self.config.stages)
        for index, sequence in enumerate(decoding):
            if step.tokens_left <= 0:
                break
            if sequence.slot < 0:  # An earlier one has preempted it.
                continue
            if sequence.grammar and not sequence.grammar.can_sample(sequence.num_pending_tokens > 0):
                self._queue.charge([sequence], [1])  # It holds its place all the same.
                continue
            if len(sequence.token_ids) > sequence.num_computed_tokens:
                if not quota:
                    continue
                quota -= 1
            self._schedule_tokens(step, sequence, len(decoding) - index - 1 + num_prefilling)
        self._queue.charge(step.sequences, step.plan.counts)

    def _schedule_prompts(self, step: ScheduledStep, prefilling: list[Sequence], preemptions: int) -> None:
        """Go on with the running prompts and start waiting ones. A step that has had to preempt starts none."""
        left = dict.fromkeys(sequence for sequence in prefilling if sequence.is_running)
        first_waiting = self._queue.first_waiting() if self._isolated else None
        for sequence in self._queue.turns(left):
            if not step.has_room_for_prompts or self._stats.preemptions != preemptions:
                break
            if sequence in left:
                del left[sequence]
            elif sequence in self._isolated:
                # It starts in a step of its own, and none may take its place unless such a step has failed.
                if sequence is first_waiting and not sequence.failed_alone_at:
                    break
                continue
            elif (obstacle := self._start(step, sequence)) is Obstacle.NOT_READY:
                continue
            elif obstacle:
                break
            self._schedule_chunk(step, sequence)
        for sequence in sorted(left, key=self._queue.rank):
            if sequence.is_running and step.has_room_for_prompts:
                self._schedule_chunk(step, sequence)

    def _start(self, step: ScheduledStep, sequence: Sequence) -> Obstacle | None:
        """Give a waiting sequence a place. If it lacks room, find out whether another should make way for it."""
        if self.config.whole_prompts and step.sequences and len(sequence.token_ids) > step.tokens_left:
            return Obstacle.NO_PLACE
        if (adapter := sequence.request.adapter) and not self._can_use_adapter(step, adapter):
            return Obstacle.NOT_READY
        if sequence.grammar and not sequence.grammar.can_start(sequence.token_ids[sequence.prompt_length :]):
            return Obstacle.NOT_READY
        was_preempted = sequence.has_run
        if obstacle := self._allocator.admit(step, sequence):
            if obstacle is not Obstacle.NOT_READY and not sequence.pooled_input:  # Those leave after one step.
                self._must_make_way = self._queue.victim_for(sequence, obstacle is Obstacle.NO_BLOCKS)
            return obstacle
        self._queue.start(sequence)
        self._running.append(sequence)
        if not was_preempted:
            self._stats.prefix_queries += len(sequence.token_ids)
            self._stats.prefix_hits += sequence.num_computed_tokens
        return None

    def _can_use_adapter(self, step: ScheduledStep, adapter: Adapter) -> bool:
        """Once one waits for an adapter's index, none behind it starts with an adapter, so that an index falls free."""
        if step.lacks_adapter_index:
            return False
        if adapter.digest in self._allocator.adapters:
            return True
        step.lacks_adapter_index = not self._allocator.adapters.can_hold(adapter.digest)
        # Only the first in line is read, which bounds the memory of those that are not loaded yet.
        step.awaits_adapter_files = step.awaits_adapter_files or not self.background.has_read(adapter)
        return not (step.lacks_adapter_index or step.awaits_adapter_files)

    def _schedule_chunk(self, step: ScheduledStep, sequence: Sequence) -> None:
        max_tokens, interleaved = self.config.max_step_tokens, self.config.interleaved_prefill_tokens
        if sequence.num_computed_tokens >= DEEP_STEPS * max_tokens:
            step.prefill_tokens_left = min(step.prefill_tokens_left, max(max_tokens // 2, interleaved))
        small_chunk = max(1, interleaved // OVERTAKEN_DIVISOR)
        wanted = min(len(sequence.token_ids) - sequence.num_computed_tokens, step.prefill_tokens_left)
        if wanted > small_chunk and self._queue.is_overtaken(sequence, wanted, step.sequences):
            step.prefill_tokens_left = small_chunk
        before = step.tokens_left
        self._schedule_tokens(step, sequence, num_others=0)
        self._queue.charge([sequence], [before - step.tokens_left])

    def _may_join(self, step: ScheduledStep, sequence: Sequence) -> bool:
        if step.isolated:
            return sequence is step.isolated
        return sequence not in self._isolated

    def _schedule_tokens(self, step: ScheduledStep, sequence: Sequence, num_others: int) -> None:
        """Its drafts leave a token of the budget for each of `num_others` sequences that have yet to be scheduled."""
        config, start = self.config, sequence.num_computed_tokens
        length = len(sequence.token_ids) + sequence.num_pending_tokens
        if sequence.num_pending_tokens and (not config.async_scheduling or length >= sequence.max_length):
            return
        count = length - start
        is_prefill = count > 1
        if is_prefill and not config.whole_prompts:
            count = min(count, step.tokens_left, step.prefill_tokens_left)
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
        elif step.drafts.get(sequence):
            drafts = self._drafts_that_fit(step, sequence, num_others)
        step.add(sequence, count, drafts)
        if self.states:
            self.states.advance(step.plan, sequence, len(drafts))
        if start + count >= (sequence.num_cached_blocks + 1) * BLOCK_SIZE:
            self._allocator.cache_full_blocks(sequence)

    def _allocate(self, step: ScheduledStep, sequence: Sequence, num_tokens: int) -> bool:
        """Preempts sequences that are not in the step until the blocks fit. False if that came to this one itself."""
        while not self._allocator.allocate(step, sequence, num_tokens):
            in_step = step.with_media.union(step.sequences, step.admitted) - {sequence}
            victim = self._queue.first_to_preempt([each for each in self._running if each not in in_step])
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self._stats.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        """Take a running sequence's place and blocks. It waits ahead of its request's other sequences."""
        self._running.remove(sequence)
        self._allocator.free(sequence)
        self._queue.put_back(sequence, self._allocator.tokens_to_compute(sequence))

    def _propose_drafts(self, decoding: list[Sequence], reads_prompts: bool) -> dict[Sequence, list[int]]:
        ready = [sequence for sequence in decoding if len(sequence.token_ids) > sequence.num_computed_tokens]
        return self.drafter.propose(
            {each: min(self.config.max_drafts, each.max_drafts) for each in ready}, reads_prompts
        )

    def _drafts_that_fit(self, step: ScheduledStep, sequence: Sequence, num_others: int) -> list[int]:
        limit = step.tokens_left - num_others - 1
        if self.states:
            limit = min(limit, self.states.max_drafts)
        drafts = step.drafts[sequence][: max(0, limit)]
        return drafts if self._allocator.allocate(step, sequence, len(sequence.token_ids) + len(drafts)) else []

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
            if sequence.slot in result.late_slots:
                self._requeue(sequence)
                continue
            # The sequence's sampled rows are its last real token and then its drafts.
            samples = range(sample_stop - num_samples, sample_stop)
            drafts = plan.token_ids[row_stop - num_samples + 1 : row_stop]
            outcome = self._outcomes.read(sequence, result, range(start, start + count), samples, drafts)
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
            if sequence.failed_steps:
                sequence.failed_steps = 0
                sequence.failed_alone_at.clear()
            if self._isolated and not sequence.needs_isolation:
                self._isolated.discard(sequence)
        return updates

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
        if step.isolated and step.isolated.is_running and cannot_shrink and self._budget.blames(step.isolated):
            self._budget.restore()
            return step.isolated, RequestError(TOO_LARGE, status=413, code="out_of_memory")
        self._budget.shrink(len(step.plan.token_ids))
        return None
