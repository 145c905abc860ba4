"""Sets up each step's draws from what it knows of every slot, and has the kernels make them."""

from dataclasses import replace
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, SamplingMetadata
from baton_engine.running.grammars import GrammarCache, mask_words
from baton_engine.running.logits_processor import LogitsProcessor, has_edits
from baton_engine.running.staging import Array, Staging, to_device
from baton_engine.scheduling.plan import Admission, StepPlan

GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow, and would leave only the best token anyway
FLOAT_FIELDS = ("temperature", "top_p", "min_p", "typical_p")


def noise_keys(streams: Array, indices: Array) -> Array:
    """int32 [rows, 2]: output number `indices` of the SplitMix64 generators that start at `streams`."""
    x = streams + (indices + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys: Array = (x ^ (x >> np.uint64(31))).view(np.int32).reshape(-1, 2)
    return keys


class SampledRows:
    """The sampled rows of one step."""

    def __init__(self, slots: Array, indices: Array, edited: list[tuple[int, LogitsProcessor]], top: int) -> None:
        self.slots = slots
        self.indices = indices  # of each row's token in its answer
        self.edited = edited  # (row, its edits)
        self.top = top  # the most top logprobs that a row wants, or -1 if none wants logprobs

    @property
    def depend_on_history(self) -> bool:
        return any(edits.sampling.depends_on_history for _, edits in self.edited)

    def record(self, token_ids: list[int]) -> dict[int, str]:
        """Tell each sequence's edits what was drawn. Returns, by slot, why nothing was."""
        errors = {}
        for row, edits in self.edited:
            if token_ids[row] >= 0:
                edits.record(token_ids[row])
            elif reason := edits.explain_dead_end(self.indices[row]):
                errors[int(self.slots[row])] = reason
        return errors


class Sampler:
    def __init__(
        self, kernels: Kernels, num_slots: int, max_rows: int, vocab_size: int, grammars: GrammarCache
    ) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._grammars = grammars
        # By slot.
        self._floats = np.zeros((len(FLOAT_FIELDS), num_slots), np.float32)
        self._top_k = np.zeros(num_slots, np.int32)
        self._streams = np.zeros(num_slots, np.uint64)
        self._prompt_lengths = np.zeros(num_slots, np.int32)
        self._top_logprobs = np.zeros(num_slots, np.int32)
        self._edits: dict[int, LogitsProcessor] = {}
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
        self._views: dict[int, SamplingMetadata] = {}

    def admit(self, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0
        self._floats[:, slot] = temperature, sampling.top_p, sampling.min_p, sampling.typical_p
        self._top_k[slot] = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        stream = blake2b(f"{sampling.seed} {admission.choice}".encode(), digest_size=8).digest()
        self._streams[slot] = int.from_bytes(stream, "little")
        self._prompt_lengths[slot] = admission.prompt_length
        self._top_logprobs[slot] = -1 if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size)
        self._edits.pop(slot, None)
        if has_edits(sampling):
            grammar = None if sampling.grammar is None else self._grammars.start(sampling.grammar)
            self._edits[slot] = LogitsProcessor(admission, self._vocab_size, grammar)

    def draws(self, plan: StepPlan) -> SampledRows:
        slots, starts, counts, samples = np.array([plan.slots, plan.starts, plan.counts, plan.samples], np.int32)
        after_last = starts + counts + 1 - self._prompt_lengths[slots]
        slots = slots.repeat(samples)
        indices = np.arange(len(slots)) + (after_last - samples.cumsum()).repeat(samples)
        edited = []
        if self._edits:
            edited = [(row, self._edits[slot]) for row, slot in enumerate(slots.tolist()) if slot in self._edits]
        return SampledRows(slots, indices, edited, int(self._top_logprobs[slots].max(initial=-1)))

    def sample(self, out: Tensor, logits: Tensor, draws: SampledRows) -> None:
        host, slots, count = self._staging.host, draws.slots, len(draws.slots)
        host["floats"][:, :count] = self._floats[:, slots]
        host["top_k"][:count] = self._top_k[slots]
        host["noise_keys"][:count] = noise_keys(self._streams[slots], draws.indices)
        host["edit_starts"][: count + 1] = 0
        host["mask_rows"][:count] = -1
        rows = self._views.get(count) or self._view(count)
        if draws.edited:
            rows = self._with_edits(rows, draws)
        self._staging.upload()
        self._kernels.sample(out, logits, rows)

    def _with_edits(self, rows: SamplingMetadata, draws: SampledRows) -> SamplingMetadata:
        host, device = self._staging.host, self._kernels.device
        starts = host["edit_starts"][: len(draws.slots) + 1]
        parts: list[tuple[Array, Array, Array]] = []
        masks: list[Array] = []
        for row, edits in draws.edited:
            parts.append(edits.edits(draws.indices[row]))
            starts[row + 1] = len(parts[-1][0])
            if (mask := edits.mask()) is not None:
                host["mask_rows"][row] = len(masks)
                masks.append(mask)
        starts[:] = starts.cumsum()
        if starts[-1]:
            ids, penalties, offsets = (np.concatenate(column) for column in zip(*parts, strict=True))
            rows = replace(
                rows,
                edit_ids=to_device(ids, device),
                edit_penalties=to_device(penalties.astype(np.float32), device),
                edit_offsets=to_device(offsets.astype(np.float32), device),
            )
        return replace(rows, masks=to_device(np.stack(masks), device)) if masks else rows

    def _view(self, count: int) -> SamplingMetadata:
        on = self._staging.device
        temperature, top_p, min_p, typical_p = on["floats"][:, :count]
        self._views[count] = SamplingMetadata(
            temperature=temperature,
            top_k=on["top_k"][:count],
            top_p=top_p,
            min_p=min_p,
            typical_p=typical_p,
            noise_keys=on["noise_keys"][:count],
            edit_starts=on["edit_starts"][: count + 1],
            edit_ids=self._no_ids,
            edit_penalties=self._no_floats,
            edit_offsets=self._no_floats,
            mask_rows=on["mask_rows"][:count],
            masks=self._no_masks,
        )
        return self._views[count]
