"""Rounding weights to int8 and int4."""

import pytest
import torch

from baton_engine.kernels import create_kernels, quantize
from baton_engine.kernels.quantize import BYTES_PER_WEIGHT, GROUP_SIZE, QUANTIZERS, quantize_int4, quantize_int8
from baton_engine.kernels.weight import Weight


def test_each_weight_moves_by_at_most_half_a_step_of_its_own_group(monkeypatch):
    monkeypatch.setattr(quantize, "CHUNK", 1000)
    values = torch.randn(21, 2 * GROUP_SIZE + 5, generator=torch.Generator().manual_seed(0)).bfloat16()
    values[:, 0] *= 100
    values[3] = 0
    bias = torch.ones(21)
    rounded = quantize_int8(Weight(values, bias))
    assert rounded.values.dtype == torch.int8
    assert rounded.bias is bias
    for exact, found in zip(
        values.float().split(GROUP_SIZE, 1), rounded.dequantize().split(GROUP_SIZE, 1), strict=True
    ):
        assert ((found - exact).abs() <= exact.abs().amax(1, keepdim=True) / 253).all()


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_int4_moves_each_weight_by_about_half_a_step_of_its_own_32(monkeypatch, size):
    monkeypatch.setattr(quantize, "CHUNK", 1000)
    values = torch.randn(21, 2 * GROUP_SIZE + 45, generator=torch.Generator().manual_seed(0)) * size
    values[:, 0] *= 10
    values[3], values[4], values[5] = 0, values[4] + 5 * size, values[5] - 5 * size
    bias = torch.ones(21)
    rounded = quantize_int4(Weight(values, bias))
    assert rounded.bias is bias
    for exact, found in zip(values.split(32, 1)[:-1], rounded.dequantize().split(32, 1), strict=False):
        assert ((found - exact).abs().amax(1) <= (exact.amax(1) - exact.amin(1)) / 26).all()
    assert ((rounded.dequantize() - values)[6:, GROUP_SIZE:] / size).std() < 0.08


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_size_is_the_one_that_estimates_count_on(kind):
    assert QUANTIZERS[kind](Weight(torch.randn(3, 512))).nbytes == 3 * 512 * BYTES_PER_WEIGHT[kind]


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_float32_source_is_left_as_it_was(kind):
    values = torch.full((2, GROUP_SIZE), 0.3)
    QUANTIZERS[kind](Weight(values))
    assert (values == 0.3).all()


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_weight_that_is_already_8_bit_is_not_rounded_again(kind):
    weight = Weight(torch.ones(2, 4).to(torch.float8_e4m3fn), None, torch.ones(2, 1), 4)
    assert QUANTIZERS[kind](weight) is weight


def test_the_reference_never_widens_a_large_weight_whole(monkeypatch):
    generator, widened, widen = torch.Generator().manual_seed(0), [], Weight.dequantize
    values, bias, x = (torch.randn(shape, generator=generator) for shape in ((21, 300), (21,), (3, 300)))
    weight, out = quantize_int8(Weight(values, bias)), torch.empty(3, 21)
    expected = x @ weight.dequantize().T + bias
    monkeypatch.setattr("baton_engine.kernels.reference.backend.MAX_DEQUANTIZED", 8 * 300)
    monkeypatch.setattr(Weight, "dequantize", lambda part, dtype: widened.append(part.outputs) or widen(part, dtype))
    create_kernels("reference").linear(out, x, weight)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
    assert widened == [8, 8, 5]
