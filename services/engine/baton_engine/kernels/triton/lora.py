"""LoRA for a batch in which each row may have its own adapter: one launch down to the rank, and one back up."""

import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import LoraWeights
from baton_engine.kernels.triton.chip import Chip
from baton_engine.sizes import ceil_div

ROWS = tl.constexpr(16)
RANKS = tl.constexpr(16)
COLUMNS = tl.constexpr(128)


def add_lora(chip: Chip, out: Tensor, x: Tensor, lora: LoraWeights, slots: Tensor) -> None:
    num_slots, max_rank, inputs = lora.a.shape
    tiles, low = ceil_div(len(x), ROWS.value), x.new_empty(len(x), max_rank)
    chip.launch(
        _shrink, (tiles, num_slots, ceil_div(max_rank, RANKS.value)),
        low, x, x.stride(0), lora.a, *lora.a.stride()[:2], lora.ranks, slots, len(x), max_rank, INPUTS=inputs,
    )  # fmt: skip
    chip.launch(
        _expand, (tiles, ceil_div(out.shape[1], COLUMNS.value)),
        out, out.stride(0), low, lora.b, *lora.b.stride()[:2], lora.ranks, slots, len(x), max_rank,
        OUTPUTS=out.shape[1],
    )  # fmt: skip


@triton.jit(do_not_specialize=["ranks", "slots", "rows"])
def _shrink(
    low, inputs, input_stride, a, slot_stride, rank_stride, ranks, slots, rows, max_rank, INPUTS: tl.constexpr,
):  # fmt: skip
    """A program serves the rows of its tile that use one slot. The sum is long, so the slots run side by side."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    slot, first = tl.program_id(1), tl.program_id(2) * RANKS
    own, rank = tl.load(slots + row, row < rows, other=-1) == slot, tl.load(ranks + slot)
    if (first >= rank) | (tl.sum(own.to(tl.int32)) == 0):
        return
    column = (first + tl.arange(0, RANKS))[None, :]
    weight = a + slot.to(tl.int64) * slot_stride + column * rank_stride
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        at = start + tl.arange(0, COLUMNS)
        x = tl.load(inputs + row[:, None] * input_stride + at[None, :], own[:, None] & (at[None, :] < INPUTS), other=0)
        w = tl.load(weight + at[:, None], (column < rank) & (at[:, None] < INPUTS), other=0)
        total = tl.dot(x, w, total, input_precision="ieee")
    tl.store(low + row[:, None] * max_rank + column, total, own[:, None] & (column < rank))


@triton.jit(do_not_specialize=["ranks", "slots", "rows"])
def _expand(
    out, out_stride, low, b, slot_stride, rank_stride, ranks, slots, rows, max_rank, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """A program takes the slots of its tile in turn, from the highest down."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row_slots = tl.load(slots + row, row < rows, other=-1)
    slot = tl.max(row_slots)
    while slot >= 0:
        own, rank = (row_slots == slot)[:, None], tl.load(ranks + slot)
        weight = b + slot.to(tl.int64) * slot_stride + column
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, rank, RANKS):
            at = start + tl.arange(0, RANKS)
            x = tl.load(low + row[:, None] * max_rank + at[None, :], own & (at[None, :] < rank), other=0)
            w = tl.load(weight + at[:, None] * rank_stride, (at[:, None] < rank) & (column < OUTPUTS), other=0)
            total = tl.dot(x, w, total, input_precision="ieee")
        if rank > 0:
            target, live = out + row[:, None] * out_stride + column, own & (column < OUTPUTS)
            tl.store(target, tl.load(target, live).to(tl.float32) + total, live)
        slot = tl.max(tl.where(row_slots < slot, row_slots, -1))
