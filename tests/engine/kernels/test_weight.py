"""An encoded weight stands for exactly the same numbers after every transform."""

import pytest
import torch

from baton_engine.kernels.weight import Weight
from tests.support.encoded_weights import FORMS, encoded_weight


@pytest.mark.parametrize("inputs", [5, 80, 600])
@pytest.mark.parametrize("form", FORMS)
def test_packing_sharding_and_joining_are_exact(form, inputs):
    weight, real = encoded_weight(form, 7, inputs, torch.Generator().manual_seed(0), bias=torch.ones(7))
    assert (weight.outputs, weight.inputs) == (7, inputs)
    assert torch.equal(weight.dequantize(), real)

    parts = [weight.take_rows(torch.tensor([6, 2])), weight.take_rows(slice(0, 3))]
    assert parts[0].can_join(parts[1])
    assert torch.equal(Weight.join(parts).dequantize(), real[[6, 2, 0, 1, 2]])

    for start, stop in [(0, 3), (3, 70), (32, 64), (48, 80), (96, 590), (256, 600), (300, 600)]:
        if start < inputs:
            shard = weight.take_columns(start, stop)
            assert torch.equal(shard.dequantize(), real[:, start:stop])
            assert (shard.bias is not None) == (start == 0)
            assert shard.width % 32 == shard.subgroup_size % 16 == shard.group_size % shard.subgroup_size == 0
            assert shard.scales.shape[1] == -(-shard.width // shard.group_size)


def test_weights_in_different_layouts_or_input_orders_do_not_join():
    generator = torch.Generator().manual_seed(0)
    weights = [encoded_weight(form, 2, 256, generator)[0] for form in [*FORMS, "gptq-act-order"]]
    assert all(first.can_join(second) == (first is second) for first in weights for second in weights)


@pytest.mark.parametrize(("form", "bits"), [("q4_0", 4.5), ("q4_k", 4.625), ("q5_k", 5.625), ("q6_k", 6.5625)])
def test_a_weight_takes_about_the_bits_of_its_file(form, bits):
    weight, real = encoded_weight(form, 4, 512, torch.Generator().manual_seed(0))
    assert 8 * weight.nbytes / real.numel() == bits
