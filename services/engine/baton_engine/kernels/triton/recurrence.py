"""The causal convolution and the scan. A program takes a few columns through the rows of one sequence.

The scan has two forms. The stepwise one keeps a part of a head's state in registers and takes a row at a time, so its
bits do not depend on the chunking. The chunked one takes up to CHUNK_ROWS at once on tensor cores, and rounds
differently. Each program reads its sequence's rows and pages on the device, so a captured step serves any batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.recurrence import ConvWeights, ScanWeights, StateMetadata
from baton_engine.kernels.triton.chip import Chip, wait_for_inputs
from baton_engine.kernels.triton.elementwise import softplus
from baton_engine.sizes import ceil_div, power_of_two

MAX_CONV_SPLITS = 16
MAX_STEPWISE_ROWS = 16  # a sequence with more goes to the chunked scan, where that is allowed
STEPWISE_CELLS = 1024  # of a head's state in one program. It has one warp, so that its sums need no barrier.
MIXED_STEP_PROGRAMS = 16  # for each such part. A captured mixed step has hundreds of sequences, most of them empty.
CHUNK_ROWS, CHUNK_VALUES, MAX_CHUNKED_KEYS = 16, 32, 128  # more of any would spill registers
SEARCHED_ROWS = tl.constexpr(128)  # at once, for those whose state is stored


def causal_conv(
    chip: Chip,
    out: Tensor,
    x: Tensor,
    weights: ConvWeights,
    pages: Tensor,
    metadata: StateMetadata,
    gates: tuple[Tensor, Tensor] | None,
) -> None:
    (size, channels), sequences = weights.taps.shape, len(metadata.read_pages)
    rows, columns = (1, 512) if metadata.max_rows == 1 else (16, 128)
    splits = min(MAX_CONV_SPLITS, ceil_div(len(x), 4 * rows * sequences))
    before, after = gates or (None, None)
    chip.launch(
        _convolve, (sequences, ceil_div(channels, columns), splits),
        out, out.stride(0), x, x.stride(0), before, _stride(before), after, _stride(after), weights.taps, weights.bias,
        pages, pages.stride(0), metadata.query_starts, metadata.read_pages, metadata.write_pages, splits,
        SIZE=size, KEPT=power_of_two(size - 1), CHANNELS=channels, SILU=weights.silu, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip


def recurrent_scan(
    chip: Chip,
    out: Tensor,
    qkv: tuple[Tensor, Tensor, Tensor],
    steps: Tensor,
    betas: Tensor | None,
    weights: ScanWeights,
    pages: Tensor,
    metadata: StateMetadata,
    deterministic: bool,
) -> None:
    (q, k, v), heads, key_size = qkv, steps.shape[1], weights.key_size
    value_size, keys = v.shape[1] // heads, max(16, power_of_two(key_size))
    # Tensor cores would round float32 to ten bits. The interpreter does not, and has no other type to test with.
    is_stepwise = deterministic or keys > MAX_CHUNKED_KEYS or (q.dtype == torch.float32 and not q.is_cpu)
    stepwise_rows = metadata.max_rows if is_stepwise else MAX_STEPWISE_ROWS
    arguments = (
        out, out.stride(0), q, q.stride(0), k, k.stride(0), v, v.stride(0),
        steps, steps.stride(0), betas, _stride(betas), weights.decay_rates, weights.step_biases, weights.skips,
        float(weights.scale), *(min(float(limit), torch.finfo().max) for limit in weights.step_limits),
        pages, pages.stride(0), metadata.query_starts, metadata.read_pages, metadata.write_pages, stepwise_rows,
    )  # fmt: skip

    def launch(kernel: Any, programs: int, values: int, **named: int) -> None:
        chip.launch(
            kernel, (programs, heads, ceil_div(value_size, values)), *arguments,
            HEADS_PER_KEY=heads * key_size // k.shape[1], KEY_SIZE=key_size, VALUE_SIZE=value_size,
            KEYS=keys, VALUES=values, **named,
        )  # fmt: skip

    sequences = len(metadata.read_pages)
    programs = sequences if metadata.max_rows == 1 else min(sequences, MIXED_STEP_PROGRAMS)
    launch(_scan_rows, programs, STEPWISE_CELLS // keys, sequences=sequences, num_warps=1)
    if metadata.max_rows > stepwise_rows:
        levels = CHUNK_ROWS.bit_length() - 1
        launch(_scan_chunks, sequences, CHUNK_VALUES, ROWS=CHUNK_ROWS, LEVELS=levels, num_warps=2)


def _stride(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.stride(0)


@triton.jit
def _conv_inputs(
    x, x_stride, gate, gate_stride, history, earliest, first, row, column, live,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The convolution's input at these rows. Those from `earliest` up to the sequence's `first` are in `history`."""
    is_new = live & (row >= first)
    new = tl.load(x + row * x_stride + column, is_new, other=0).to(tl.float32)
    if gate is not None:
        new *= tl.load(gate + row * gate_stride + column, is_new, other=0).to(tl.float32)
    is_old = live & (row < first) & (row >= earliest)
    old = tl.load(history + (row - first + SIZE - 1) * CHANNELS + column, is_old, other=0)
    return tl.where(is_new, new, old)


