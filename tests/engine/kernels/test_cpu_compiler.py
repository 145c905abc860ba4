"""The cpu back end's cache of machine code, and its code for other processors."""

import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from llvmlite import binding as llvm
from llvmlite import ir

from baton_engine.kernels.cpu import compiler
from baton_engine.kernels.cpu.language.integer_tile import CodeLayout, Panel, accumulate_chunk, tile_heights
from baton_engine.kernels.cpu.language.processor import LANES, PROCESSOR, Processor, detect_processor
from baton_engine.kernels.cpu.language.tile import Panels, Tile
from baton_engine.kernels.cpu.language.values import BYTES, I64, Pointer, Value, loop
from baton_engine.kernels.cpu.operations import rowwise
from baton_engine.kernels.cpu.products import Products
from baton_engine.kernels.cpu.thread_pool import ThreadPool, encode_operation
from tests.support.encoded_weights import FORMS, encoded_weight
from tests.support.families import case_params

HERE = Path(__file__).parent
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """An empty cache, and the list of what is compiled into it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names, machine_code = [], compiler.machine_code
    monkeypatch.setattr(compiler, "machine_code", lambda *given: names.append(given[2]) or machine_code(*given))
    return names


def load_as_a_new_process_would():
    assert compiler.address_of.__wrapped__(rowwise.copy, "")


def test_kernel_is_compiled_once(compilations, tmp_path):
    load_as_a_new_process_would()
    load_as_a_new_process_would()
    assert len(compilations) == 1
    assert [path.name for path in tmp_path.glob("cache/baton/kernels/*/*")] == compilations


def test_damaged_file_is_compiled_again(compilations, tmp_path):
    load_as_a_new_process_would()
    (path,) = tmp_path.glob("cache/baton/kernels/*/*")
    path.write_bytes(path.read_bytes()[:-100])
    load_as_a_new_process_would()
    load_as_a_new_process_would()
    assert len(compilations) == 2


def test_cache_that_cannot_be_written_gives_way_to_a_private_folder(compilations, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    load_as_a_new_process_would()
    load_as_a_new_process_would()
    assert len(compilations) == 1
    assert len(list(tmp_path.glob("baton-kernels-*/*/*"))) == 1


def test_temporary_folder_that_others_can_write_to_is_not_used(compilations, tmp_path):
    shared = tmp_path / f"baton-kernels-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    assert [folder.parent for folder in compiler.cache_folders()] == [tmp_path / "cache/baton/kernels"]


def run_python(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        cwd=HERE.parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def as_processor(triple, name, features):
    """A script's first lines, which set the processor before any kernel is defined."""
    return f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location(
    "baton_engine.kernels.cpu.language.processor", {str(Path(compiler.__file__).parent / "language/processor.py")!r}
)
processor = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(processor)
host, processor.PROCESSOR = processor.PROCESSOR, processor.Processor({triple!r}, {name!r}, {features!r})
"""


SUITE = f"""
import pytest, sys
tests = [{str(HERE / "test_cpu.py")!r}, {str(HERE / "test_cpu_invariance.py")!r}]
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", "-k", "not threads and not other_pools", *tests]))
"""


@on_x86
@pytest.mark.full
def test_results_hold_without_avx_fma_or_float16_instructions():
    run_python(SUITE, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="")


@on_x86
@pytest.mark.full
def test_results_hold_with_the_tiles_of_avx512():
    """The IR is that for AVX-512, and LLVM turns it into instructions that this processor has."""
    script = as_processor(PROCESSOR.triple, "skylake-avx512", PROCESSOR.features + ",+avx512f")
    script += "from baton_engine.kernels.cpu import compiler\nfrom baton_engine.kernels.cpu.language import tile\n"
    script += "tile.compiler_barrier = lambda vector: None\n"  # It names registers that this processor may lack.
    script += "compiler.PROCESSOR, compiler._version = host, lambda version=compiler._version(): version + '-as-host'\n"
    run_python(script + SUITE)


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
PROCESSORS = [
    pytest.param(Processor(X86, "znver3", AVX2), id="zen3"),
    pytest.param(Processor(X86, "znver5", AVX512 + ",+avx512vnni"), id="zen5"),
    pytest.param(Processor(ARM, "neoverse-n1", "+neon,+dotprod"), id="neoverse"),
    pytest.param(Processor(X86, "alderlake", AVX2 + ",+avxvnni"), id="alderlake"),
    pytest.param(Processor(X86, "haswell", AVX2), id="haswell", marks=pytest.mark.full),
    pytest.param(Processor(X86, "skylake-avx512", AVX512), id="skylake", marks=pytest.mark.full),
    pytest.param(Processor(ARM, "apple-m1", "+neon,+dotprod"), id="apple", marks=pytest.mark.full),
]

LAYOUTS = {  # bits and step, and then: table, zero point, multipliers, offsets, offset multipliers
    "q4_k": CodeLayout(4, 32, False, False, True, True, True, "float16"),
    "q4_0": CodeLayout(4, 32, False, True, False, False, False, "float16"),
    "q6_k": CodeLayout(6, 16, False, True, True, False, False, "float16"),
    "q8_0": CodeLayout(8, 32, False, True, False, False, False, "float16"),
    "mxfp4": CodeLayout(4, 32, True, True, False, False, False, "bfloat16"),
}

MOST_STACK_STORES = {32: 0, 16: 1 / 32}  # for each product of an integer tile, by the number of registers


def spills_per_product(assembly):
    """The most vectors that a tile's loop moves to or from the stack, for each of its multiply-adds."""
    ratios = []
    for _, body in re.findall(r"^(\.LBB\w+):.*\n((?:[^.\n].*\n|\n)*?\s+[jb][\w.]*\s+\1\n)", assembly, re.MULTILINE):
        products = len(re.findall(r"vfmadd|vpmaddwd|vpdpwssd|fmla", body))
        spills = len(re.findall(r"mm\d.*\(%rsp\)|\(%rsp\).*mm\d|\bq\d+, \[(?:sp|x29)", body))
        if products >= 48:  # the unrolled loop of a tile that fills the registers
            ratios.append(spills / products)
    return max(ratios)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_largest_tile_keeps_its_sums_in_registers(processor, monkeypatch):
    for name, value in vars(processor).items():
        monkeypatch.setitem(vars(PROCESSOR), name, value)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [BYTES, BYTES, I64, I64]), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    x, weights = Pointer(builder, function.args[0], "float32"), Pointer(builder, function.args[1], "bfloat16")
    stride, depth = Value(builder, function.args[2]), Value(builder, function.args[3])
    tile = Tile(processor.tile_vectors // 2, [depth.integer(0), depth.integer(1)])
    tile.accumulate(x, stride, Panels(weights, depth * LANES, depth, weights + 512, depth.integer(64)))
    tile.store(x, stride)
    builder.ret_void()
    assert spills_per_product(assembly_of(module, processor)) == 0


def stack_stores_per_product(assembly):
    """The same for the integer tiles. Only stores count, since a constant that is read from the stack costs nothing."""
    ratios = []
    for body in re.split(r"^\.LBB\w+:", assembly, flags=re.MULTILINE):
        if (products := len(re.findall(r"vpdpbusd|vpmaddubsw|sdot", body))) >= 32:
            ratios.append(len(re.findall(r"mm\d+, .*\(%rsp\)|\bst[rp]\s+q.*\[(?:sp|x29)", body)) / products)
    return max(ratios)


@pytest.mark.parametrize("layout", case_params(LAYOUTS, quick=["q4_k"]))
@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_largest_integer_tile_uses_dot_products_and_keeps_its_sums_in_registers(processor, layout, monkeypatch):
    for name, value in vars(processor).items():
        monkeypatch.setitem(vars(PROCESSOR), name, value)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [BYTES] * 4 + [I64] * 6), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    elements = "float32", "float32", LAYOUTS[layout].name, "int32"
    totals, x, panels, table = (Pointer(builder, *each) for each in zip(function.args, elements, strict=False))
    chunks, step_stride, *places = (Value(builder, raw) for raw in function.args[4:])
    with loop(chunks.integer(0), chunks) as chunk:
        accumulate_chunk(totals, tile_heights()[-1], x, step_stride, Panel(panels, *places, table), chunk)
    builder.ret_void()
    assembly = assembly_of(module, processor)
    assert ("sdot" if processor.is_arm else "vpdpbusd" if "vnni" in processor.features else "vpmaddubsw") in assembly
    assert stack_stores_per_product(assembly) <= MOST_STACK_STORES[processor.registers]


