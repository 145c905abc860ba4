"""`--dtype bfloat16` multiplies by the processor's dot products: it rounds a product's inputs, and nothing else."""

import pytest
import torch

from baton_engine.device import choose_kernels
from baton_engine.kernels import create_kernels
from baton_engine.kernels.cpu.language.processor import PROCESSOR
from baton_engine.kernels.interface import Target
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from tests.support.expert_cases import experts_layer
from tests.support.kernel_cases import Rig

has_instruction = pytest.mark.skipif(not PROCESSOR.has("avx512bf16"), reason="needs AVX-512 BF16")


def rig_with(bfloat16_products):
    return Rig(create_kernels("cpu", Target(torch.device("cpu"), torch.bfloat16, 2, None, False, bfloat16_products)))


@pytest.mark.parametrize(("dtype", "is_allowed"), [("auto", False), ("bfloat16", True), ("float16", False)])
def test_only_the_flag_allows_them(dtype, is_allowed):
    _, target = choose_kernels(EngineSettings(dtype=dtype), DeviceSettings(device="cpu"), lambda: torch.bfloat16)
    assert target.bfloat16_products == is_allowed


@has_instruction
@pytest.mark.parametrize("inputs", [1, 83, 1400])
def test_a_product_is_that_of_the_rounded_inputs_and_the_same_in_any_batch(inputs):
    rig = rig_with(True)
    weight, x, whole = rig.weight(77, inputs, "bfloat16", bias=True), rig.random(130, inputs) / 3, torch.empty(130, 77)
    x[5, 0] = torch.nan
    packed = rig.kernels.pack(weight)
    rig.kernels.linear(whole, x, packed)
    expected = x.bfloat16().double() @ weight.values.double().T + weight.bias
    torch.testing.assert_close(whole, expected.float(), atol=1e-5, rtol=0, equal_nan=True)
    for count in range(1, 15):
        out = torch.empty(count, 77)
        rig.kernels.linear(out, x[6 + count : 6 + 2 * count], packed)
        assert torch.equal(out, whole[6 + count : 6 + 2 * count])


@has_instruction
def test_experts_use_them_too():
    choices = [[row % 6, (row + 1) % 6] for row in range(20)]
    rounded, exact = (experts_layer(rig_with(allowed), "bfloat16", choices)[-1] for allowed in (True, False))
    assert not torch.equal(rounded, exact)
    torch.testing.assert_close(rounded, exact, atol=0.03, rtol=0)
