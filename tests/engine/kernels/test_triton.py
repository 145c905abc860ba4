"""The Triton kernels give the reference's results under Triton's interpreter."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import AttentionOptions, Target
from baton_engine.kernels.weight import Weight
from tests.support.expert_cases import ENCODED_CASES, EXPERT_CASES
from tests.support.kernel_cases import CASES, Pool, Rig, attention, check, sample

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")

FP8 = torch.float8_e4m3fn


def interpreted(activations=torch.float32, processors=4, **settings):
    kernels = create_kernels("triton", Target(torch.device("cpu"), torch.bfloat16, **settings))
    kernels.activation_dtype, kernels.chip = activations, replace(kernels.chip, processors=processors)
    return kernels


def named(*prefixes):
    return [name for name in CASES if name.startswith(prefixes)]


SLOW = named(  # The interpreter takes seconds for each, and a quicker case runs the same kernel.
    *(f"attention-{kind}" for kind in ("partial", "grouped", "m-rope", "alibi", "largest", "one-kv")),
    *(f"attention-latent-{kind}" for kind in ("real", "odd")),
    *(f"sample-{kind}" for kind in ("all-filters", "typical-request", "tiny")),
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.full) if name in SLOW else name for name in CASES]
)
def test_each_operation_matches_the_reference(name):
    check(CASES[name], interpreted())


@pytest.mark.parametrize("name", ENCODED_CASES | EXPERT_CASES)
def test_encoded_weights_and_experts_match_the_reference(name):
    check((ENCODED_CASES | EXPERT_CASES)[name], interpreted())


@pytest.mark.parametrize("name", ["linear-float32", "linear-int8-groups", "attention-window", "attention-cross"])
def test_the_batch_invariant_kernels_match_the_reference(name):
    check(CASES[name], interpreted(deterministic=True))


@pytest.mark.full
@pytest.mark.parametrize("name", named("linear", "embed", "norm", "lora", "attention-alibi", "attention-window"))
def test_half_precision_activations_match_the_reference(name):
    check(CASES[name], interpreted(torch.float16, kv_dtype=torch.float16, deterministic=name.startswith("linear")))


@pytest.mark.parametrize("kv_dtype", [FP8, torch.float16])
@pytest.mark.parametrize("name", ["attention-cross", "attention-pool-limits"])
def test_a_narrow_pool_matches_the_reference(name, kv_dtype):
    check(CASES[name], interpreted(kv_dtype=kv_dtype))


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(
            {"heads": 2, "kv_heads": 2, "head_size": 112, "alibi": True, "steps": [(700, 1), (3, 1)]},
            marks=pytest.mark.full,
        ),
        {"heads": 4, "kv_heads": 1, "head_size": 16, "window": 150, "steps": [(500, 1), (300, 40)]},
    ],
    ids=["decodes", "mixed"],
)
def test_a_context_split_among_programs_matches_the_reference(shape):
    kernels, launches = interpreted(processors=8), []
    launch = kernels.chip.launch
    kernels.chip = replace(kernels.chip, launch=lambda *a, **k: (launches.append(a), launch(*a, **k)))
    check(partial(attention, **shape), kernels)
    # The fifth argument of the merge starts with the number of tiles that were split.
    assert all(call[6][0] > 0 for call in launches if call[0].__name__ == "_merge") and len(launches) >= 5


def test_sampling_reads_a_vocabulary_of_several_chunks():
    settings = {"temperature": [0, 1, 2], "top_k": [0, 9000, 0], "top_p": 0.95, "typical_p": [1, 1, 0.9]}
    check(partial(sample, vocabulary=20011, count=3, **settings), interpreted())


def test_scales_that_were_cut_from_a_larger_weight_are_read_rightly():
    def case(rig):
        weight, out = rig.weight(20, 64, "fp8-groups"), rig.matrix(3, 20)
        packed = rig.kernels.pack(replace(weight, scales=weight.scales.T.contiguous().T))
        rig.kernels.linear(out, rig.matrix(3, 64), packed)
        return [out]

    check(case, interpreted())


def test_every_fp8_number_is_read_exactly():
    kernels, out = interpreted(), torch.empty(1, 256)
    values = torch.arange(256, dtype=torch.uint8).view(FP8)[None]
    kernels.embed(out, kernels.pack(Weight(values, None, torch.ones(1, 1), 256)), torch.zeros(1, dtype=torch.int32))
    torch.testing.assert_close(out, values.float(), rtol=0, atol=0, equal_nan=True)


def test_every_half_precision_number_is_rounded_to_fp8_as_torch_does():
    kernels = interpreted(kv_dtype=FP8)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float().view(64, 1024)
    cache = kernels.new_cache(4, 1, 1024)
    kernels.rotate_and_store(None, values, values, cache, torch.arange(64, dtype=torch.int32))
    expected = values.clamp(-448, 448).to(FP8).float()
    torch.testing.assert_close(cache.values.float().view(64, 1024), expected, rtol=0, atol=0, equal_nan=True)


def test_the_pool_is_addressed_beyond_32_bits():
    kernels, blocks = interpreted(kv_dtype=FP8), 2**32 // (16 * 64) + 1
    rig, cache = Rig(kernels), kernels.new_cache(blocks, 1, 64)  # Only the pages that are written take memory.
    v, out = rig.activations(1, 64), rig.activations(1, 64)
    kernels.rotate_and_store(None, v, v, cache, rig.ints([(blocks - 1) * 16]))
    view = replace(Pool(rig, [1], 1, 64).view({0: [(0, 1)]}), block_table=rig.ints([[blocks - 1]]))
    kernels.attention(out, v, cache, view, AttentionOptions(0.1))
    assert torch.equal(cache.values[-1, 0].float(), v.to(FP8).float())
    assert torch.equal(out, v.to(FP8).float())


@pytest.fixture
def plain_products(monkeypatch):
    """Like a tensor core, and unlike the BLAS behind the interpreter, sum every row of a tile in the same order."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[:, :, None] * b[None]).sum(1, dtype=dtype))


