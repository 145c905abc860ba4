"""The causal convolution and the scan. A work item takes a few columns through all the rows of one sequence.

The columns of a head's state do not depend on each other, so the scan keeps it in strips of [key size, STRIP_COLUMNS].
A strip stays in the first-level cache along a prompt, and a decode reads it from memory once and writes it once. A row
does the same arithmetic wherever its chunk starts or ends.
"""

from typing import NamedTuple

from torch import Tensor

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, Ints, Vector, inline
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import exp, extract_lane, load, multiply_add, prefetch, splat, store
from baton_engine.kernels.cpu.operations.rowwise import softplus
from baton_engine.kernels.recurrence import STRIP_COLUMNS, ConvWeights, ScanWeights, StateMetadata
from baton_engine.sizes import ceil_div

CONV_COLUMNS = 512  # of one item
assert STRIP_COLUMNS == 2 * LANES


class ConvArgs(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    input_gate: FloatMatrix
    output_gate: FloatMatrix
    has_gates: bool
    taps: FloatMatrix
    bias: Floats
    silu: bool
    size: int
    channels: int
    pages: FloatMatrix
    query_starts: Ints
    read_pages: Ints
    write_pages: Ints


def conv_work(
    out: Tensor,
    x: Tensor,
    weights: ConvWeights,
    pages: Tensor,
    metadata: StateMetadata,
    gates: tuple[Tensor, Tensor] | None,
) -> tuple[int, ConvArgs]:
    """The number of items, and their arguments."""
    size, channels = weights.taps.shape
    return metadata.read_pages.shape[0] * ceil_div(channels, CONV_COLUMNS), ConvArgs(
        out=out,
        x=x,
        input_gate=gates[0] if gates else None,
        output_gate=gates[1] if gates else None,
        has_gates=gates is not None,
        taps=weights.taps,
        bias=weights.bias,
        silu=weights.silu,
        size=size,
        channels=channels,
        pages=pages,
        query_starts=metadata.query_starts,
        read_pages=metadata.read_pages,
        write_pages=metadata.write_pages,
    )


def causal_conv(args: ConvArgs, item: int, scratch: Floats) -> None:
    """`scratch` holds the item's columns of the last `size` inputs, as a ring. Row r lies at r % size."""
    size, items_per_sequence = args.size, (args.channels + CONV_COLUMNS - 1) // CONV_COLUMNS
    sequence, column = item // items_per_sequence, item % items_per_sequence * CONV_COLUMNS
    first, stop = args.query_starts[sequence], args.query_starts[sequence + 1]
    if first == stop:
        return
    width, page = min(CONV_COLUMNS, args.channels - column), args.read_pages[sequence]
    for index in range(size - 1):
        earlier = scratch + (first + 1 + index) % size * CONV_COLUMNS
        for at in range(0, width, LANES):
            stored = args.pages[page] + index * args.channels + column + at
            store(earlier + at, load(stored, width - at) if page >= 0 else splat(0.0))
    for row in range(first, stop):
        newest = row % size
        for at in range(0, width, LANES):
            x = load(args.x[row] + column + at, width - at)
            if args.has_gates:
                x *= load(args.input_gate[row] + column + at, width - at)
            store(scratch + newest * CONV_COLUMNS + at, x)
            result, place = load(args.bias + column + at, width - at), newest
            for tap in range(size):
                place = place + 1 if place + 1 < size else 0
                weight = load(args.taps[tap] + column + at, width - at)
                result = multiply_add(load(scratch + place * CONV_COLUMNS + at), weight, result)
            if args.silu:
                result /= exp(0.0 - result) + 1.0
            if args.has_gates:
                result *= load(args.output_gate[row] + column + at, width - at)
            store(args.out[row] + column + at, result, width - at)
        if args.write_pages[row] >= 0:
            for index in range(size - 1):
                kept = scratch + (row + 2 + index) % size * CONV_COLUMNS
                stored = args.pages[args.write_pages[row]] + index * args.channels + column
                for at in range(0, width, LANES):
                    store(stored + at, load(kept + at), width - at)


class ScanArgs(NamedTuple):
    out: FloatMatrix
    q: FloatMatrix
    k: FloatMatrix
    v: FloatMatrix
    steps: FloatMatrix
    betas: FloatMatrix
    is_delta: bool
    decay_rates: Floats
    step_biases: Floats
    skips: Floats
    scale: float
    min_step: float
    max_step: float
    heads: int
    heads_per_key: int
    key_size: int
    value_size: int
    pages: FloatMatrix
    query_starts: Ints
    read_pages: Ints
    write_pages: Ints


def scan_work(
    out: Tensor,
    qkv: tuple[Tensor, Tensor, Tensor],
    steps: Tensor,
    betas: Tensor | None,
    weights: ScanWeights,
    pages: Tensor,
    metadata: StateMetadata,
) -> tuple[int, ScanArgs]:
    """The number of items, and their arguments."""
    (q, k, v), heads = qkv, steps.shape[1]
    value_size = v.shape[1] // heads
    return metadata.read_pages.shape[0] * heads * ceil_div(value_size, STRIP_COLUMNS), ScanArgs(
        out=out,
        q=q,
        k=k,
        v=v,
        steps=steps,
        betas=betas,
        is_delta=betas is not None,
        decay_rates=weights.decay_rates,
        step_biases=weights.step_biases,
        skips=weights.skips,
        scale=weights.scale,
        min_step=weights.step_limits[0],
        max_step=weights.step_limits[1],
        heads=heads,
        heads_per_key=heads * weights.key_size // k.shape[1],
        key_size=weights.key_size,
        value_size=value_size,
        pages=pages,
        query_starts=metadata.query_starts,
        read_pages=metadata.read_pages,
        write_pages=metadata.write_pages,
    )


@inline
def _decay_and_strength(args: ScanArgs, row: int, head: int) -> tuple[Vector, Vector]:
    """What the row multiplies the state by, and what it multiplies its change by."""
    step = extract_lane(softplus(splat(args.steps[row][head] + args.step_biases[head])), 0)
    dt = splat(min(max(step, args.min_step), args.max_step))
    strength = 1.0 / (exp(splat(-args.betas[row][head])) + 1.0) if args.is_delta else dt
    return exp(dt * -args.decay_rates[head]), strength


@inline
def _recall(strip: Floats, k: Floats, key_size: int) -> tuple[Vector, Vector]:
    """k @ S, for the two halves of a strip."""
    left = right = splat(0.0)
    for index in range(key_size):
        left = multiply_add(load(strip + index * STRIP_COLUMNS), k[index], left)
        right = multiply_add(load(strip + index * STRIP_COLUMNS + LANES), k[index], right)
    return left, right


@inline
def _update(target: Floats, source: Floats, decay: Vector, change: Vector, k: float) -> Vector:
    state = multiply_add(load(source), decay, change * k)
    store(target, state)
    return state


def recurrent_scan(args: ScanArgs, item: int, scratch: Floats) -> None:
    key_size, strips_per_head = args.key_size, (args.value_size + STRIP_COLUMNS - 1) // STRIP_COLUMNS
    sequence, strip = item // (args.heads * strips_per_head), item % (args.heads * strips_per_head)
    first, stop = args.query_starts[sequence], args.query_starts[sequence + 1]
    if first == stop:
        return
    head, within = strip // strips_per_head, strip % strips_per_head * STRIP_COLUMNS
    key_column, column = head // args.heads_per_key * key_size, head * args.value_size + within
    width, strip_floats = args.value_size - within, key_size * STRIP_COLUMNS
    source = target = scratch
    if args.read_pages[sequence] >= 0:
        source = args.pages[args.read_pages[sequence]] + strip * strip_floats
    else:
        for at in range(0, strip_floats, LANES):
            store(scratch + at, splat(0.0))
    next_strip = source + strip_floats
    recalled_left = recalled_right = splat(0.0)
    if args.is_delta:
        recalled_left, recalled_right = _recall(source, args.k[first] + key_column, key_size)

    stored_row = first - 1
    for row in range(first, stop):
        if row > stored_row:  # The rows up to the next one whose state is stored work in that row's page.
            stored_row = row
            while stored_row < stop - 1 and args.write_pages[stored_row] < 0:
                stored_row += 1
            page = args.write_pages[stored_row]
            target = args.pages[page] + strip * strip_floats if page >= 0 else scratch
        if row + 2 < stop:  # Rows lie too far apart for the processor to foresee them.
            prefetch(args.q[row + 2] + key_column, key_size)
            prefetch(args.k[row + 2] + key_column, key_size)
            prefetch(args.v[row + 2] + column, STRIP_COLUMNS)
        q, k, v = args.q[row] + key_column, args.k[row] + key_column, args.v[row] + column
        decay, strength = _decay_and_strength(args, row, head)
        v_left, v_right = load(v, width), load(v + LANES, width - LANES)
        change_left = (v_left - decay * recalled_left) * strength
        change_right = (v_right - decay * recalled_right) * strength
        out_left = out_right = recalled_left = recalled_right = splat(0.0)
        if args.is_delta and row + 1 < stop:  # The same pass does the next row's `_recall`.
            next_k = args.k[row + 1] + key_column
            for index in range(key_size):
                at = index * STRIP_COLUMNS
                left = _update(target + at, source + at, decay, change_left, k[index])
                right = _update(target + at + LANES, source + at + LANES, decay, change_right, k[index])
                out_left, out_right = multiply_add(left, q[index], out_left), multiply_add(right, q[index], out_right)
                recalled_left = multiply_add(left, next_k[index], recalled_left)
                recalled_right = multiply_add(right, next_k[index], recalled_right)
        else:
            for index in range(key_size):
                at = index * STRIP_COLUMNS
                prefetch(next_strip + at, STRIP_COLUMNS)
                left = _update(target + at, source + at, decay, change_left, k[index])
                right = _update(target + at + LANES, source + at + LANES, decay, change_right, k[index])
                out_left, out_right = multiply_add(left, q[index], out_left), multiply_add(right, q[index], out_right)
        out, skip = args.out[row] + column, args.skips[head]
        store(out, multiply_add(v_left, skip, out_left * args.scale), width)
        store(out + LANES, multiply_add(v_right, skip, out_right * args.scale), width - LANES)
        source = target
