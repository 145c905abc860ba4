"""LoRA for a batch in which each row may have its own adapter: one launch down to the rank, and one back up."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import LoraWeights
from baton_engine.kernels.triton.chip import Chip
from baton_engine.sizes import ceil_div

ROWS = tl.constexpr(16)
RANKS = tl.constexpr(16)
COLUMNS = tl.constexpr(128)
# The way down has a long sum and few outputs, so programs share the inputs. The count follows from the width alone.
MAX_SPLITS = 8
MIN_SPLIT_INPUTS = 512


def add_lora(chip: Chip, out: Tensor, x: Tensor, lora: LoraWeights, adapter_indices: Tensor) -> None:
    (_, max_rank, a_width), heads = lora.a.shape, lora.heads
    inputs, outputs = x.shape[1] // heads, out.shape[1] // heads
    rows, splits = len(x), min(MAX_SPLITS, ceil_div(inputs, MIN_SPLIT_INPUTS))
    tiles, low = ceil_div(rows, ROWS.value), x.new_empty(rows, heads, splits, max_rank, dtype=torch.float32)
    shared = (lora.ranks, adapter_indices, rows, max_rank)
    chip.launch(
        _shrink, (tiles * heads, min(rows, ROWS.value), ceil_div(max_rank, RANKS.value) * splits),
        low, x, x.stride(0), lora.a, *lora.a.stride()[:2], *shared,
        INPUTS=inputs, SPLITS=splits, HEADS=heads, HEAD_STRIDE=inputs if a_width > inputs else 0,
    )  # fmt: skip
    chip.launch(
        _expand, (tiles * heads, ceil_div(outputs, COLUMNS.value)),
        out, out.stride(0), low, lora.b, *lora.b.stride()[:2], *shared,
        OUTPUTS=outputs, SPLITS=splits, HEADS=heads, HEAD_STRIDE=outputs if lora.b.shape[2] > outputs else 0,
    )  # fmt: skip


@triton.jit(do_not_specialize=["ranks", "adapter_indices", "rows"])
def _shrink(
    low, inputs, input_stride, a, adapter_stride, rank_stride, ranks, adapter_indices, rows, max_rank,
    INPUTS: tl.constexpr, SPLITS: tl.constexpr, HEADS: tl.constexpr, HEAD_STRIDE: tl.constexpr,
):  # fmt: skip
    """A program sums one split of a head's inputs, for the rows of its tile that use one adapter.

    Each expert's part of an adapter counts as one, so there may be thousands. The grid therefore has a program for
    each row of a tile, and that of the first row with an adapter serves them all.
    """
    within, head = tl.arange(0, ROWS), tl.program_id(0) % HEADS
    row = (tl.program_id(0) // HEADS * ROWS + within).to(tl.int64)
    first, split = tl.program_id(2) // SPLITS * RANKS, tl.program_id(2) % SPLITS
    adapters = tl.load(adapter_indices + row, row < rows, other=-1)
    adapter = tl.sum(tl.where(within == tl.program_id(1), adapters, 0))
    own, rank = adapters == adapter, tl.load(ranks + adapter, adapter >= 0, other=0)
    if (first >= rank) | (tl.min(tl.where(own, within, ROWS)) != tl.program_id(1)):
        return
    column = (first + tl.arange(0, RANKS))[None, :]
    weight = a + adapter.to(tl.int64) * adapter_stride + head * HEAD_STRIDE + column * rank_stride
    inputs += head * INPUTS
    STEPS: tl.constexpr = (INPUTS + COLUMNS * SPLITS - 1) // (COLUMNS * SPLITS)
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for step in range(STEPS):
        at = (split * STEPS + step) * COLUMNS + tl.arange(0, COLUMNS)
        x = tl.load(inputs + row[:, None] * input_stride + at[None, :], own[:, None] & (at[None, :] < INPUTS), other=0)
        w = tl.load(weight + at[:, None], (column < rank) & (at[:, None] < INPUTS), other=0)
        total = tl.dot(x, w, total, input_precision="ieee")
    part = (row[:, None] * HEADS + head) * SPLITS + split
    tl.store(low + part * max_rank + column, total, own[:, None] & (column < rank))


@triton.jit(do_not_specialize=["ranks", "adapter_indices", "rows"])
def _expand(
    out, out_stride, low, b, adapter_stride, rank_stride, ranks, adapter_indices, rows, max_rank,
    OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, HEADS: tl.constexpr, HEAD_STRIDE: tl.constexpr,
):  # fmt: skip
    """A program takes the adapters of its tile in turn, from the highest index down."""
    row, head = (tl.program_id(0) // HEADS * ROWS + tl.arange(0, ROWS)).to(tl.int64), tl.program_id(0) % HEADS
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    adapters = tl.load(adapter_indices + row, row < rows, other=-1)
    adapter = tl.max(adapters)
    while adapter >= 0:
        own, rank = (adapters == adapter)[:, None], tl.load(ranks + adapter)
        weight = b + adapter.to(tl.int64) * adapter_stride + head * HEAD_STRIDE + column
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, rank, RANKS):
            at = start + tl.arange(0, RANKS)
            x = tl.zeros((ROWS, RANKS), tl.float32)
            for split in tl.static_range(SPLITS):
                part = low + ((row[:, None] * HEADS + head) * SPLITS + split) * max_rank + at[None, :]
                x += tl.load(part, own & (at[None, :] < rank), other=0)
            w = tl.load(weight + at[:, None] * rank_stride, (at[:, None] < rank) & (column < OUTPUTS), other=0)
            total = tl.dot(x.to(w.dtype), w, total, input_precision="ieee")
        if rank > 0:
            target, live = out + row[:, None] * out_stride + head * OUTPUTS + column, own & (column < OUTPUTS)
            tl.store(target, tl.load(target, live).to(tl.float32) + total, live)
        adapter = tl.max(tl.where(adapters < adapter, adapters, -1))
