"""Cases for `kernel_cases.check`: the convolution and the scan of recurrent layers.

A page's layout is a back end's own, so a case shows what a step has stored by what later steps make of it.
"""

from functools import partial
from itertools import accumulate
from math import inf

import torch

from baton_engine.kernels.recurrence import (
    MAX_CONV_SIZE,
    MAX_KEY_SIZE,
    ConvWeights,
    ScanWeights,
    StateMetadata,
    conv_state_floats,
    scan_state_floats,
)

NUM_PAGES = 7
# Each step has, for each sequence, (the page that it reads, its number of rows, the page that it writes by row).
STEPS = [
    [(-1, 1, {0: 0}), (-1, 0, {}), (-1, 83, {15: 1, 82: 2}), (-1, 2, {})],
    [(0, 3, {0: 0, 1: 3, 2: 4}), (1, 1, {0: 5}), (1, 2, {}), (2, 18, {1: 2, 17: 6})],  # drafts, a shared hit, in place
    [(page, 1, {}) for page in range(NUM_PAGES)],
]
CROWDED_STEPS = [[(-1, 1, {})] * 16 + [(-1, 2, {1: 0}), (-1, 0, {})], [(0, 1, {})]]
LONG_STEPS = [[(-1, 700, {255: 0, 687: 1, 699: 2})], [(page, 1, {0: page}) for page in range(3)]]


def state_metadata(rig, step, padding=0):
    reads, counts, writes = zip(*step, strict=True)
    write_pages = [pages.get(row, -1) for count, pages in zip(counts, writes, strict=True) for row in range(count)]
    return StateMetadata(
        rig.ints([0, *accumulate(counts)]), rig.ints(reads), rig.ints(write_pages + [-1] * padding), max(counts)
    )


class Convolution:
    def __init__(self, rig, channels, size=4, gated=False):
        self.kernels, self.gated, self.width, self.input_widths = rig.kernels, gated, channels, [channels] * 3
        taps, bias = rig.floats(rig.random(size, channels, scale=size**-0.5)), rig.floats(rig.random(channels))
        self.weights = ConvWeights(taps, bias, silu=not gated)
        self.pages = rig.kernels.new_state_pages(NUM_PAGES, conv_state_floats(size, channels)).fill_(torch.nan)

    def run(self, out, inputs, metadata):
        x, *gates = inputs.split(self.input_widths, 1)
        self.kernels.causal_conv(out, x, self.weights, self.pages, metadata, tuple(gates) if self.gated else None)


class Scan:
    """Its heads range from one that remembers a whole prompt to one that forgets within a few tokens."""

    def __init__(self, rig, heads, key_heads, key_size, value_size, delta=True, step_limits=(0.0, inf)):
        self.kernels, self.delta, self.width = rig.kernels, delta, heads * value_size
        self.input_widths = [key_heads * key_size] * 2 + [self.width, heads, heads]
        rates, biases, skips = map(rig.floats, (torch.logspace(-2.5, 0.5, heads), *rig.random(2, heads)))
        self.weights = ScanWeights(key_size, rates, biases, skips, 0.7, step_limits)
        floats = scan_state_floats(heads, key_size, value_size)
        self.pages = rig.kernels.new_state_pages(NUM_PAGES, floats).fill_(torch.nan)

    def run(self, out, inputs, metadata):
        # A delta net is stable only with keys of about unit length. A power of two scales them exactly in any type.
        q_and_k = inputs[:, : 2 * self.input_widths[0]] * 0.5 ** (self.weights.key_size.bit_length() // 2)
        v, steps, betas = inputs.split(self.input_widths, 1)[2:]
        qkv = (*q_and_k.chunk(2, 1), v)
        self.kernels.recurrent_scan(out, qkv, steps, betas if self.delta else None, self.weights, self.pages, metadata)


def recurrence(rig, kind, steps=STEPS, **shape):
    layer, results = kind(rig, **shape), []
    for step in steps:
        metadata = state_metadata(rig, step, padding=1)
        results.append(rig.matrix(len(metadata.write_pages), layer.width))
        layer.run(results[-1], rig.matrix(len(metadata.write_pages), sum(layer.input_widths)), metadata)
    return results


def assert_any_chunking_agrees(rig, kind, rows):
    """Each chunk follows a row of another sequence, and goes on from the last one's page, in place or in a new one."""
    layer = kind(rig)
    inputs = rig.activations(rows + 1, sum(layer.input_widths))

    def run(chunk):
        results, page = [], -1
        for start in range(0, rows, chunk):
            count, written = min(chunk, rows - start), len(results) // 2 % 2
            results.append(rig.activations(count + 1, layer.width))
            metadata = state_metadata(rig, [(-1, 1, {0: 2}), (page, count, {count - 1: written})])
            layer.run(results[-1], inputs[start : start + count + 1], metadata)
            page = written
        return torch.cat([out[1:] for out in results])

    whole = run(rows)
    assert whole.isfinite().all()
    for chunk in (1, 2, 7, 17):
        assert torch.equal(run(chunk), whole), chunk


convolution, scan = partial(recurrence, kind=Convolution), partial(recurrence, kind=Scan)
RECURRENCE_CASES = {
    "conv-silu": partial(convolution, channels=45),
    "conv-gated": partial(convolution, channels=130, size=3, gated=True),
    "conv-longest": partial(convolution, channels=5, size=MAX_CONV_SIZE, steps=[STEPS[0], [(2, 1, {})]]),
    "scan-delta-net": partial(scan, heads=2, key_heads=1, key_size=20, value_size=40),
    "scan-mamba": partial(scan, heads=4, key_heads=2, key_size=12, value_size=9, delta=False, step_limits=(0.3, 1.0)),
    "scan-many-sequences": partial(scan, heads=1, key_heads=1, key_size=8, value_size=8, steps=CROWDED_STEPS),
}
QWEN3_5_9B = {"heads": 32, "key_heads": 16, "key_size": 128, "value_size": 128}
NEMOTRON_3_NANO = {"heads": 64, "key_heads": 8, "key_size": 128, "value_size": 64, "delta": False}
LARGE_RECURRENCE_CASES = {  # too slow for Triton's interpreter
    "conv-qwen3.5-9b": partial(convolution, channels=8192),
    "conv-long-prompt": partial(convolution, channels=600, steps=LONG_STEPS),
    "scan-qwen3.5-9b": partial(scan, **QWEN3_5_9B),
    "scan-nemotron-3-nano": partial(scan, **NEMOTRON_3_NANO, step_limits=(0.0, 0.3)),
    "scan-long-prompt": partial(scan, **QWEN3_5_9B | {"heads": 4, "key_heads": 2}, steps=LONG_STEPS),
    "scan-largest-key": partial(scan, heads=2, key_heads=1, key_size=MAX_KEY_SIZE, value_size=64),
}