def test_deterministic_attention_gives_a_row_the_same_bits_in_any_chunk_or_batch(plain_products):
    kernels = interpreted(deterministic=True, processors=132)
    rig = Rig(kernels)
    pool, q = Pool(rig, [300, 9], 1, 16), rig.activations(40, 32)
    indices = rig.ints(pool.indices(0, range(300)) + pool.indices(1, range(9)))
    kernels.rotate_and_store(None, rig.activations(309, 16), rig.activations(309, 16), pool.cache, indices)

    def last_row(ranges):
        out = rig.activations(sum(map(len, ranges.values())), 32)
        kernels.attention(
            out, q[-len(out) :], pool.cache, pool.view(ranges, window=200), AttentionOptions(0.25, soft_cap=5)
        )
        return out[-1]

    alone = last_row({0: [(0, 300)]})
    assert torch.equal(alone, last_row({0: [(0, end) for end in range(261, 301)]}))
    assert torch.equal(alone, last_row({1: [(0, 9)], 0: [(0, 299), (0, 300)]}))


def test_deterministic_products_give_a_row_the_same_bits_in_any_batch(plain_products):
    kernels = interpreted(deterministic=True)
    rig = Rig(kernels)
    weight, x = kernels.pack(rig.weight(50, 300, "float32")), rig.activations(300, 300)
    alone, together = rig.activations(1, 50), rig.activations(300, 50)
    kernels.linear(alone, x[-1:], weight)
    kernels.linear(together, x, weight)
    assert torch.equal(alone[0], together[-1])


@pytest.mark.parametrize("rows", [33, 1100])
def test_larger_tiles_of_the_product_match_the_reference(rows):
    def case(rig):
        out = rig.matrix(rows, 130)
        rig.kernels.linear(out, rig.matrix(rows, 40), rig.kernels.pack(rig.weight(130, 40, "fp8-rows", bias=True)))
        return [out]

    check(case, interpreted())
