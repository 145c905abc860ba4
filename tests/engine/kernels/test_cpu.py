"""The cpu back end gives the reference's results."""

import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import AttentionOptions, Target
from baton_engine.kernels.weight import Weight
from tests.support.kernel_cases import CASES, Pool, Rig, check, sampling_rows

CPU = torch.device("cpu")


def cpu_kernels(kv_dtype=None, dtype=torch.bfloat16):
    return create_kernels("cpu", Target(CPU, dtype, threads=2, kv_dtype=kv_dtype))


@pytest.mark.parametrize("name", CASES)
def test_operation_matches_the_reference(name):
    check(CASES[name], cpu_kernels())


@pytest.mark.parametrize(
    "kv_dtype", [torch.float32, pytest.param(torch.float8_e4m3fn, marks=pytest.mark.full)], ids=str
)
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("attention")])
def test_attention_matches_the_reference_on_other_pools(name, kv_dtype):
    check(CASES[name], cpu_kernels(kv_dtype))


def test_pool_is_float16_unless_the_model_is_float32():
    assert cpu_kernels().kv_dtype == torch.float16
    assert cpu_kernels(dtype=torch.float32).kv_dtype == torch.float32


def test_unsupported_pool_type_is_refused_by_name():
    with pytest.raises(ValueError, match="bfloat16"):
        cpu_kernels(torch.bfloat16)


def every_value(dtype):
    bits = {1: torch.int8, 2: torch.int16}[dtype.itemsize]
    return torch.arange(torch.iinfo(bits).min, torch.iinfo(bits).max + 1).to(bits).view(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8], ids=str)
def test_every_stored_weight_is_widened_exactly(dtype):
    kernels, values = cpu_kernels(), every_value(dtype).view(32, -1)
    weight = Weight(values, None, torch.ones(32, 1), 4096) if dtype.itemsize == 1 else Weight(values)
    out = torch.empty(values.shape)
    kernels.embed(out, kernels.pack(weight), torch.arange(32, dtype=torch.int32))
    torch.testing.assert_close(out, values.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_pool_rounds_as_torch_does_at_every_value_and_every_tie(dtype):
    values = every_value(dtype).float()
    values = values[values.isfinite()].sort().values
    ties = (values[1:] + values[:-1]) / 2
    v = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    v = torch.nn.functional.pad(v, (0, -len(v) % 1024)).view(-1, 1024)
    rig, rows = Rig(cpu_kernels(dtype)), len(v)
    pool, zeros, out = Pool(rig, [rows], 8, 128), torch.zeros_like(v), torch.empty_like(v)
    rig.kernels.rotate_and_store(None, zeros, v, pool.cache, rig.ints(pool.indices(0, range(rows))))
    rig.kernels.attention(
        out, zeros, pool.cache, pool.view({0: [(j, j + 1) for j in range(rows)]}), AttentionOptions(1.0)
    )
    assert torch.equal(out, v.to(dtype).float())


def test_transposed_weight_is_packed_rightly_and_not_kept():
    rig = Rig(cpu_kernels())
    values, x, out = rig.random(300, 37).T, rig.random(3, 300), torch.empty(3, 37)
    packed, expected = rig.kernels.pack(Weight(values)), x @ values.T
    values.zero_()
    rig.kernels.linear(out, x, packed)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.95}, {"top_k": 40, "top_p": 0.9}, {"typical_p": 0.5}], ids=str)
def test_draws_from_a_real_size_vocabulary_match_the_reference(settings):
    drawn = []
    for kernels in (cpu_kernels(), create_kernels("reference")):
        rig = Rig(kernels)
        logits = torch.randn(8, 49152, generator=rig.generator) * torch.linspace(0.5, 6, 8)[:, None]
        drawn.append(rig.ints([0] * 8))
        kernels.sample(drawn[-1], logits, sampling_rows(rig, 8, temperature=0.7, **settings))
    assert torch.equal(*drawn)


def test_tensor_that_a_kernel_would_misread_is_refused():
    kernels, x = cpu_kernels(), torch.zeros(4, 4)
    with pytest.raises(TypeError, match="int32"):
        kernels.gather_rows(x, x, torch.arange(4))
    with pytest.raises(TypeError, match="adjacent columns"):
        kernels.clamp(x.T, 1.0)
