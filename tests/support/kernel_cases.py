"""Cases that compare any back end, on any device, with the reference, over awkward shapes.

A case is a function of a `Rig` that returns its results. `check(CASES[name], kernels)` runs it on both back ends.
"""

from dataclasses import fields
from functools import partial
from itertools import accumulate
from typing import get_args

import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import (
    MAX_HEAD_SIZE,
    Activation,
    AttentionMetadata,
    AttentionOptions,
    LogprobsTensors,
    LoraWeights,
    PoolKind,
    Rotary,
    SamplingMetadata,
    Target,
)
from baton_engine.kernels.weight import Weight
from baton_shared.prefix import BLOCK_SIZE
from tests.support.recurrence_cases import RECURRENCE_CASES

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
WEIGHT_FORMATS = {  # name: (dtype, inputs that share a scale)
    "float32": (torch.float32, 0),
    "float16": (torch.float16, 0),
    "bfloat16": (torch.bfloat16, 0),
    "fp8-rows": (torch.float8_e4m3fn, 4096),
    "fp8-groups": (torch.float8_e4m3fn, 32),
    "int8-rows": (torch.int8, 4096),
    "int8-groups": (torch.int8, 64),
    "int8-odd-groups": (torch.int8, 7),
}


class Rig:
    """Makes the same seeded inputs for every back end, on its device and in its types."""

    def __init__(self, kernels, seed=0):
        self.kernels = kernels
        self.generator = torch.Generator().manual_seed(seed)

    def random(self, *shape, scale=1.0):
        """Host float32 values that bfloat16 holds exactly."""
        return (torch.randn(shape, generator=self.generator) * scale).bfloat16().float()

    def floats(self, values):
        return torch.as_tensor(values, dtype=torch.float32).to(self.kernels.device)

    def ints(self, values):
        return torch.as_tensor(values, dtype=torch.int32).to(self.kernels.device)

    def matrix(self, rows, columns, scale=1.0):
        """Activations that are a range of columns of a wider buffer, which `check` compares whole."""
        return self.activations(rows, columns + 5, scale=scale)[:, 2 : 2 + columns]

    def activations(self, *shape, scale=1.0):
        return self.random(*shape, scale=scale).to(self.kernels.device, self.kernels.activation_dtype)

    def weight(self, outputs, inputs, form, bias=False):
        dtype, group_size = WEIGHT_FORMATS[form]
        offsets = self.random(outputs) if bias else None
        if not group_size:
            return Weight(self.random(outputs, inputs, scale=inputs**-0.5).to(dtype), offsets)
        values = self.random(outputs, inputs, scale=40).clamp(-127, 127).to(dtype)
        scales = (self.random(outputs, -(-inputs // group_size)).abs() + 0.5) * inputs**-0.5 / 50
        return Weight(values, offsets, scales, group_size)


def check(case, kernels):
    """Assert that `kernels` gives the reference's results, and writes nothing beside them."""
    reference = create_kernels("reference", Target(torch.device("cpu"), torch.float32, kv_dtype=kernels.kv_dtype))
    tolerance = TOLERANCES[kernels.activation_dtype]
    if getattr(case, "func", case) is attention and kernels.kv_dtype != torch.float32:
        tolerance = max(tolerance, 2e-3)  # a rotated key can fall on either side of a rounding edge
    if getattr(case, "func", case) is linear and kernels.name == "cpu" and case.keywords["form"].startswith("int8"):
        tolerance = 0.03  # The inputs are rounded to 8 bits.
    for found, expected in zip(case(Rig(kernels)), case(Rig(reference)), strict=True):
        found, expected = (x if x._base is None else x._base for x in (found, expected))
        slack = tolerance if expected.is_floating_point() else 0
        torch.testing.assert_close(found.cpu().to(expected.dtype), expected, atol=slack, rtol=slack, equal_nan=True)


def linear(rig, form):
    results = []
    for outputs, inputs, counts in [(1, 1, [1]), (45, 83, [1, 2, 3, 4, 5, 7, 13]), (96, 192, [1, 6, 16, 70])]:
        weight = rig.kernels.pack(rig.weight(outputs, inputs, form, bias=outputs == 45))
        for rows in counts:
            results.append(rig.matrix(rows, outputs))
            rig.kernels.linear(results[-1], rig.matrix(rows, inputs), weight)
    return results


def embed(rig, form):
    table, plain, added = rig.kernels.pack(rig.weight(45, 83, form)), rig.matrix(5, 83), rig.matrix(6, 83)
    rig.kernels.embed(plain, table, rig.ints([0, 44, 9, 17, 9]))
    rig.kernels.embed(added, table, rig.ints([9, 10, 54, 55, -1, 33]), first_id=10, add=True)
    outside = rig.matrix(2, 83)
    rig.kernels.embed(outside, table, rig.ints([45, -1]))
    return [plain, added, outside]


def norm(rig, centered):
    results = []
    for rows, size, runs in [(1, 64, 1), (19, 83, 1), (3, 20, 3), (2, 5, 1)]:
        weight, bias = rig.floats(rig.random(size)), rig.floats(rig.random(size)) if centered else None
        out, x, y, residual = (rig.matrix(rows, size * runs) for _ in range(4))
        rig.kernels.norm(out, x, weight, bias, 1e-5, centered, residual)
        rig.kernels.norm(y, y, weight, bias, 1e-2, centered)
        results += [out, x, y, residual]
    return results


def activate(rig, kind):
    spread = 6 if kind == "clamped_swiglu" else 2
    gated, in_place, plain, extreme = rig.matrix(19, 83), rig.matrix(2, 40), rig.matrix(3, 32), rig.matrix(1, 40)
    rig.kernels.activate(gated, rig.matrix(19, 83, scale=spread), kind, rig.activations(19, 83, scale=spread))
    rig.kernels.activate(in_place, rig.matrix(2, 40), kind, in_place)
    rig.kernels.activate(plain, rig.matrix(3, 32, scale=3), kind)
    rig.kernels.activate(extreme, rig.matrix(1, 40, scale=200), kind)
    return [gated, in_place, plain, extreme]


def small_operations(rig):
    clamped, scaled, by_row, gathered = (rig.matrix(4, 37) for _ in range(4))
    rig.kernels.clamp(clamped, 0.5)
    rig.kernels.scale(scaled, 1.5)
    rig.kernels.scale(by_row, 0.5, rig.floats([1, 0, -2, 3]))
    rig.kernels.gather_rows(gathered, rig.matrix(9, 37), rig.ints([8, 0, 3, 3]))
    added, factors = rig.matrix(4, 37), rig.floats(torch.zeros(3, 1))
    rig.kernels.add(added, added, rig.activations(4, 37))
    rig.kernels.gather_rows(factors, rig.floats(rig.random(9, 1)), rig.ints([8, 0, 8]))
    return [clamped, scaled, by_row, gathered, added, factors]


def soft_cap(rig):
    logits, activations = rig.floats(rig.random(3, 1003) * torch.tensor([[0.01], [30], [1e6]])), rig.matrix(2, 37)
    logits[0, :3] = rig.floats([torch.inf, -torch.inf, torch.nan])
    rig.kernels.soft_cap(logits, 30)
    rig.kernels.soft_cap(activations, 0.5)
    return [logits, activations]


def lora(rig, inputs=83):
    a, b, ranks = (
        rig.activations(4, 24, inputs, scale=inputs**-0.5),
        rig.activations(4, 24, 45, scale=0.2),
        [24, 0, 3, 8],
    )
    for index, rank in enumerate(ranks):
        a[index, rank:] = b[index, rank:] = torch.nan
    adapter_indices = [0, -1, 2, 1, 3, 3, -1] + [0] * 17 + [2] * 5
    out = rig.matrix(len(adapter_indices), 45)
    rig.kernels.add_lora(
        out, rig.matrix(len(adapter_indices), inputs), LoraWeights(a, b, rig.ints(ranks)), rig.ints(adapter_indices)
    )
    return [out]


def lora_by_head(rig):
    """Once with a for each head and b for all, and once the other way round."""
    results, adapter_indices = [], rig.ints([0, -1, 1] * 6)
    for a_width, b_width in [(3 * 20, 45), (20, 3 * 45)]:
        a, b = rig.activations(2, 8, a_width, scale=0.2), rig.activations(2, 8, b_width, scale=0.2)
        results.append(rig.matrix(18, 3 * 45))
        rig.kernels.add_lora(results[-1], rig.matrix(18, 60), LoraWeights(a, b, rig.ints([8, 3]), 3), adapter_indices)
    return results


class Pool:
    """A cache full of NaN, with shuffled blocks for sequences of the given lengths."""

    def __init__(self, rig, lengths, kv_heads, head_size, latent_size=0):
        self.rig = rig
        width = -(-max(lengths) // BLOCK_SIZE) + 1
        blocks = len(lengths) * width
        self.table = torch.randperm(blocks, generator=rig.generator).view(-1, width)
        self.cache = rig.kernels.new_cache(blocks, kv_heads, head_size, latent_size)
        k, v = (rig.activations(blocks * BLOCK_SIZE, kv_heads * head_size).fill_(torch.nan) for _ in range(2))
        rig.kernels.rotate_and_store(
            None, k, None if latent_size else v, self.cache, rig.ints(range(blocks * BLOCK_SIZE))
        )

    def indices(self, sequence, keys):
        return [int(self.table[sequence, j // BLOCK_SIZE]) * BLOCK_SIZE + j % BLOCK_SIZE for j in keys]

    def view(self, ranges, window=0):
        """`ranges` maps each sequence of the step to the (start, end) of each of its rows."""
        ints, counts = self.rig.ints, [len(rows) for rows in ranges.values()]
        starts, ends = zip(*(row for rows in ranges.values() for row in rows), strict=True)
        starts = [max(start, end - window) if window else start for start, end in zip(starts, ends, strict=True)]
        query_starts, table = ints([0, *accumulate(counts)]), ints(self.table)
        return AttentionMetadata(
            query_starts, ints(list(ranges)), table, ints(starts), ints(ends), max(counts), max(ends)
        )


def rotary_table(rig, size, positions, axes=1):
    angles = torch.arange(positions)[:, None] * 100 ** -(torch.arange(size // 2) / size)
    return Rotary(rig.floats(torch.cat([angles.cos(), angles.sin()], 1)), rig.ints(torch.arange(size // 2) % axes))


def rotate(rig):
    whole, partly = rig.matrix(5, 3 * 64), rig.matrix(2, 2 * 40)
    for q, head_size, rotated in [(whole, 64, 64), (partly, 40, 12)]:
        positions = rig.ints(torch.randint(50, (3, len(q)), generator=rig.generator))
        rig.kernels.rotate(q, head_size, rotary_table(rig, rotated, 50, axes=3), positions)
    return [whole, partly]


def attention(
    rig, heads, kv_heads, head_size, rotated=0, axes=1, window=0, alibi=False, cap=0, sinks=False, latent=0, steps=None
):
    """One step of (cached keys, new rows) for each sequence, and a row of padding."""
    steps = steps or [(0, 1), (0, 21), (15, 1), (16, 1), (290, 1), (120, 19), (31, 2)]
    pool = Pool(rig, [old + new for old, new in steps] + [1], kv_heads, head_size, latent)
    rotary = rotary_table(rig, rotated, 50, axes) if rotated else None

    def store(indices):
        qkv = rig.matrix(len(indices), (heads + 2 * kv_heads) * head_size)
        q, k, v = qkv.split([heads * head_size, kv_heads * head_size, kv_heads * head_size], 1)
        positions = rig.ints(torch.randint(50, (3, len(indices)), generator=rig.generator))
        rig.kernels.rotate_and_store(q, k, None if latent else v, pool.cache, rig.ints(indices), rotary, positions)
        return q

    store([at for s, (old, _) in enumerate(steps) for at in pool.indices(s, range(old))] + [-1])
    q = store([at for s, (old, new) in enumerate(steps) for at in pool.indices(s, range(old, old + new))] + [-1])
    ranges = {s: [(0, j + 1) for j in range(old, old + new)] for s, (old, new) in enumerate(steps)}
    view, out = pool.view(ranges | {len(steps): [(0, 0)]}, window), rig.matrix(len(q), heads * (latent or head_size))
    slopes = rig.floats(2 ** -(8 * torch.arange(1, heads + 1) / heads)) if alibi else None
    sinks = rig.floats(torch.linspace(-8, 8, heads)) if sinks else None
    rig.kernels.attention(out, q, pool.cache, view, AttentionOptions(head_size**-0.5, slopes, cap, sinks))
    return [out, q.clone()]


def cross_attention(rig):
    """Rows of one sequence see unrelated ranges, or nothing, with unwritten keys between them."""
    pool, written = Pool(rig, [200, 40], 2, 24), [*range(5, 70), *range(150, 200)]
    indices = rig.ints(pool.indices(0, written) + pool.indices(1, range(40)))
    rig.kernels.rotate_and_store(None, rig.matrix(155, 48), rig.matrix(155, 48), pool.cache, indices)
    view = pool.view({1: [(0, 40)] * 3, 0: [(0, 0), (5, 70), (5, 70), (33, 34), (150, 200), (160, 160), (151, 199)]})
    out = rig.matrix(10, 96)
    rig.kernels.attention(out, rig.matrix(10, 96), pool.cache, view, AttentionOptions(0.2))
    return [out]


def encoder_attention(rig, reach=0, biased=False):
    """Each row sees its whole sequence, or `reach` keys on each side."""
    lengths = [1, 37, 150]
    pool, rows = Pool(rig, lengths, 3, 32), sum(lengths)
    indices = rig.ints([at for s, length in enumerate(lengths) for at in pool.indices(s, range(length))])
    rig.kernels.rotate_and_store(None, rig.matrix(rows, 96), rig.matrix(rows, 96), pool.cache, indices)
    far = reach or rows
    view = pool.view({s: [(max(0, j - far), min(n, j + far + 1)) for j in range(n)] for s, n in enumerate(lengths)})
    out, bias = rig.matrix(rows, 96), rig.floats(rig.random(3, 2 * 170)) if biased else None
    rig.kernels.attention(out, rig.matrix(rows, 96), pool.cache, view, AttentionOptions(0.2, distance_bias=bias))
    return [out]


def pool_rows(rig, kind):
    out, spans = rig.floats(rig.random(4, 160))[:, 3:153], [(0, 0, 1), (1, 4, 150), (-9, 150, 152), (152, 152, 170)]
    x = rig.matrix(170, 150)
    x[160, 7] = torch.nan
    rig.kernels.pool(out, x, rig.ints(spans), kind)
    return [out.nan_to_num(123.0)]


def caches_in_shared_memory(rig):
    """Two layers of one shape have the even blocks, and one of another shape has the odd ones. All write, then read."""
    kernels, results = rig.kernels, []
    narrow, wide = kernels.block_bytes(2, 16), kernels.block_bytes(1, 64)
    memory = torch.zeros(6, wide, dtype=torch.uint8, device=kernels.device)
    layers = [
        (kernels.view_cache(memory[:, :narrow], 2, 16), 32, [4, 0, 2]),
        (kernels.view_cache(memory[:, narrow:], 2, 16), 32, [4, 0, 2]),
        (kernels.view_cache(memory, 1, 64), 64, [1, 5, 3]),
    ]
    for cache, width, blocks in layers:
        indices = rig.ints([block * BLOCK_SIZE + offset for block in blocks for offset in range(BLOCK_SIZE)])
        kernels.rotate_and_store(None, rig.matrix(48, width), rig.matrix(48, width), cache, indices)
    for cache, _, blocks in layers:
        tables = map(rig.ints, ([0, 2], [0], [blocks], [0, 9], [47, 48]))
        results.append(rig.matrix(2, 128))
        kernels.attention(
            results[-1], rig.matrix(2, 128), cache, AttentionMetadata(*tables, 2, 48), AttentionOptions(0.2)
        )
    return results


def pool_limits(rig):
    """A row that sees one key gets that key's value back: rounded, held to the finite range, and NaN if it was."""
    pool, v = Pool(rig, [2], 1, 40), rig.matrix(2, 40) * rig.floats(torch.logspace(-8, 3, 40))
    v = v.to(rig.kernels.activation_dtype)
    v[0, :3] = rig.floats([torch.inf, -torch.inf, torch.nan])
    rig.kernels.rotate_and_store(None, rig.matrix(2, 40), v, pool.cache, rig.ints([*pool.indices(0, range(1)), -1]))
    out = rig.matrix(1, 40)
    rig.kernels.attention(out, rig.matrix(1, 40), pool.cache, pool.view({0: [(0, 1)]}), AttentionOptions(0.1))
    return [out]


def sampling_rows(rig, count, **given):
    """Rows that sample at temperature 1 with no filter, except as given: one value for all, or one for each."""
    keys = torch.randint(-(2**31), 2**31, (count, 2), generator=rig.generator)
    values = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1, "mask_rows": -1, "noise_keys": keys}
    values |= {"edit_starts": [0] * (count + 1), "edit_ids": [0], "edit_penalties": [1], "edit_offsets": [0]}
    values |= {"masks": [[0]], **given}
    floats = {"temperature", "top_p", "min_p", "typical_p", "edit_penalties", "edit_offsets"}
    tensors = {}
    for name in (field.name for field in fields(SamplingMetadata)):
        value = [values[name]] * count if isinstance(values[name], int | float) else values[name]
        tensors[name] = rig.floats(value) if name in floats else rig.ints(value)
    return SamplingMetadata(**tensors)


def sample(rig, vocabulary=1003, count=24, **settings):
    """The logits are coarse, so many of them tie."""
    logits, out = rig.floats(rig.random(count, vocabulary, scale=2)), rig.ints([0] * count)
    rig.kernels.sample(out, logits, sampling_rows(rig, count, **settings))
    return [out, logits]


def sample_with_edits(rig):
    count, vocabulary = 16, 77
    ids = torch.cat([torch.randperm(vocabulary, generator=rig.generator)[: 3 * row] for row in range(count)])
    return sample(
        rig,
        vocabulary,
        count,
        temperature=[0, 0.8] * 8,
        top_k=[0, 0, 0, 60] * 4,
        edit_starts=[0, *accumulate(3 * row for row in range(count))],
        edit_ids=ids,
        edit_penalties=rig.random(len(ids)).abs() + 0.5,
        edit_offsets=rig.random(len(ids)).masked_fill(ids % 5 == 0, -torch.inf),
        mask_rows=[-1, 2, 0, 1] * 4,
        masks=torch.randint(-(2**31), 2**31, (3, 3), generator=rig.generator),
    )


def sample_from_broken_rows(rig):
    logits, out = rig.random(12, 50), rig.ints([0] * 12)
    logits[0:2, 49], logits[2:4, 3], logits[4:6], logits[8:10, 1:], logits[10:] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        -torch.inf,
        1.0,
    )
    rows = sampling_rows(
        rig, 12, temperature=[0, 1] * 6, top_k=5, top_p=0.9, mask_rows=[-1] * 6 + [0, 0] + [-1] * 4, masks=[[0, 0]]
    )
    rig.kernels.sample(out, rig.floats(logits), rows)
    return [out]


def score(rig, vocabulary, k):
    logits = rig.random(4, vocabulary, scale=3)
    logits[1, 2:], logits[2] = -torch.inf, logits[2].round()
    top_ids, top_logprobs = rig.ints(torch.zeros(4, k)), rig.floats(torch.zeros(4, k))
    out = LogprobsTensors(rig.floats([0] * 4), rig.ints([0] * 4), top_ids, top_logprobs)
    rig.kernels.gather_logprobs(out, rig.floats(logits), rig.ints([-1, 1, 5, vocabulary - 1]))
    return [out.logprobs, out.ranks, out.top_ids, out.top_logprobs]


CASES = {
    **{f"linear-{form}": partial(linear, form=form) for form in WEIGHT_FORMATS},
    **{f"embed-{form}": partial(embed, form=form) for form in WEIGHT_FORMATS},
    "norm-rms": partial(norm, centered=False),
    "norm-layer": partial(norm, centered=True),
    **{f"activate-{kind}": partial(activate, kind=kind) for kind in get_args(Activation)},
    "small-operations": small_operations,
    "soft-cap": soft_cap,
    "rotate": rotate,
    "lora": lora,
    "lora-wide": partial(lora, inputs=600),
    "lora-by-head": lora_by_head,
    "attention-grouped": partial(attention, heads=9, kv_heads=3, head_size=64, rotated=64),
    "attention-one-kv-head": partial(attention, heads=29, kv_heads=1, head_size=8, rotated=8),
    "attention-partial-rotary": partial(attention, heads=2, kv_heads=2, head_size=80, rotated=20),
    "attention-m-rope": partial(attention, heads=7, kv_heads=1, head_size=48, rotated=48, axes=3),
    "attention-window": partial(attention, heads=4, kv_heads=2, head_size=32, window=37),
    "attention-short-window": partial(attention, heads=2, kv_heads=1, head_size=16, window=3),
    "attention-alibi": partial(attention, heads=6, kv_heads=3, head_size=21, alibi=True),
    "attention-soft-cap": partial(attention, heads=4, kv_heads=2, head_size=32, cap=1.5, steps=[(0, 21), (140, 1)]),
    "attention-largest-head": partial(
        attention, heads=4, kv_heads=1, head_size=MAX_HEAD_SIZE, rotated=128, steps=[(0, 9), (140, 1)]
    ),
    "attention-encoder-window": partial(encoder_attention, reach=20),
    "attention-distance-bias": partial(encoder_attention, biased=True),
    **{f"pool-{kind}": partial(pool_rows, kind=kind) for kind in get_args(PoolKind)},
    "attention-sinks": partial(attention, heads=6, kv_heads=2, head_size=16, sinks=True),
    "attention-latent-real-size": partial(
        attention, heads=20, kv_heads=1, head_size=576, rotated=64, latent=512, steps=[(14, 3), (140, 1)]
    ),
    "attention-latent-odd-sizes": partial(attention, heads=3, kv_heads=1, head_size=59, rotated=22, latent=37),
    "attention-latent-many-heads": partial(
        attention, heads=64, kv_heads=1, head_size=24, rotated=8, latent=16, steps=[(0, 3), (140, 1)]
    ),
    "attention-cross": cross_attention,
    "attention-shared-memory": caches_in_shared_memory,
    "attention-pool-limits": pool_limits,
    **RECURRENCE_CASES,
    "sample-greedy": partial(sample, temperature=0),
    "sample-unfiltered": partial(sample, temperature=[1e-5, 0.5, 1, 100] * 6),
    "sample-typical-request": partial(sample, vocabulary=9001, temperature=0.7, top_k=40, top_p=0.9),
    "sample-top-k": partial(sample, temperature=5, top_k=[1, 2, 17, 500, 1003, 2**31 - 1] * 4),
    "sample-top-p": partial(sample, temperature=2, top_p=[0, 0.01, 0.3, 0.6, 0.95, 1] * 4),
    "sample-min-p": partial(sample, temperature=3, min_p=[0.01, 0.2, 0.7, 1] * 6),
    "sample-typical-p": partial(sample, typical_p=[1e-6, 0.2, 0.5, 0.9] * 6),
    "sample-all-filters": partial(sample, temperature=1.5, top_k=300, top_p=0.9, min_p=0.02, typical_p=0.6),
    "sample-tiny-vocabulary": partial(sample, vocabulary=3, top_k=2, top_p=0.9),
    "sample-edits-and-masks": sample_with_edits,
    "sample-broken-rows": sample_from_broken_rows,
    "score-no-top": partial(score, vocabulary=1003, k=0),
    "score-top": partial(score, vocabulary=1003, k=20),
    "score-whole-vocabulary": partial(score, vocabulary=7, k=7),
}