@triton.jit(do_not_specialize=["splits"])
def _convolve(
    out, out_stride, x, x_stride, before, before_stride, after, after_stride, taps, bias,
    pages, page_stride, query_starts, read_pages, write_pages, splits,
    SIZE: tl.constexpr, KEPT: tl.constexpr, CHANNELS: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The splits take a sequence's tiles of rows in turn. Only the first reads the state, so only it may write one."""
    wait_for_inputs(OVERLAP)
    sequence, split = tl.program_id(0), tl.program_id(2)
    first, stop = tl.load(query_starts + sequence).to(tl.int64), tl.load(query_starts + sequence + 1).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists, page = column < CHANNELS, tl.load(read_pages + sequence).to(tl.int64)
    history, earliest = pages + page * page_stride, tl.where(page >= 0, first - (SIZE - 1), first)
    start = first + split * ROWS
    while start < stop:
        row = start + tl.arange(0, ROWS)[:, None]
        live = exists & (row < stop)
        result = tl.zeros((ROWS, COLUMNS), tl.float32) + tl.load(bias + column, exists, other=0)
        for tap in tl.static_range(SIZE):
            inputs = _conv_inputs(
                x, x_stride, before, before_stride, history, earliest, first, row - (SIZE - 1 - tap), column, live,
                SIZE, CHANNELS,
            )  # fmt: skip
            weight = tl.broadcast_to(tl.load(taps + tap * CHANNELS + column, exists, other=0), (ROWS, COLUMNS))
            result = tl.fma(inputs, weight, result)
        if SILU:
            result *= tl.sigmoid(result)
        if after is not None:
            result *= tl.load(after + row * after_stride + column, live, other=0).to(tl.float32)
        tl.store(out + row * out_stride + column, result, live)
        start += splits * ROWS

    # The last state is stored first, since the first may overwrite the history that the others are made from.
    end = tl.where(split == 0, stop, first)
    while end > first:
        searched = end - 1 - tl.arange(0, SEARCHED_ROWS)
        is_stored = tl.load(write_pages + searched, searched >= first, other=-1) >= 0
        stored_row = tl.max(tl.where(is_stored, searched, -1))
        if stored_row >= 0:
            target = pages + tl.load(write_pages + stored_row).to(tl.int64) * page_stride
            index = tl.arange(0, KEPT)[:, None]
            is_kept = exists & (index < SIZE - 1)
            kept = _conv_inputs(
                x, x_stride, before, before_stride, history, earliest, first, stored_row - (SIZE - 2) + index, column,
                is_kept, SIZE, CHANNELS,
            )  # fmt: skip
            tl.debug_barrier()  # Other threads may still be reading what this overwrites.
            tl.store(target + index * CHANNELS + column, kept, is_kept)
        end = tl.where(stored_row >= 0, stored_row, end - SEARCHED_ROWS)


@triton.jit
def _step_sizes(steps, min_step, max_step):
    return tl.minimum(tl.maximum(softplus(steps), min_step), max_step)


@triton.jit
def _read_state(pages, page_stride, page, cells, exists):
    return tl.load(pages + page * page_stride + cells, tl.where(exists, page, -1) >= 0, other=0)


@triton.jit(do_not_specialize=["stepwise_rows", "sequences"])
def _scan_rows(
    out, out_stride, q, q_stride, k, k_stride, v, v_stride, steps, step_stride, betas, beta_stride,
    decay_rates, step_biases, skips, scale, min_step, max_step,
    pages, page_stride, query_starts, read_pages, write_pages, stepwise_rows, sequences,
    HEADS_PER_KEY: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The programs take the sequences in turn. Those after the last row are a captured step's padding."""
    wait_for_inputs(OVERLAP)
    sequence, head = tl.program_id(0), tl.program_id(1)
    key, value = tl.arange(0, KEYS)[None, :], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[:, None]
    has_key, has_value = key < KEY_SIZE, value < VALUE_SIZE
    key_column, column = head // HEADS_PER_KEY * KEY_SIZE + key, head * VALUE_SIZE + value
    rate, step_bias, skip = tl.load(decay_rates + head), tl.load(step_biases + head), tl.load(skips + head)
    cells, all_rows = column * KEY_SIZE + key, tl.load(query_starts + sequences)
    while tl.load(query_starts + tl.minimum(sequence, sequences)) < all_rows:
        row, stop = tl.load(query_starts + sequence).to(tl.int64), tl.load(query_starts + sequence + 1).to(tl.int64)
        stop = tl.where(stop - row > stepwise_rows, row, stop)  # The chunked scan takes it.
        page = tl.where(row < stop, tl.load(read_pages + sequence), -1).to(tl.int64)
        state = _read_state(pages, page_stride, page, cells, has_key & has_value)  # [VALUES, KEYS]
        while row < stop:
            queries = tl.load(q + row * q_stride + key_column, has_key, other=0).to(tl.float32)
            keys = tl.load(k + row * k_stride + key_column, has_key, other=0).to(tl.float32)
            values = tl.load(v + row * v_stride + column, has_value, other=0).to(tl.float32)
            dt = _step_sizes(tl.load(steps + row * step_stride + head).to(tl.float32) + step_bias, min_step, max_step)
            written = tl.load(write_pages + row).to(tl.int64)
            state *= tl.exp(-rate * dt)
            if betas is None:
                change = dt * values
            else:
                beta = tl.sigmoid(tl.load(betas + row * beta_stride + head).to(tl.float32))
                change = beta * (values - tl.sum(state * keys, 1)[:, None])
            state += change * keys
            result = scale * tl.sum(state * queries, 1)[:, None] + skip * values
            tl.store(out + row * out_stride + column, result, has_value)
            if written >= 0:
                tl.store(pages + written * page_stride + cells, state, has_key & has_value)
            row += 1
        sequence += tl.num_programs(0)


@triton.jit
def _invert(upper, ROWS: tl.constexpr, LEVELS: tl.constexpr):
    """The inverse of I + upper, which is 0 from the diagonal down. Each level joins pairs of inverted blocks."""
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -upper, 0.0))
    for level in tl.static_range(1, LEVELS):
        between = tl.where((i ^ j) >> level == 1, upper, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between), inverse)
    return inverse


