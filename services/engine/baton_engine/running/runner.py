"""The executor for one device: stage a plan, run the model, and sample."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, LogprobsTensors
from baton_engine.models.interface import Batch, Model
from baton_engine.running.adapters import AdapterReadAhead
from baton_engine.running.grammars import GrammarWorkers
from baton_engine.running.inputs import BatchShape, InputBuffers
from baton_engine.running.pooling import PooledStep
from baton_engine.running.sampler import LaunchedStep, PromptLogprobs, Sampler
from baton_engine.running.staging import HOST_COPIES, to_device
from baton_engine.scheduling.plan import (
    LAST_SAMPLED,
    GrammarState,
    OutOfMemory,
    PromptScoring,
    SequenceFailed,
    StepPlan,
)
from baton_shared.errors import RequestError
from baton_shared.links.tensors import detach
from baton_shared.messages.engine import Adapter
from baton_shared.messages.tenant import Tenant

SCORED_ROWS = 64  # prompt logprobs are made this many rows at a time, which bounds their logits


@dataclass(frozen=True)
class Capacity:
    """The largest step and context that a runner's buffers hold."""

    max_rows: int
    max_sample_rows: int
    num_slots: int
    max_model_len: int


class ModelRunner:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        capacity: Capacity,
        grammars: GrammarWorkers,
        on_progress: Callable[[], None] = lambda: None,
        capture: bool = True,
    ) -> None:
        device, logit_rows = kernels.device, min(capacity.max_rows, max(capacity.max_sample_rows, SCORED_ROWS))
        model.allocate_buffers(capacity.max_rows)
        self._model = model
        self._kernels = kernels
        self._grammars = grammars
        self._adapter_files = AdapterReadAhead(model.read_adapter)
        self._on_progress = on_progress
        self._inputs = InputBuffers(
            model.cache_groups, capacity.max_rows, capacity.num_slots, capacity.max_model_len, device
        )
        self._max_model_len = capacity.max_model_len
        self._sampler = Sampler(kernels, capacity.num_slots, logit_rows, model.vocab_size, grammars)
        self._sampled_hidden = torch.empty(logit_rows, model.hidden_size, dtype=kernels.activation_dtype, device=device)
        self.logits = torch.empty(logit_rows, model.vocab_size, dtype=torch.float32, device=device)
        # A ring of buffers for sampled tokens, so that a step does not overwrite those of a step still in flight.
        self._token_ids = deque(torch.zeros(HOST_COPIES, logit_rows, dtype=torch.int32, device=device))
        self._first_rows = cache(lambda buffer, count: buffer[:count])  # Right after the layers, a new view is dear.
        self._tower_outputs: dict[bytes, Tensor] = {}  # by digest; the scheduler says when to drop one
        self._captured: dict[tuple[BatchShape, Callable[[Batch], None]], Callable[[], None]] = {}
        self._previous: LaunchedStep | None = None
        self.pooled: PooledStep | None = None  # of the last step, if it ended an input that is pooled
        # The row counts at which decode steps are captured. A step is padded to the next one.
        self.buckets = kernels.buckets(min(logit_rows, capacity.max_sample_rows)) if capture else []
        self._token_buckets = (kernels.pooling_buckets if model.pools else kernels.token_buckets)(capacity.max_rows)
        self._hidden: dict[int, Tensor] = {}  # where the captured layers leave their result, by the number of rows

    @property
    def token_buckets(self) -> list[int]:
        """The row counts at which the layers of other steps are captured. Emptying `buckets` turns these off too."""
        return self._token_buckets if self.buckets else []

    def open_grammar(self, grammar: str, tenant: Tenant) -> GrammarState:
        return self._grammars.open(grammar, tenant)

    def has_read(self, adapter: Adapter) -> bool:
        return self._adapter_files.has_read(adapter)

    def check_adapter(self, path: str) -> None:
        self._model.check_adapter(path)

    def forget_captures(self) -> None:
        self._captured.clear()

    def submit(self, plan: StepPlan) -> LaunchedStep | PooledStep:
        self.prepare(plan)
        return self.launch(plan)

    def prepare(self, plan: StepPlan) -> None:
        """Do what must come before the layers: take in new sequences, load their adapters and encode their media."""
        self._update_state(plan)
        with translate_oom():
            self._add_to_sampler(plan)
            self._load_adapters(plan)
            self._encode(plan)
            self._store_cross(plan)

    def launch(self, plan: StepPlan) -> LaunchedStep | PooledStep:
        """Give the device the layers and the sampling. A GPU is still working on them when this returns."""
        with translate_oom():
            self._previous = self._sample(plan, self.forward(plan))
        self._token_ids.rotate(-1)
        return self.pooled or self._previous

    def _sample(self, plan: StepPlan, prompt_logprobs: PromptLogprobs) -> LaunchedStep:
        rows = self._sampler.sampled_rows(plan)
        count = len(rows.slots)
        token_ids, logits = self._first_rows(self._token_ids[0], count), self._first_rows(self.logits, count)
        logprobs = []
        if count:
            # The device is busy with this step's layers while the last step's tokens arrive and masks are filled.
            if self._previous and rows.depend_on_history:
                self._previous.result()
            self._sampler.sample(token_ids, logits, rows)
            if rows.num_top_logprobs >= 0:
                logprobs = self._sampler.logprobs(logits, token_ids, rows)
        return LaunchedStep(rows, token_ids, logprobs, prompt_logprobs)

    def _update_state(self, plan: StepPlan) -> None:
        self._inputs.update(plan)
        for digest in plan.freed_tower_outputs:
            self._tower_outputs.pop(digest, None)

    def _add_to_sampler(self, plan: StepPlan) -> None:
        for new in plan.new_sequences:
            self._sampler.admit(new)

    def _load_adapters(self, plan: StepPlan) -> None:
        for load in plan.adapter_loads:
            with _fails_only(load.slot):
                if self._model.load_adapter(load.adapter_index, self._adapter_files.take(load.adapter)):
                    self._forget_captures_with_adapters()
            self._on_progress()

    def _forget_captures_with_adapters(self) -> None:
        self._captured = {key: replay for key, replay in self._captured.items() if not key[0].has_adapters}

    def _encode(self, plan: StepPlan) -> None:
        device = self._kernels.device
        for tower_run in plan.tower_runs:
            unit = tower_run.unit
            tensors = {name: to_device(detach(plan.frames, ref), device) for name, ref in unit.tensors.items()}
            with _fails_only(tower_run.slot):
                output = self._model.encode(tensors, unit.options, self._on_progress)
                if len(output) != unit.rows:
                    raise RequestError(f"The tower gave {len(output)} rows for a part that has {unit.rows} tokens.")
            self._tower_outputs[unit.digest] = output

    def _store_cross(self, plan: StepPlan) -> None:
        device = self._kernels.device
        for store in plan.cross_stores:
            states = self._tower_outputs[store.digest][store.offset : store.offset + store.count]
            indices = self._inputs.block_tables.cache_indices(store.slot, store.key_start + np.arange(len(states)))
            cache_indices = to_device(np.ascontiguousarray(indices, np.int32), device)
            adapter_index = int(self._inputs.adapter_indices[store.slot])
            self._model.store_cross(states, cache_indices, adapter_index, self._on_progress)

    def forward(self, plan: StepPlan) -> PromptLogprobs:
        """Leave the sampled rows' logits in `logits` and any pooled outputs in `pooled`. Gives the prompt logprobs."""
        self.pooled = None
        if not plan.slots:
            return []
        num_samples = sum(plan.sample_counts)
        decode_bucket = self._decode_bucket(plan, num_samples)
        token_bucket = None if decode_bucket or plan.embeddings else _next_bucket(self.token_buckets, plan)
        shape = self._inputs.stage(plan, decode_bucket or token_bucket or len(plan.token_ids), bool(token_bucket))
        if LAST_SAMPLED in plan.token_ids:
            self._fill_last_sampled(plan)
        if decode_bucket:
            self._replay(shape, self._layers_and_head)
            return []
        if token_bucket:
            self._replay(shape, self._layers)
            hidden = self._hidden[token_bucket]
        else:
            outputs = self._tower_outputs
            embeddings = [
                (span.row, outputs[span.digest].narrow(0, span.offset, span.count)) for span in plan.embeddings
            ]
            hidden = self._model.forward(replace(self._inputs.batch(shape), embeddings=embeddings), self._on_progress)
        if plan.poolings and self._model.pooler:
            self.pooled = PooledStep(self._model.pooler, hidden, plan.poolings)
        prompt_logprobs = [run for scoring in plan.scorings for run in self._score_prompt(hidden, scoring)]
        if 0 < num_samples < len(plan.token_ids):
            sampled = self._sampled_hidden[:num_samples]
            self._kernels.gather_rows(sampled, hidden, self._inputs.sample_rows[:num_samples])
            hidden = sampled
        if num_samples:
            self._model.logits(self.logits[:num_samples], hidden[:num_samples])
        return prompt_logprobs

    def _decode_bucket(self, plan: StepPlan, num_samples: int) -> int | None:
        """The padded size of a step that can be replayed with its head: one that samples from every row."""
        rows = len(plan.token_ids)
        if num_samples < rows or plan.embeddings:
            return None
        # Drafts come in many shapes, and only where there are no token buckets is a capture made for each.
        if rows > len(plan.slots) and self._token_buckets:
            return None
        return _next_bucket(self.buckets, plan)

    def _replay(self, shape: BatchShape, step: Callable[[Batch], None]) -> None:
        shape = shape._replace(max_keys=self._max_model_len)
        if (shape, step) not in self._captured:
            with self._inputs.states_unchanged():  # Capturing may run the step.
                self._captured[shape, step] = self._capture(partial(step, self._inputs.batch(shape)))
        self._captured[shape, step]()

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return self._kernels.capture(step)

    def _layers(self, batch: Batch) -> None:
        self._hidden[len(batch.token_ids)] = self._model.forward(batch, self._on_progress)

    def _layers_and_head(self, batch: Batch) -> None:
        hidden = self._model.forward(batch, self._on_progress)
        self._model.logits(self.logits[: hidden.shape[0]], hidden)

    def _fill_last_sampled(self, plan: StepPlan) -> None:
        """Copy the tokens that the last step is sampling into this one's input, without leaving the device."""
        assert self._previous is not None
        source_of = {slot: row for row, slot in enumerate(self._previous.rows.slots.tolist())}
        rows = np.flatnonzero(np.array(plan.token_ids) == LAST_SAMPLED)
        sources = [source_of[slot] for slot in np.repeat(plan.slots, plan.counts)[rows].tolist()]
        targets, origins = to_device(np.stack([rows, np.array(sources)]), self._kernels.device)
        self._inputs.token_ids.index_copy_(0, targets, self._previous.token_ids.index_select(0, origins))

    def _score_prompt(self, hidden: Tensor, scoring: PromptScoring) -> Iterator[tuple[int, LogprobsTensors]]:
        targets = to_device(np.array(scoring.token_ids, np.int32), self._kernels.device)
        for start in range(0, len(targets), SCORED_ROWS):
            ids = targets[start : start + SCORED_ROWS]
            logits, row = self.logits[: len(ids)], scoring.row + start
            self._model.logits(logits, hidden[row : row + len(ids)])
            # A media token may lie beyond the vocabulary.
            yield scoring.slot, self._sampler.gather_logprobs(logits, ids.clamp(max=logits.shape[1] - 1), scoring.top)
            self._on_progress()


def _next_bucket(buckets: list[int], plan: StepPlan) -> int | None:
    index = bisect_left(buckets, len(plan.token_ids))
    return buckets[index] if index < len(buckets) else None


@contextmanager
def _fails_only(slot: int) -> Iterator[None]:
    """A `RequestError` in this block fails the sequence in this slot, and no other."""
    try:
        yield
    except RequestError as error:
        raise SequenceFailed(slot, error) from None


@contextmanager
def translate_oom() -> Iterator[None]:
    """Turns every back end's way of running out of memory into `OutOfMemory`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory from None


def is_out_of_memory(error: BaseException) -> bool:
    """Only an allocator's refusal counts. Other errors may have left the device unusable, so they end the process."""
    refusals = ("can't allocate memory", "MPS backend out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in refusals)
