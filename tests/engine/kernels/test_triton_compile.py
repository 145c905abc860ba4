"""Every Triton kernel compiles for each supported chip, within its shared memory, with no GPU at hand."""

import re
from importlib import import_module
from itertools import cycle, product
from pkgutil import iter_modules

import pytest
import torch

triton = pytest.importorskip("triton")

from baton_engine.kernels import triton as backend  # noqa: E402
from tests.support.ahead_of_time import (  # noqa: E402
    AMD,
    AMD_SHARED_MEMORY,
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
    multiply_encoded,
    recur,
    run_experts,
    run_small_operations,
    spilled_bytes,
)
from tests.support.recurrence_cases import QWEN3_5_9B  # noqa: E402

CHIPS = pytest.mark.parametrize("capability", SHARED_MEMORY)


def assert_fit(compiled, capability):
    assert compiled
    for kernel in compiled:
        assert kernel.asm["hsaco" if capability == AMD else "cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY.get(capability, AMD_SHARED_MEMORY), kernel.name


def assert_on_tensor_cores(compiled, name):
    kernels = [kernel for kernel in compiled if kernel.name == name]
    assert kernels
    for kernel in kernels:
        code = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
        assert re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)", code)


def assert_no_spills(compiled):
    """With Triton 3.5, some kernels park a few words on the stack until their loops have ended, which costs nothing."""
    for kernel in filter(spilled_bytes, compiled):
        assert triton.__version__.startswith("3.5") and spilled_bytes(kernel) <= 16, kernel.name
        code = kernel.asm["sass"]
        assert not re.search("STL|LDL", code[code.find("MMA") : code.rfind("MMA")])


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
@pytest.mark.parametrize(
    ("capability", "dtype", "model"),
    list(zip([*SHARED_MEMORY, AMD], cycle([torch.bfloat16, torch.float16]), cycle(SHAPES))),
)
def test_every_kernel_compiles(capability, dtype, model):
    shape = SHAPES[model]
    with compiling(capability, dtype) as (kernels, compiled):
        attend(kernels, shape, rows=200, sequences=2)
        run_small_operations(kernels, shape, rows=5)
        choose_tokens(kernels, shape, rows=5)
        recur(kernels, rows=200, sequences=2, **QWEN3_5_9B)
        run_experts(kernels, rows=5)
        multiply(kernels, shape, 1000, FP8, 128)
        multiply_encoded(kernels, "gptq-act-order", 1)
    assert_fit(compiled, capability)
    assert_on_tensor_cores(compiled, "_attend")
    assert_on_tensor_cores(compiled, "_linear")
    unused = set() if kernels.chip.converts_fp8 else {"_quantize_rows"}
    assert {kernel.name for kernel in compiled} == launched_kernels() - unused


@pytest.mark.full
def test_attention_with_a_bias_by_distance_compiles():
    with compiling(86, torch.bfloat16) as (kernels, compiled):
        attend(kernels, SHAPES["mistral-7b"], rows=200, sequences=2, distance_bias=empty(32, 1056, dtype=torch.float32))
    assert_fit(compiled, 86)


@pytest.mark.full
@CHIPS
def test_the_batch_invariant_variants_compile(capability):
    with compiling(capability, torch.bfloat16, kv_dtype=FP8, deterministic=True) as (kernels, compiled):
        attend(kernels, SHAPES["mistral-7b"], rows=200, sequences=2)
        multiply(kernels, SHAPES["mistral-7b"], 1)
    assert_fit(compiled, capability)


@pytest.mark.full
@CHIPS
def test_products_with_encoded_weights_use_tensor_cores_and_do_not_spill(capability):
    """The forms stand for every way of reading codes and scales."""
    with compiling(capability, torch.bfloat16) as (kernels, compiled):
        for form in ("q4_0", "q5_k", "q6_k", "q8_0", "iq4_xs", "nvfp4"):
            multiply_encoded(kernels, form, rows=1)
        for form, rows in product(("awq", "q4_k"), (1, 64, 256, 4096)):
            multiply_encoded(kernels, form, rows)
    assert_fit(compiled, capability)
    assert_on_tensor_cores(compiled, "_linear")
    assert_no_spills(compiled)


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_hot_kernels_do_not_spill_and_load_16_bytes_at_a_time(capability):
    shape = SHAPES["mistral-7b"]
    with compiling(capability, torch.bfloat16) as (kernels, compiled):
        attend(kernels, shape, rows=200, sequences=2)
        choose_tokens(kernels, shape, rows=5)
        for rows in (1, 64, 256, 4096):
            multiply(kernels, shape, rows, FP8, shape.inner)
            run_experts(kernels, rows)
        multiply(kernels, shape, 4096, FP8, 128)
    assert_no_spills(compiled)
    for kernel in compiled:
        if kernel.name in ("_attend", "_linear"):
            assert re.search(r"LDGSTS\S*\.128", kernel.asm["sass"]), "it does not copy ahead in 128-bit loads"


@pytest.mark.full
def test_hopper_reads_prompts_with_its_own_instructions_and_prefetches_keys():
    with compiling(90, torch.bfloat16) as (kernels, compiled):
        attend(kernels, SHAPES["mistral-7b"], rows=200, sequences=2)
        multiply(kernels, SHAPES["mistral-7b"], 4096, FP8, 128)
        multiply_encoded(kernels, "awq", 4096)
    decode, prompt, fp8, int4 = (kernel for kernel in compiled if kernel.name in ("_attend", "_linear"))
    assert "HGMMA" in prompt.asm["sass"] and "QGMMA" in fp8.asm["sass"] and "HGMMA" in int4.asm["sass"]
    for kernel in (decode, prompt):
        buffers = re.findall(r"local_alloc .*memdesc<(\d+)x\d+x\d+xbf16", kernel.asm["ttgir"])
        assert len(buffers) == 2 and min(map(int, buffers)) >= 2  # for keys and for values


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
    assert_no_spills(compiled)


@pytest.mark.full
@CHIPS
def test_sinks_and_the_clamped_activation_compile(capability):
    with compiling(capability, torch.bfloat16) as (kernels, compiled):
        attend(kernels, Shape(4096, 2880, 64, 8, 0, sinks=True), rows=200, sequences=2)
        gate = empty(8, 2880, dtype=torch.bfloat16)
        kernels.activate(gate, gate, "clamped_swiglu", gate)
    assert_fit(compiled, capability)
