"""Every Triton kernel compiles for each supported chip, within its shared memory, with no GPU at hand."""

import re
from importlib import import_module
from pkgutil import iter_modules

import pytest
import torch

triton = pytest.importorskip("triton")

from baton_engine.kernels import triton as backend  # noqa: E402
from tests.support.ahead_of_time import (  # noqa: E402
    FP8,
    SHAPES,
    SHARED_MEMORY,
    Shape,
    attend,
    attend_to_latents,
    choose_tokens,
    compiling,
    empty,
    multiply,
    recur,
    run_small_operations,
    spilled_bytes,
)
from tests.support.recurrence_cases import QWEN3_5_9B  # noqa: E402

HALF_TYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
CHIPS = pytest.mark.parametrize("capability", SHARED_MEMORY)


def assert_fit(compiled, capability):
    assert compiled
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name


def assert_on_tensor_cores(compiled, name):
    kernels = [kernel for kernel in compiled if kernel.name == name]
    assert kernels
    assert all(re.search(r"\b(mma\.sync|wgmma\.mma_async)", kernel.asm["ptx"]) for kernel in kernels)


def launched_kernels():
    """The kernels proper, as against the functions that they call, are those with arguments that vary by step."""
    modules = [import_module(f"{backend.__name__}.{module.name}") for module in iter_modules(backend.__path__)]
    functions = [value for module in modules for value in vars(module).values()]
    return {f.__name__ for f in functions if isinstance(f, triton.JITFunction) and f.do_not_specialize}


def test_fp8_attention_and_weights_compile_for_a_chip_with_no_fp8_and_little_shared_memory():
    with compiling(86, torch.bfloat16, kv_dtype=FP8) as (kernels, compiled):
        attend(kernels, SHAPES["mistral-7b"], rows=200, sequences=2)
        multiply(kernels, SHAPES["mistral-7b"], 1, FP8, 128)
    assert_fit(compiled, 86)
    assert_on_tensor_cores(compiled, "_attend")
    assert_on_tensor_cores(compiled, "_linear")


def test_no_row_count_needs_another_compilation():
    with compiling(86, torch.bfloat16, kv_dtype=FP8) as (kernels, compiled):
        attend(kernels, SHAPES["mistral-7b"], rows=200, sequences=2)
        first = set(compiled)
        for rows, sequences in [(1, 1), (16, 16), (17, 1), (256, 256), (8192, 3)]:
            attend(kernels, SHAPES["mistral-7b"], rows, sequences)
    assert set(compiled) == first


@pytest.mark.full
@pytest.mark.parametrize("model", SHAPES)
@HALF_TYPES
@CHIPS
def test_every_kernel_compiles(capability, dtype, model):
    shape = SHAPES[model]
    with compiling(capability, dtype) as (kernels, compiled):
        attend(kernels, shape, rows=200, sequences=2)
        run_small_operations(kernels, shape, rows=5)
        choose_tokens(kernels, shape, rows=5)
        recur(kernels, rows=200, sequences=2, **QWEN3_5_9B)
    assert_fit(compiled, capability)
    assert_on_tensor_cores(compiled, "_attend")
    assert {kernel.name for kernel in compiled} == launched_kernels()


@pytest.mark.full
@HALF_TYPES
@CHIPS
def test_the_8_bit_and_batch_invariant_variants_compile(capability, dtype):
    shape = SHAPES["mistral-7b"]
    with compiling(capability, dtype, kv_dtype=FP8, deterministic=True) as (kernels, compiled):
        attend(kernels, shape, rows=200, sequences=2)
        multiply(kernels, shape, 1)
        kernels.deterministic = False
        multiply(kernels, shape, 1, torch.int8, shape.inner)
        multiply(kernels, shape, 1000, FP8, 128)
    assert_fit(compiled, capability)


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_size"),
    [(torch.bfloat16, 8, 4, 256), (torch.bfloat16, 16, 2, 512), (torch.bfloat16, 71, 1, 64), (torch.float32, 4, 2, 64)],
)
def test_unusual_heads_fit_the_smallest_shared_memory(dtype, heads, kv_heads, head_size):
    with compiling(86, dtype) as (kernels, compiled):
        attend(kernels, Shape(heads * head_size, 0, heads, kv_heads, 0, soft_cap=50), rows=200, sequences=2)
    assert_fit(compiled, 86)


@pytest.mark.full
@pytest.mark.parametrize(("heads", "latent_size"), [(128, 512), (16, 512), (20, 512), (32, 256)])
@CHIPS
def test_latent_attention_fits_shared_memory_and_registers(capability, heads, latent_size):
    """The shapes are DeepSeek V3's on one rank and on each of eight, GLM-4.7-Flash's and Mistral Small 4's."""
    with compiling(capability, torch.bfloat16) as (kernels, compiled):
        attend_to_latents(kernels, heads, latent_size, rows=200, sequences=2)
    assert_fit(compiled, capability)
    assert_on_tensor_cores(compiled, "_attend")
    assert not any(map(spilled_bytes, compiled))


@pytest.mark.full
@CHIPS
def test_sinks_and_the_clamped_activation_compile(capability):
    with compiling(capability, torch.bfloat16) as (kernels, compiled):
        attend(kernels, Shape(4096, 2880, 64, 8, 0, sinks=True), rows=200, sequences=2)
        gate = empty(8, 2880, dtype=torch.bfloat16)
        kernels.activate(gate, gate, "clamped_swiglu", gate)
    assert_fit(compiled, capability)
