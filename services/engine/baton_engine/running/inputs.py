"""Turns a plan into the model's `Batch`, in buffers that never move."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton_engine.kernels.interface import AttentionMetadata
from baton_engine.models.interface import Batch
from baton_engine.running.block_table import BlockTable
from baton_engine.running.staging import Array, Staging
from baton_engine.scheduling.plan import CrossSpan, StepPlan
from baton_engine.scheduling.sequence import MAX_CROSS_KEYS, blocks_for
from baton_shared.links.tensors import detach

ROW_FIELDS = ("token_ids", "cache_indices", "key_ends", "adapter_slots", "cross_starts", "cross_ends", "sample_rows")


class BatchShape(NamedTuple):
    """All that decides which kernels a step calls, and on which buffers: the key of a captured step."""

    rows: int
    sequences: int
    max_rows: int  # of one sequence
    max_keys: int
    has_adapters: bool
    has_cross: bool


class InputBuffers:
    def __init__(self, max_rows: int, num_slots: int, max_model_len: int, device: torch.device) -> None:
        fields: dict[str, tuple[tuple[int, ...], torch.dtype]] = dict.fromkeys(ROW_FIELDS, ((max_rows,), torch.int32))
        fields |= {
            "positions": ((3, max_rows), torch.int32),
            "cross_rows": ((max_rows,), torch.float32),
            "query_starts": ((max_rows + 1,), torch.int32),
            "slots": ((max_rows,), torch.int32),
        }
        self._staging = Staging(fields, device)
        self._zeros = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self.table = BlockTable(num_slots, blocks_for(max_model_len), device)
        self._cross_table: BlockTable | None = None
        # By slot.
        self.adapter_slots = np.full(num_slots, -1, np.int32)
        self._prompt_positions: dict[int, Array] = {}
        self._cross_spans: dict[int, list[CrossSpan]] = {}

    @property
    def cross_table(self) -> BlockTable:
        if self._cross_table is None:
            self._cross_table = BlockTable(len(self.adapter_slots), blocks_for(MAX_CROSS_KEYS), self._zeros.device)
        return self._cross_table

    def admit(self, plan: StepPlan) -> None:
        self.table.update(plan.new_blocks)
        for admission in plan.admissions:
            slot = admission.slot
            self.adapter_slots[slot] = admission.adapter_slot
            self._prompt_positions.pop(slot, None)
            self._cross_spans.pop(slot, None)
            if admission.positions:
                self._prompt_positions[slot] = detach(plan.frames, admission.positions)
            if admission.cross_spans:
                self._cross_spans[slot] = admission.cross_spans
                self.cross_table.update([(slot, 0, admission.cross_blocks)])

    def stage(self, plan: StepPlan, padded_rows: int) -> BatchShape:
        """Rows from the plan's end to `padded_rows` become sequences of one row, with no keys and no place to write."""
        host, rows, sequences = self._staging.host, len(plan.token_ids), len(plan.slots)
        slots, starts, counts, samples = np.array([plan.slots, plan.starts, plan.counts, plan.samples], np.int32)
        ends = counts.cumsum()
        row_slots, indices = slots, starts
        if rows > sequences:
            row_slots, indices = slots.repeat(counts), np.arange(rows) + (starts + counts - ends).repeat(counts)
        host["query_starts"][1 : sequences + 1] = ends
        host["slots"][:sequences] = slots
        host["token_ids"][:rows] = plan.token_ids
        host["positions"][:, :rows] = indices
        host["key_ends"][:rows] = indices + 1
        host["cache_indices"][:rows] = self.table.cache_indices(row_slots, indices)
        host["adapter_slots"][:rows] = adapters = self.adapter_slots[row_slots]
        if (num_samples := sum(plan.samples)) < rows:
            host["sample_rows"][:num_samples] = np.arange(num_samples) + (ends - samples.cumsum()).repeat(samples)
        has_cross = not self._cross_spans.keys().isdisjoint(plan.slots)
        if has_cross:
            self._stage_cross_keys(plan, indices, padded_rows)
        if self._prompt_positions:
            self._stage_positions(plan)
        if padding := padded_rows - rows:
            host["query_starts"][sequences + 1 : sequences + padding + 1] = np.arange(rows, padded_rows) + 1
            host["slots"][sequences : sequences + padding] = 0
            for name, blank in (("token_ids", 0), ("key_ends", 0), ("cache_indices", -1), ("adapter_slots", -1)):
                host[name][rows:padded_rows] = blank
            host["positions"][:, rows:padded_rows] = 0
        self._staging.upload()
        max_keys, has_adapters = int(indices.max()) + 1, bool(adapters.max() >= 0)
        return BatchShape(padded_rows, sequences + padding, max(plan.counts), max_keys, has_adapters, has_cross)

    def _stage_positions(self, plan: StepPlan) -> None:
        positions, row = self._staging.host["positions"], 0
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            if (given := self._prompt_positions.get(slot)) is not None:
                within = given[:, start : start + count]
                if within.shape[1] < count:
                    positions[:, row : row + count] += given.max() + 1 - given.shape[1]
                positions[:, row : row + within.shape[1]] = within
            row += count

    def _stage_cross_keys(self, plan: StepPlan, indices: Array, padded_rows: int) -> None:
        host, row = self._staging.host, 0
        starts, ends, in_span = (host[name][:padded_rows] for name in ("cross_starts", "cross_ends", "cross_rows"))
        starts[:] = ends[:] = in_span[:] = 0
        for slot, count in zip(plan.slots, plan.counts, strict=True):
            own = indices[row : row + count]
            for span in self._cross_spans.get(slot, ()):
                seeing = row + np.flatnonzero((own >= span.start) & (own < span.stop))
                starts[seeing] = np.where(ends[seeing] > 0, starts[seeing], span.key_start)
                ends[seeing] = span.key_stop
                in_span[seeing] = not span.is_leading
            row += count

    def batch(self, shape: BatchShape) -> Batch:
        on, rows = self._staging.device, shape.rows

        def view(table: BlockTable, starts: Tensor, ends: Tensor, max_keys: int) -> AttentionMetadata:
            query_starts, slots = on["query_starts"][: shape.sequences + 1], on["slots"][: shape.sequences]
            return AttentionMetadata(
                query_starts, slots, table.device, starts[:rows], ends[:rows], shape.max_rows, max_keys
            )

        cross = None
        if shape.has_cross:
            cross = view(self.cross_table, on["cross_starts"], on["cross_ends"], self.cross_table.max_keys)
        return Batch(
            on["token_ids"][:rows],
            on["positions"][:, :rows],
            on["cache_indices"][:rows],
            view(self.table, self._zeros, on["key_ends"], shape.max_keys),
            cross,
            on["cross_rows"][:rows] if shape.has_cross else None,
            on["adapter_slots"][:rows] if shape.has_adapters else None,
        )

    @property
    def token_ids(self) -> Tensor:
        return self._staging.device["token_ids"]

    @property
    def sample_rows(self) -> Tensor:
        """The rows that are drawn from, when not all are."""
        return self._staging.device["sample_rows"]