def assembly_of(module, processor):
    machine, parsed = compiler.target_machine(processor), llvm.parse_assembly(str(module))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


def digest_of_integer_products(forms):
    """It does without the back end, which would compile every other kernel too."""
    pool, generator, digest = ThreadPool(1), torch.Generator().manual_seed(0), hashlib.sha256()

    def run(kernel, items, arguments, stored=""):
        pool.run(encode_operation(compiler.address_of(kernel, stored), items, arguments))

    kernels = Products(pool, run)
    for form in forms:
        packed, out = kernels.pack(encoded_weight(form, 45, 600, generator)[0]), torch.empty(13, 45)
        kernels.linear(out, torch.randn(13, 600, generator=generator), packed)
        digest.update(out.numpy())
    return digest.hexdigest()


@on_x86
@pytest.mark.parametrize(
    ("features", "forms"),
    [
        pytest.param(AVX2, ["q4_k"], id="avx2-quick"),
        pytest.param(AVX2, list(FORMS), id="avx2", marks=pytest.mark.full),
        pytest.param(AVX2 + ",+avxvnni", list(FORMS), id="avx-vnni", marks=pytest.mark.full),
        pytest.param(AVX512, list(FORMS), id="avx512", marks=pytest.mark.full),
        pytest.param("+avx,+fma", ["q4_k", "q6_k", "q8_0", "nvfp4"], id="portable", marks=pytest.mark.full),
    ],
)
def test_integer_products_have_the_same_bits_by_other_instructions(features, forms):
    if not all(PROCESSOR.has(feature[1:]) for feature in features.split(",")):
        pytest.skip("this processor cannot run those instructions")
    script = "from tests.engine.kernels.test_cpu_compiler import digest_of_integer_products\n"
    script += f"assert digest_of_integer_products({forms}) == {digest_of_integer_products(forms)!r}"
    run_python(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features)


