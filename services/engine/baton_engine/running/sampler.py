"""Samples each step's tokens with the parameters of every slot, and brings them and their logprobs to the host."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, LogprobsTensors, SamplingMetadata
from baton_engine.kernels.reference.sampling import processed_logits
from baton_engine.running.grammars import MASK_WAIT_SECONDS, GrammarWorkers, mask_words
from baton_engine.running.logits_processor import LogitsProcessor, needs_processor
from baton_engine.running.staging import Array, Download, Staging, to_device
from baton_engine.scheduling.plan import NewSequence, StepPlan, StepResult
from baton_shared.messages.engine import Logprobs

Value = TypeVar("Value")
PromptLogprobs: TypeAlias = list[tuple[int, LogprobsTensors]]  # (slot, a run of its prompt's logprobs), in order

GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow, and would leave only the best token anyway
FLOAT_FIELDS = ("temperature", "top_p", "min_p", "typical_p")


def noise_keys(seeds: Array, indices: Array) -> Array:
    """int32 [rows, 2]: each row's 64-bit key for its Gumbel noise, from its seed and its token's index (SplitMix64)."""
    x = seeds + (indices + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys: Array = (x ^ (x >> np.uint64(31))).view(np.int32).reshape(-1, 2)
    return keys


@dataclass
class SampledRows:
    """The rows of one step that tokens are sampled from."""

    slots: Array
    indices: Array  # of each row's token in its answer
    processors: list[tuple[int, LogitsProcessor]]  # (row, its processor), for the rows that have one
    num_top_logprobs: int  # the most that a row wants, or -1 if none wants logprobs
    logprob_token_ids: list[tuple[int, list[int]]]  # (row, the tokens whose logprobs it wants in place of the best)
    late_slots: list[int] = field(default_factory=list)  # see `StepResult`

    @property
    def depend_on_history(self) -> bool:
        return any(processor.sampling.depends_on_history for _, processor in self.processors)

    def record(self, token_ids: list[int]) -> dict[int, str]:
        """Tell each processor what was sampled. Returns, by slot, why nothing was."""
        errors = {}
        for row, processor in self.processors:
            if token_ids[row] >= 0:
                processor.record(token_ids[row])
            elif reason := processor.explain_dead_end(self.indices[row]):
                errors[int(self.slots[row])] = reason
        return errors


class LaunchedStep:
    """A step that the device has been given. `logprobs` is what `Sampler.logprobs` gave, if any row wants them."""

    def __init__(
        self, rows: SampledRows, token_ids: Tensor, logprobs: list[Tensor], prompt_logprobs: PromptLogprobs
    ) -> None:
        self.rows = rows
        self.token_ids = token_ids  # on the device
        self._prompt_slots = [slot for slot, _ in prompt_logprobs]
        prompt_columns = [tensor for _, run in prompt_logprobs for tensor in _columns(run)]
        self._download = Download([token_ids, *prompt_columns, *logprobs], token_ids.device)
        self._result: StepResult | None = None

    def result(self) -> StepResult:
        if self._result is None:
            self._result = self._read(iter(self._download.wait()))
        return self._result

    def _read(self, lists: Iterator[Any]) -> StepResult:
        """Takes the lists in the order in which their tensors were downloaded."""
        token_ids = next(lists)
        result = StepResult(token_ids, errors=self.rows.record(token_ids), late_slots=self.rows.late_slots)
        for slot in self._prompt_slots:
            result.prompt_logprobs.setdefault(slot, []).extend(_from_columns(lists))
        if self.rows.num_top_logprobs >= 0:
            result.logprobs = _from_columns(lists)
        values = iter(next(lists, ()))
        for row, ids in self.rows.logprob_token_ids:
            result.logprobs[row].top_ids, result.logprobs[row].top_logprobs = ids, list(islice(values, len(ids)))
        return result


def _columns(logprobs: LogprobsTensors) -> list[Tensor]:
    """In the order of the fields of `Logprobs`."""
    return [logprobs.logprobs, logprobs.ranks, logprobs.top_ids, logprobs.top_logprobs]


def _from_columns(lists: Iterator[Any]) -> list[Logprobs]:
    """The inverse of `_columns`, on the host. Takes the next four lists."""
    return [Logprobs(*row) for row in zip(*islice(lists, 4), strict=True)]


class Sampler:
    def __init__(
        self, kernels: Kernels, num_slots: int, max_rows: int, vocab_size: int, grammars: GrammarWorkers
    ) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._grammars = grammars
        # By slot.
        self._floats = np.zeros((len(FLOAT_FIELDS), num_slots), np.float32)
        self._top_k = np.zeros(num_slots, np.int32)
        self._seeds = np.zeros(num_slots, np.uint64)
        self._prompt_lengths = np.zeros(num_slots, np.int32)
        self._top_logprobs = np.zeros(num_slots, np.int32)
        self._wants_processed_logprobs = np.zeros(num_slots, np.bool_)
        self._processors: dict[int, LogitsProcessor] = {}
        self._logprob_token_ids: dict[int, list[int]] = {}
        self._staging = Staging(
            {
                "floats": ((len(FLOAT_FIELDS), max_rows), torch.float32),
                "top_k": ((max_rows,), torch.int32),
                "noise_keys": ((max_rows, 2), torch.int32),
                "edit_starts": ((max_rows + 1,), torch.int32),
                "mask_rows": ((max_rows,), torch.int32),
            },
            kernels.device,
        )
        self._no_ids = torch.zeros(1, dtype=torch.int32, device=kernels.device)
        self._no_floats = torch.zeros(1, dtype=torch.float32, device=kernels.device)
        self._no_masks = torch.zeros(1, mask_words(vocab_size), dtype=torch.int32, device=kernels.device)
        self._plain_metadata: dict[int, SamplingMetadata] = {}  # by the number of rows

    def admit(self, new: NewSequence) -> None:
        slot, sampling = new.slot, new.sampling
        temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0
        self._floats[:, slot] = temperature, sampling.top_p, sampling.min_p, sampling.typical_p
        self._top_k[slot] = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        seed = blake2b(f"{sampling.seed} {new.choice}".encode(), digest_size=8).digest()
        self._seeds[slot] = int.from_bytes(seed, "little")
        self._prompt_lengths[slot] = new.prompt_length
        self._top_logprobs[slot] = -1 if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size)
        self._wants_processed_logprobs[slot] = sampling.processed_logprobs and sampling.logprobs is not None
        self._logprob_token_ids.pop(slot, None)
        if sampling.logprob_token_ids and sampling.logprobs is not None:
            self._logprob_token_ids[slot] = sampling.logprob_token_ids
        self._processors.pop(slot, None)
        if needs_processor(sampling):
            # The matcher is gone only if the sequence's run has ended already, and then its tokens are dropped.
            matcher = self._grammars.matchers.get(new.matcher_id)
            self._processors[slot] = LogitsProcessor(new, self._vocab_size, matcher)

    def sampled_rows(self, plan: StepPlan) -> SampledRows:
        slots, starts, counts, samples = np.array([plan.slots, plan.starts, plan.counts, plan.sample_counts], np.int32)
        answer_lengths = starts + counts + 1 - self._prompt_lengths[slots]  # once each entry's last row is sampled
        slots = slots.repeat(samples)
        indices = np.arange(len(slots)) + (answer_lengths - samples.cumsum()).repeat(samples)
        num_top = int(self._top_logprobs[slots].max(initial=-1))
        return SampledRows(
            slots, indices, _by_row(self._processors, slots), num_top, _by_row(self._logprob_token_ids, slots)
        )

    def sample(self, out: Tensor, logits: Tensor, rows: SampledRows) -> None:
        host, slots, count = self._staging.host, rows.slots, len(rows.slots)
        host["floats"][:, :count] = self._floats[:, slots]
        host["top_k"][:count] = self._top_k[slots]
        host["noise_keys"][:count] = noise_keys(self._seeds[slots], rows.indices)
        host["edit_starts"][: count + 1] = 0
        host["mask_rows"][:count] = -1
        if count not in self._plain_metadata:
            self._plain_metadata[count] = self._view(count)
        metadata = self._plain_metadata[count]
        if rows.processors:
            metadata = self._with_processors(metadata, rows)
        self._staging.upload()
        self._kernels.sample(out, logits, metadata)
        self._last_metadata = metadata

    def logprobs(self, logits: Tensor, token_ids: Tensor, rows: SampledRows) -> list[Tensor]:
        """The sampled tokens' logprobs, column by column, and then those of all `logprob_token_ids`, end to end."""
        if (wanted := self._wants_processed_logprobs[rows.slots]).any():
            processed = processed_logits(logits, self._last_metadata, token_ids)
            logits = torch.where(to_device(wanted, logits.device)[:, None], processed, logits)
        sampled = self.gather_logprobs(logits, token_ids, rows.num_top_logprobs)
        if not rows.logprob_token_ids:
            return _columns(sampled)
        pairs = np.array([(row, token) for row, ids in rows.logprob_token_ids for token in ids])
        row_ids, wanted_ids = to_device(pairs, self._kernels.device).unbind(1)
        # Two logprobs of a row differ as their logits do.
        gaps = logits[row_ids, wanted_ids] - logits[row_ids, token_ids[row_ids].clamp(min=0)]
        return [*_columns(sampled), sampled.logprobs[row_ids] + gaps]

    def gather_logprobs(self, logits: Tensor, token_ids: Tensor, num_top: int) -> LogprobsTensors:
        count, num_top = len(token_ids), min(num_top, self._vocab_size)
        out = LogprobsTensors(
            logprobs=logits.new_empty(count),
            ranks=token_ids.new_empty(count),
            top_ids=token_ids.new_empty(count, num_top),
            top_logprobs=logits.new_empty(count, num_top),
        )
        self._kernels.gather_logprobs(out, logits, token_ids)
        return out

    def _with_processors(self, metadata: SamplingMetadata, rows: SampledRows) -> SamplingMetadata:
        host, device = self._staging.host, self._kernels.device
        starts = host["edit_starts"][: len(rows.slots) + 1]
        edits: list[tuple[Array, Array, Array]] = []
        masks: list[Array] = []
        deadline = time.monotonic() + MASK_WAIT_SECONDS
        for row, processor in rows.processors:
            edits.append(processor.edits(rows.indices[row]))
            starts[row + 1] = len(edits[-1][0])
            if processor.matcher and not processor.matcher.wait(deadline):
                rows.late_slots.append(int(rows.slots[row]))
            elif (mask := processor.mask()) is not None:
                host["mask_rows"][row] = len(masks)
                masks.append(mask)
        starts[:] = starts.cumsum()
        if starts[-1]:
            ids, penalties, offsets = (np.concatenate(column) for column in zip(*edits, strict=True))
            metadata = replace(
                metadata,
                edit_ids=to_device(ids, device),
                edit_penalties=to_device(penalties.astype(np.float32), device),
                edit_offsets=to_device(offsets.astype(np.float32), device),
            )
        return replace(metadata, masks=to_device(np.stack(masks), device)) if masks else metadata

    def _view(self, count: int) -> SamplingMetadata:
        """The device's buffers for so many rows, with no edits and no masks."""
        device = self._staging.device
        temperature, top_p, min_p, typical_p = device["floats"][:, :count]
        return SamplingMetadata(
            temperature=temperature,
            top_k=device["top_k"][:count],
            top_p=top_p,
            min_p=min_p,
            typical_p=typical_p,
            noise_keys=device["noise_keys"][:count],
            edit_starts=device["edit_starts"][: count + 1],
            edit_ids=self._no_ids,
            edit_penalties=self._no_floats,
            edit_offsets=self._no_floats,
            mask_rows=device["mask_rows"][:count],
            masks=self._no_masks,
        )


def _by_row(by_slot: dict[int, Value], slots: Array) -> list[tuple[int, Value]]:
    if not by_slot:
        return []
    return [(row, by_slot[slot]) for row, slot in enumerate(slots.tolist()) if slot in by_slot]
