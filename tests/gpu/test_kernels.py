"""The compiled kernels give the reference's results on the device, and graphs of them follow their inputs."""

import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Target
from tests.support.families import CASES as FAMILY_CASES
from tests.support.families import build_case
from tests.support.kernel_cases import CASES, Rig, check
from tests.support.models import load, random_ids

pytestmark = pytest.mark.full

SAMPLE = ["linear-float16", "linear-fp8-groups", "attention-window", "lora"]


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


@pytest.mark.parametrize("case", on_gpu_except(sorted({family for family, _ in FAMILY_CASES.values()}), ["llama"]))
def test_each_family_matches_its_reference(device, case, tmp_path):
    ids = random_ids(34)
    expected, driver = build_case(tmp_path, case, ids), load(tmp_path, "triton", device=device)
    driver.assert_close(driver.logits(ids, chunk=33), expected)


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
