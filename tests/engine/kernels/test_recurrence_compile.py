"""The recurrent layers' Triton kernels compile for each supported chip, and keep their states in registers."""

import re

import pytest
import torch

pytest.importorskip("triton")

from tests.support.ahead_of_time import SHARED_MEMORY, compiling, recur, spilled_bytes
from tests.support.recurrence_cases import NEMOTRON_3_NANO, QWEN3_5_9B

pytestmark = pytest.mark.full


@pytest.mark.parametrize("shape", [QWEN3_5_9B, NEMOTRON_3_NANO], ids=["delta-net", "mamba"])
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_no_kernel_spills_and_prompts_go_to_tensor_cores(capability, shape):
    with compiling(capability, torch.bfloat16) as (kernels, compiled):
        recur(kernels, rows=200, sequences=2, **shape)
    assert [kernel.name for kernel in compiled] == ["_convolve", "_scan_rows", "_scan_chunks"]
    assert [spilled_bytes(kernel) for kernel in compiled] == [0, 0, 0]
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_MEMORY[capability]
    assert re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", compiled[-1].asm["ptx"])


def test_deterministic_steps_of_any_size_run_one_stepwise_kernel():
    with compiling(86, torch.float16, deterministic=True) as (kernels, compiled):
        for rows, sequences in [(1, 1), (16, 16), (17, 1), (8192, 3)]:
            recur(kernels, rows, sequences, **QWEN3_5_9B)
    assert [kernel.name for kernel in dict.fromkeys(compiled) if "scan" in kernel.name] == ["_scan_rows"]
