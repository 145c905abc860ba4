"""Turns a plan into the model's `Batch`, in buffers that never move."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from baton_engine.cache_groups import MAX_CROSS_KEYS, CacheKind, Transient, Window
from baton_engine.kernels.interface import AttentionMetadata
from baton_engine.kernels.recurrence import StateMetadata
from baton_engine.models.interface import Batch
from baton_engine.running.staging import Array, Staging, to_device
from baton_engine.scheduling.plan import NO_END, NO_PAGE, CrossSpan, StepPlan
from baton_shared.links.tensors import detach
from baton_shared.prefix import BLOCK_SIZE

# What a padding row holds: no keys, no place to write, and no adapter.
PADDING = {"token_ids": 0, "positions": 0, "key_ends": 0, "cache_indices": -1, "adapter_indices": -1}


class BatchShape(NamedTuple):
    """All that decides which kernels a step calls, and on which buffers: the key of a captured step."""

    rows: int
    sequences: int
    max_rows: int  # of one sequence
    max_keys: int
    has_adapters: bool
    has_cross: bool


class BlockTables:
    """The KV blocks of each cache group and slot, on the host and on the device."""

    def __init__(self, num_groups: int, num_slots: int, max_blocks: int, device: torch.device) -> None:
        self._host = np.zeros((num_groups, num_slots, max_blocks), np.int32)
        self.device = torch.from_numpy(self._host).to(device)  # on a CPU, the same memory

    def update(self, new_blocks: list[tuple[int, int, int, list[int]]]) -> None:
        """Takes a plan's `new_blocks`."""
        for group, slot, index, blocks in new_blocks:
            self._host[group, slot, index : index + len(blocks)] = blocks
        if new_blocks and not self.device.is_cpu:
            _, num_slots, width = self._host.shape
            firsts = [((group * num_slots + slot) * width + index, ids) for group, slot, index, ids in new_blocks]
            changed = np.concatenate([np.arange(first, first + len(ids)) for first, ids in firsts])
            values = to_device(self._host.reshape(-1)[changed], self.device.device)
            self.device.view(-1).index_copy_(0, to_device(changed, self.device.device), values)

    def cache_indices(self, slots: Array | int, indices: Array) -> Array:
        """[groups, len(indices)]: where in the pool these keys of these slots lie. vLLM calls it the slot mapping."""
        found: Array = self._host[:, slots, indices // BLOCK_SIZE] * BLOCK_SIZE + indices % BLOCK_SIZE
        return found


class InputBuffers:
    def __init__(
        self, groups: Sequence[CacheKind], max_rows: int, num_slots: int, max_model_len: int, device: torch.device
    ) -> None:
        by_row, by_group_and_row = ((max_rows,), torch.int32), ((len(groups), max_rows), torch.int32)
        self._staging = Staging(
            {
                "token_ids": by_row,
                "positions": ((3, max_rows), torch.int32),
                "token_types": by_row,
                "adapter_indices": by_row,
                "sample_rows": by_row,
                "cross_rows": ((max_rows,), torch.float32),
                "cache_indices": by_group_and_row,
                "key_starts": by_group_and_row,
                "key_ends": by_group_and_row,
                "query_starts": ((max_rows + 1,), torch.int32),
                "slots": by_row,  # of each sequence
                "read_pages": by_row,  # of each sequence
                "write_pages": by_row,
            },
            device,
        )
        self._groups = groups
        self._cross_groups = [index for index, group in enumerate(groups) if not group.holds_tokens]
        self._window_groups = [index for index, group in enumerate(groups) if isinstance(group, Window)]
        self._window_sizes = np.array([[group.size] for group in groups if isinstance(group, Window)], np.int32)
        self._bidirectional_groups = [index for index, group in enumerate(groups) if group.bidirectional]
        self._encoder_groups = {index: group for index, group in enumerate(groups) if isinstance(group, Transient)}
        max_blocks = max(group.num_blocks(max_model_len, MAX_CROSS_KEYS) for group in groups)
        self.block_tables = BlockTables(len(groups), num_slots, max_blocks, device)
        # By slot.
        self.adapter_indices = np.full(num_slots, -1, np.int32)
        self._second_text_starts = np.full(num_slots, NO_END, np.int32)
        self._prompt_positions: dict[int, Array] = {}
        self._cross_spans: dict[int, list[CrossSpan]] = {}
        self._pictures: dict[int, list[tuple[int, int]]] = {}  # only if some layers see them whole

    def update(self, plan: StepPlan) -> None:
        """Take in the plan's new blocks and sequences."""
        self.block_tables.update(plan.new_blocks)
        for new in plan.new_sequences:
            slot = new.slot
            self.adapter_indices[slot] = new.adapter_index
            self._second_text_starts[slot] = new.second_text_start
            self._prompt_positions.pop(slot, None)
            self._cross_spans.pop(slot, None)
            self._pictures.pop(slot, None)
            if new.media_spans and self._bidirectional_groups:
                self._pictures[slot] = new.media_spans
            if new.positions:
                self._prompt_positions[slot] = detach(plan.frames, new.positions)
            if new.cross_spans:
                self._cross_spans[slot] = new.cross_spans

    def stage(self, plan: StepPlan, padded_rows: int, any_sequences: bool = False) -> BatchShape:
        """Fill the buffers. Each row from the plan's end to `padded_rows` becomes a padding sequence of one row.

        With `any_sequences` the shape depends on `padded_rows` alone. The padding rows are then one sequence, and
        sequences with no rows follow it.
        """
        host, rows, sequences = self._staging.host, len(plan.token_ids), len(plan.slots)
        slots, starts, counts, samples = np.array([plan.slots, plan.starts, plan.counts, plan.sample_counts], np.int32)
        query_ends = counts.cumsum()
        row_slots, indices = slots, starts  # each row's slot, and its token's index in its sequence
        if rows > sequences:
            row_slots, indices = slots.repeat(counts), np.arange(rows) + (starts + counts - query_ends).repeat(counts)
        host["query_starts"][1 : sequences + 1] = query_ends
        host["slots"][:sequences] = slots
        host["token_ids"][:rows] = plan.token_ids
        host["positions"][:, :rows] = indices
        host["cache_indices"][:, :rows] = self.block_tables.cache_indices(row_slots, indices)
        host["key_ends"][:, :rows] = indices + 1
        if self._window_groups:
            host["key_starts"][self._window_groups, :rows] = np.maximum(0, indices + 1 - self._window_sizes)
        if self._encoder_groups:
            self._stage_encoder_keys(indices, (starts + counts).repeat(counts))
            host["token_types"][:rows] = indices >= self._second_text_starts[row_slots]
        host["adapter_indices"][:rows] = adapters = self.adapter_indices[row_slots]
        if (num_samples := sum(plan.sample_counts)) < rows:
            unsampled_before = query_ends - samples.cumsum()
            host["sample_rows"][:num_samples] = np.arange(num_samples) + unsampled_before.repeat(samples)
        has_cross = not self._cross_spans.keys().isdisjoint(plan.slots)
        if has_cross:
            self._stage_cross_keys(plan, indices, padded_rows)
        if self._pictures and plan.embeddings:
            self._stage_pictures(plan)
        if self._prompt_positions:
            self._stage_positions(plan)
        if any_sequences:
            padded_sequences, max_rows = min(padded_rows, len(self.adapter_indices) + 1), padded_rows
            host["query_starts"][sequences + 1 : padded_sequences + 1] = padded_rows
        else:
            padded_sequences, max_rows = sequences + padded_rows - rows, max(plan.counts)
            host["query_starts"][sequences + 1 : padded_sequences + 1] = range(rows + 1, padded_rows + 1)
        if padded_sequences > sequences:
            host["slots"][sequences:padded_sequences] = 0
            for name, value in PADDING.items():
                host[name][..., rows:padded_rows] = value
        if plan.state_reads:
            self._stage_states(plan, padded_rows)
        self._staging.upload()
        return BatchShape(
            rows=padded_rows,
            sequences=padded_sequences,
            max_rows=max_rows,
            max_keys=int(indices.max()) + 1,
            has_adapters=bool(adapters.max() >= 0),
            has_cross=has_cross,
        )

    def _stage_encoder_keys(self, indices: Array, lengths: Array) -> None:
        """A row attends in both directions, as far as its group reaches. `lengths` are those of the rows' inputs."""
        host, rows = self._staging.host, len(indices)
        for index, group in self._encoder_groups.items():
            reach = group.reach or lengths
            host["key_starts"][index, :rows] = np.maximum(0, indices - reach)
            host["key_ends"][index, :rows] = np.minimum(lengths, indices + reach + 1)

    def _stage_states(self, plan: StepPlan, padded_rows: int) -> None:
        """Padding reads no state and writes none."""
        reads, writes = self._staging.host["read_pages"], self._staging.host["write_pages"]
        reads[:padded_rows] = writes[:padded_rows] = NO_PAGE
        reads[: len(plan.slots)] = plan.state_reads
        for row, page in plan.state_writes:
            writes[row] = page

    @contextmanager
    def states_unchanged(self) -> Iterator[None]:
        """Meanwhile the staged step writes no recurrent state, and so is safe to run any number of times."""
        write_pages = self._staging.device["write_pages"]
        staged = write_pages.clone()
        write_pages.fill_(NO_PAGE)
        try:
            yield
        finally:
            write_pages.copy_(staged)

    def _stage_pictures(self, plan: StepPlan) -> None:
        """A picture's rows attend up to its end. The scheduler has ended no chunk inside one."""
        key_ends, row = self._staging.host["key_ends"], 0
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            for first, stop in self._pictures.get(slot, ()):
                if start < stop <= start + count:
                    key_ends[self._bidirectional_groups, row + max(0, first - start) : row + stop - start] = stop
            row += count

    def _stage_positions(self, plan: StepPlan) -> None:
        """M-RoPE: a prompt brings its own positions, and its answer counts on from the largest of them."""
        positions, row = self._staging.host["positions"], 0
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            if (given := self._prompt_positions.get(slot)) is not None:
                in_prompt = given[:, start : start + count]
                if in_prompt.shape[1] < count:
                    positions[:, row : row + count] += given.max() + 1 - given.shape[1]
                positions[:, row : row + in_prompt.shape[1]] = in_prompt
            row += count

    def _stage_cross_keys(self, plan: StepPlan, indices: Array, padded_rows: int) -> None:
        """A row attends to the keys from the first of its spans to the last."""
        host, row = self._staging.host, 0
        starts, ends, in_span = np.zeros((3, padded_rows), np.int32)
        for slot, count in zip(plan.slots, plan.counts, strict=True):
            own = indices[row : row + count]
            for span in self._cross_spans.get(slot, ()):
                rows = row + np.flatnonzero((own >= span.start) & (own < span.stop))
                starts[rows] = np.where(ends[rows] > 0, starts[rows], span.key_start)
                ends[rows] = span.key_stop
                in_span[rows] = not span.is_leading
            row += count
        host["key_starts"][self._cross_groups, :padded_rows] = starts
        host["key_ends"][self._cross_groups, :padded_rows] = ends
        host["cross_rows"][:padded_rows] = in_span

    def batch(self, shape: BatchShape) -> Batch:
        """Views of the device's buffers, which see whatever is staged next."""
        device, rows = self._staging.device, shape.rows
        query_starts, slots = device["query_starts"][: shape.sequences + 1], device["slots"][: shape.sequences]
        attention = [
            AttentionMetadata(
                query_starts=query_starts,
                table_rows=slots,
                block_table=self.block_tables.device[index],
                key_starts=device["key_starts"][index, :rows],
                key_ends=device["key_ends"][index, :rows],
                max_rows=shape.max_rows,
                max_keys=shape.max_keys if group.holds_tokens else MAX_CROSS_KEYS,
            )
            for index, group in enumerate(self._groups)
        ]
        return Batch(
            token_ids=device["token_ids"][:rows],
            positions=device["positions"][:, :rows],
            cache_indices=device["cache_indices"][:, :rows].unbind(),
            attn_metadata=attention,
            state_metadata=StateMetadata(
                query_starts, device["read_pages"][: shape.sequences], device["write_pages"][:rows], shape.max_rows
            ),
            token_types=device["token_types"][:rows],
            cross_rows=device["cross_rows"][:rows] if shape.has_cross else None,
            adapter_indices=device["adapter_indices"][:rows] if shape.has_adapters else None,
        )

    @property
    def token_ids(self) -> torch.Tensor:
        return self._staging.device["token_ids"]

    @property
    def sample_rows(self) -> torch.Tensor:
        """The rows that are sampled from, when not all are."""
        return self._staging.device["sample_rows"]