@pytest.mark.full
@pytest.mark.parametrize("processor", PROCESSORS)
def test_whole_kernels_compile_for_another_processor_and_keep_their_sums_in_registers(processor, tmp_path):
    script = f"""
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from baton_engine.kernels.cpu import compiler, thread_pool
from baton_engine.kernels.cpu.operations import attention, integer_linear, kv_cache, linear
# Numba would make machine code too, and abort at an instruction that this processor lacks.
JITCodeLibrary._finalize_specific = lambda self: None
JITCodeLibrary.get_pointer_to_function = lambda self, name: self._ensure_finalized() or 1
JITCPUCodegen.set_env = lambda self, name, environment: None
target = processor.PROCESSOR
kernels = [(attention.attention, "float16"), (linear.linear, "bfloat16"), (kv_cache.rotate_and_store, "float16")]
kernels += [(integer_linear.integer_linear, {LAYOUTS["q4_k"].name!r}), (integer_linear.round_to_int8, "")]
for kernel, stored in [*kernels, (thread_pool.run_program, "")]:
    assembly = compiler.target_machine(target).emit_assembly(compiler.llvm_module(kernel, stored, "kernel", target))
    open(f"{tmp_path}/{{kernel.__name__}}-{{stored}}", "w").write(assembly)
"""
    run_python(as_processor(processor.triple, processor.name, processor.features) + script)
    assert spills_per_product((tmp_path / "attention-float16").read_text()) < 0.1  # Arm has a few, and x86 none.
    assert spills_per_product((tmp_path / "linear-bfloat16").read_text()) == 0
    integers = (tmp_path / f"integer_linear-{LAYOUTS['q4_k'].name}").read_text()
    assert stack_stores_per_product(integers) <= MOST_STACK_STORES[processor.registers]


@pytest.mark.parametrize(
    ("listed", "usable"),
    [("+neon,+sve2,+sve2-aes,-sve", "+neon,-sve2,-sve2-aes,-sve"), ("+sve2", "-sve2"), ("+sve,+sve2", "+sve,+sve2")],
)
def test_sve2_is_not_used_where_sve_is_missing(listed, usable, monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: SimpleNamespace(flatten=lambda: listed))
    assert detect_processor().features == usable