@triton.jit(do_not_specialize=["stepwise_rows"])
def _scan_chunks(
    out, out_stride, q, q_stride, k, k_stride, v, v_stride, steps, step_stride, betas, beta_stride,
    decay_rates, step_biases, skips, scale, min_step, max_step,
    pages, page_stride, query_starts, read_pages, write_pages, stepwise_rows,
    HEADS_PER_KEY: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, ROWS: tl.constexpr, LEVELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Row i of a chunk adds outer(k[i], change[i]) to the state, and row j sees that faded by the decays in between.

    In a delta net each change depends on the earlier ones, which is a triangular system of equations. The values
    are the first axis of every large product, so that each warp keeps its part of the state in its own registers.
    """
    wait_for_inputs(OVERLAP)
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, stop = tl.load(query_starts + sequence).to(tl.int64), tl.load(query_starts + sequence + 1).to(tl.int64)
    if stop - start <= stepwise_rows:
        return
    key, value = tl.arange(0, KEYS)[None, :], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[:, None]
    has_key, has_value = key < KEY_SIZE, value < VALUE_SIZE
    key_column, column = head // HEADS_PER_KEY * KEY_SIZE + key, head * VALUE_SIZE + value
    page = tl.load(read_pages + sequence).to(tl.int64)
    state = _read_state(pages, page_stride, page, column * KEY_SIZE + key, has_key & has_value)  # [VALUES, KEYS]
    rate, step_bias, skip = tl.load(decay_rates + head), tl.load(step_biases + head), tl.load(skips + head)
    index = tl.arange(0, ROWS)
    i, j = index[:, None], index[None, :]
    while start < stop:
        left = (stop - start).to(tl.int32)
        queries = tl.load(q + start * q_stride + (i * q_stride + key_column), (i < left) & has_key, other=0)
        keys = tl.load(k + start * k_stride + (i * k_stride + key_column), (i < left) & has_key, other=0)
        values = tl.load(v + start * v_stride + (j * v_stride + column), (j < left) & has_value, other=0)
        step = tl.load(steps + (start + index) * step_stride + head, index < left, other=0).to(tl.float32)
        # A chunk ends at the first row whose state is stored, or at the sequence's last. Later rows change nothing.
        is_last = tl.load(write_pages + start + index, index < left - 1, other=0) >= 0
        count = tl.min(tl.where(is_last, index + 1, ROWS))
        dt = tl.where(index < count, _step_sizes(step + step_bias, min_step, max_step), 0)
        log_decays = tl.cumsum(-rate * dt, 0)
        log_decay = tl.sum(tl.where(index == ROWS - 1, log_decays, 0))  # of the whole chunk
        since_start = tl.exp(log_decays)[None, :]
        fading = tl.where(i <= j, tl.exp(log_decays[None, :] - log_decays[:, None]), 0)
        seen = (fading * tl.dot(keys, tl.trans(queries))).to(keys.dtype)
        if betas is None:
            changes = dt[None, :] * values
        else:
            beta = tl.load(betas + (start + index) * beta_stride + head, index < left, other=0).to(tl.float32)
            beta = tl.where(index < count, tl.sigmoid(beta), 0)[None, :]
            inverse = _invert(tl.where(i < j, beta * fading * tl.dot(keys, tl.trans(keys)), 0), ROWS, LEVELS)
            recalled = since_start * tl.dot(state.to(keys.dtype), tl.trans(keys))
            changes = tl.dot(beta * (values - recalled), inverse)
        result = tl.dot(changes.to(keys.dtype), seen, since_start * tl.dot(state.to(keys.dtype), tl.trans(queries)))
        outputs = out + start * out_stride + (j * out_stride + column)
        tl.store(outputs, scale * result + skip * values, (j < count) & has_value)
        faded = changes * tl.exp(log_decay - log_decays)[None, :]
        state = tl.dot(faded.to(keys.dtype), keys, tl.exp(log_decay) * state)
        start += count
        written = tl.load(write_pages + start - 1).to(tl.int64)
        if written >= 0:
            tl.store(pages + written * page_stride + column * KEY_SIZE + key, state, has_key & has_value)
