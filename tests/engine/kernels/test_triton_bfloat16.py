"""The kernels, and the self-check's tolerances, hold in bfloat16, the type that most GPUs will run."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from baton_engine import startup
from baton_engine.kernels.interface import Target
from baton_engine.kernels.triton import TritonKernels
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import Engine
from tests.support.kernel_cases import CASES, check

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:All-NaN")]


@pytest.fixture(autouse=True)
def real_bfloat16(monkeypatch):
    """The interpreter holds bfloat16 as integers, multiplies those, and rounds towards zero. This mends all three."""
    cast, dot, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpreterBuilder.binary_op

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def mended_cast(builder, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widened(x), dtype)
        rounded = torch.from_numpy(widened(x).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def mended_binary(builder, a, b, operation):
        result = binary(builder, widened(a), widened(b), operation)
        return mended_cast(builder, result, tl.bfloat16) if a.dtype.scalar == tl.bfloat16 else result

    def bfloat16_constant(builder, value):
        return mended_cast(builder, builder.get_fp32(value), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "binary_op", mended_binary)
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", bfloat16_constant, raising=False)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", mended_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda self, a, b, *r: dot(self, widened(a), widened(b), *r))


def in_bfloat16(target):
    kernels = TritonKernels(target)
    kernels.activation_dtype, kernels.kv_dtype = torch.bfloat16, target.kv_dtype or torch.bfloat16
    return kernels


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("sample", "score"))])
def test_each_operation_matches_the_reference(name):
    check(CASES[name], in_bfloat16(Target(torch.device("cpu"), torch.bfloat16)))


def test_the_self_check_keeps_right_kernels_with_8_bit_weights_and_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "create_kernels", lambda backend, target: in_bfloat16(target))
    monkeypatch.setenv("BATON_KV_CACHE_DTYPE", "fp8")
    model = tiny_checkpoint(tmp_path, "qwen3", dtype="bfloat16")
    assert Engine(model, backend="triton", quantization="int8", threads=1).info.fallbacks == []
