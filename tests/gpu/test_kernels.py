"""The compiled kernels give the reference's results on the device, and graphs of them follow their inputs."""

import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Target
from tests.support import kernel_cases
from tests.support.expert_cases import ENCODED_CASES, EXPERT_CASES, any_weight
from tests.support.kernel_cases import Rig, check
from tests.support.recurrence_cases import LARGE_RECURRENCE_CASES

pytest.importorskip("triton")

from baton_engine.kernels.triton.linear_plan import choose_tile

pytestmark = pytest.mark.full

CASES = kernel_cases.CASES | ENCODED_CASES | EXPERT_CASES | LARGE_RECURRENCE_CASES
SAMPLE = ["linear-float16", "linear-fp8-groups", "encoded-q4_k", "experts-mxfp4", "attention-window", "lora"]


def on_gpu_except(names, exceptions):
    """The interpreter has tests of its own, so here it runs only enough to try the test itself."""
    return [name if name in exceptions else pytest.param(name, marks=pytest.mark.gpu) for name in names]


def kernels_on(device, dtype, **settings):
    return create_kernels("triton", Target(torch.device(device), dtype, **settings))


@pytest.mark.parametrize("name", on_gpu_except(CASES, ["lora"]))
def test_each_operation_matches_the_reference_in_bfloat16(device, name):
    check(CASES[name], kernels_on(device, torch.bfloat16))


@pytest.mark.parametrize("name", on_gpu_except(SAMPLE, ["lora"]))
def test_the_batch_invariant_kernels_match_the_reference_in_float16(device, name):
    check(CASES[name], kernels_on(device, torch.float16, deterministic=True))


def test_an_fp8_pool_matches_the_reference(device):
    check(CASES["attention-cross"], kernels_on(device, torch.bfloat16, kv_dtype=torch.float8_e4m3fn))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [20, 60, 200, 700])
@pytest.mark.parametrize("form", ["bfloat16", "fp8-rows", "fp8-groups", "awq", "q6_k"])
def test_each_tile_of_the_product_is_as_near_as_its_rounding_allows(device, form, rows):
    kernels = kernels_on(device, torch.bfloat16)
    rig = Rig(kernels)
    weight, x = kernels.pack(any_weight(rig, form, 384, 2048, bias=True)), rig.activations(rows, 2048)
    out, expected = rig.activations(rows, 384), x.float() @ weight.dequantize().T
    kernels.linear(out, x, weight)
    rounds_inputs = choose_tile(kernels.chip, rows, weight, deterministic=False).fp8
    assert (out.float() - weight.bias - expected).std() / expected.std() < (0.035 if rounds_inputs else 0.01)


def test_graphs_that_share_a_pool_replay_in_any_order_on_new_contents(device):
    kernels = kernels_on(device, torch.bfloat16)
    rig, graphs = Rig(kernels), {}
    weight, x, out = kernels.pack(rig.weight(64, 64, "bfloat16", bias=True)), *rig.activations(2, 8, 64)
    for rows in (8, 2):
        graphs[rows] = kernels.capture(lambda rows=rows: kernels.linear(out[:rows], x[:rows], weight))
    for rows in (2, 8, 2):
        x.copy_(rig.activations(8, 64))
        graphs[rows]()
        expected = x[:rows].float() @ weight.values.float().T + weight.bias
        torch.testing.assert_close(out[:rows].float(), expected, atol=0.04, rtol=0.04)
