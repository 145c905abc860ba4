"""Rounding weights to int8."""

import torch

from baton_engine.kernels import create_kernels, quantize
from baton_engine.kernels.quantize import GROUP_SIZE, quantize_int8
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


def test_float32_source_is_left_as_it_was():
    values = torch.full((2, GROUP_SIZE), 0.3)
    quantize_int8(Weight(values))
    assert (values == 0.3).all()


def test_weight_that_is_already_8_bit_is_not_rounded_again():
    weight = Weight(torch.ones(2, 4).to(torch.float8_e4m3fn), None, torch.ones(2, 1), 4)
    assert quantize_int8(weight) is weight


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
