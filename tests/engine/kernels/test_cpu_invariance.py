"""On the cpu back end a row's bits do not depend on its batch, its place, its chunk or the number of threads."""

import hashlib
from itertools import pairwise

import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.cpu.language.processor import PROCESSOR
from baton_engine.kernels.interface import AttentionOptions, LogprobsTensors, LoraWeights, Target
from tests.support.kernel_cases import CASES, WEIGHT_FORMATS, Pool, Rig, sampling_rows
from tests.support.other_processors import AVX2, run_python


def rig_with(threads):
    return Rig(create_kernels("cpu", Target(torch.device("cpu"), torch.bfloat16, threads)))


def assert_any_batch_agrees(run, rows):
    """`run(rows)` gives the results for a slice of the rows."""
    whole = run(slice(0, rows))
    for count in [*range(1, 15), rows - 1]:
        start = min(count, rows - count)
        assert torch.equal(run(slice(start, start + count)), whole[start : start + count]), count


@pytest.mark.parametrize("form", WEIGHT_FORMATS)
def test_product_is_the_same_in_any_batch(form):
    rig, inputs = rig_with(2), 1401
    weight, x = rig.kernels.pack(rig.weight(77, inputs, form, bias=True)), rig.random(130, inputs) / 3

    def run(rows):
        out = torch.empty(len(x[rows]), 77)
        rig.kernels.linear(out, x[rows], weight)
        return out

    assert_any_batch_agrees(run, 130)


def test_row_wise_operations_and_adapters_are_the_same_in_any_batch():
    rig = rig_with(2)
    x, weight = rig.random(40, 166), rig.random(83)
    adapters = LoraWeights(rig.random(3, 9, 166), rig.random(3, 9, 83), rig.ints([9, 4, 1]))
    adapter_indices = rig.ints([0] * 15 + [1, -1, 2, 0, 1] * 3 + [1] * 10)

    def run(rows):
        out = torch.empty(len(x[rows]), 83)
        rig.kernels.activate(out, x[rows, :83], "silu", x[rows, 83:])
        rig.kernels.add(out, out, x[rows, :83])
        rig.kernels.soft_cap(out, 3.0)
        rig.kernels.norm(out, out, weight, None, 1e-5, True)
        rig.kernels.add_lora(out, x[rows], adapters, adapter_indices[rows])
        return out

    assert_any_batch_agrees(run, 40)


def test_draws_and_logprobs_are_the_same_in_any_batch():
    rig = rig_with(2)
    logits, keys = rig.random(30, 1003), sampling_rows(rig, 30).noise_keys

    def run(rows):
        count = len(logits[rows])
        ids = rig.ints([0] * count)
        scores = LogprobsTensors(torch.empty(count), ids.clone(), rig.ints([[0] * 3] * count), torch.empty(count, 3))
        rig.kernels.sample(ids, logits[rows], sampling_rows(rig, count, top_p=0.9, noise_keys=keys[rows]))
        rig.kernels.gather_logprobs(scores, logits[rows], ids)
        return torch.column_stack([ids, scores.logprobs, scores.top_logprobs])

    assert_any_batch_agrees(run, 30)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "latent_size", "window", "biases", "soft_cap"),
    [
        (9, 3, 64, 0, 0, None, 0),
        (2, 2, 40, 0, 0, "slopes", 0),
        (7, 1, 16, 0, 150, None, 2),
        (4, 1, 32, 0, 5, "slopes", 0),
        (4, 2, 16, 0, 128, "sinks", 0),
        (20, 1, 56, 48, 0, None, 0),
    ],
)
def test_attention_is_the_same_however_a_prompt_is_chunked(
    heads, kv_heads, head_size, latent_size, window, biases, soft_cap
):
    rig, length = rig_with(2), 600
    pool, q = Pool(rig, [length], kv_heads, head_size, latent_size), rig.random(length, heads * head_size)
    k, v = rig.random(2, length, kv_heads * head_size)
    options = AttentionOptions(0.2, soft_cap=soft_cap, **{biases: rig.random(heads).abs() / 50} if biases else {})
    rig.kernels.rotate_and_store(
        None, k, None if latent_size else v, pool.cache, rig.ints(pool.indices(0, range(length)))
    )

    def run(chunk):
        out = torch.empty(length, heads * (latent_size or head_size))
        for start, stop in pairwise([*range(0, length, chunk), length]):
            view = pool.view({0: [(0, j + 1) for j in range(start, stop)]}, window)
            rig.kernels.attention(out[start:stop], q[start:stop], pool.cache, view, options)
        return out

    whole = run(length)
    assert whole.isfinite().all()
    for chunk in (1, 2, 7, 129):
        assert torch.equal(run(chunk), whole), chunk


def test_later_token_that_is_nan_does_not_reach_earlier_rows_of_its_chunk():
    rig = rig_with(1)
    pool, (q, k, v), out = Pool(rig, [8], 1, 16), rig.random(3, 8, 16), torch.empty(8, 16)
    k[5] = v[5] = torch.nan
    rig.kernels.rotate_and_store(None, k, v, pool.cache, rig.ints(pool.indices(0, range(8))))
    rig.kernels.attention(out, q, pool.cache, pool.view({0: [(0, j + 1) for j in range(8)]}), AttentionOptions(0.2))
    assert out[:5].isfinite().all()
    assert out[5:].isnan().all()


@pytest.mark.parametrize("name", CASES)
def test_number_of_threads_changes_no_bit(name):
    for one, many in zip(CASES[name](rig_with(1)), CASES[name](rig_with(5)), strict=True):
        torch.testing.assert_close(one, many, atol=0, rtol=0, equal_nan=True)


def digest_of_float_kernels():
    names = [name for name in CASES if name.startswith(("linear-bfloat16", "linear-float16", "attention", "norm"))]
    results = [result for name in [*names, "activate-silu"] for result in CASES[name](rig_with(1))]
    return hashlib.sha256(b"".join(result.nan_to_num().numpy().tobytes() for result in results)).hexdigest()


@pytest.mark.full
@pytest.mark.skipif(not PROCESSOR.has("avx512f"), reason="needs AVX-512")
def test_avx2_gives_the_bits_of_avx512():
    script = "from tests.engine.kernels.test_cpu_invariance import digest_of_float_kernels\n"
    script += f"assert digest_of_float_kernels() == {digest_of_float_kernels()!r}"
    run_python(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=AVX2)
