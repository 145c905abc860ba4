"""The cpu back end's cache of machine code, and its code for other processors."""

import hashlib
import os
import platform
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from llvmlite import binding as llvm

from baton_engine.kernels.cpu import compiler
from baton_engine.kernels.cpu.language.processor import PROCESSOR, detect_processor
from baton_engine.kernels.cpu.operations import rowwise
from baton_engine.kernels.cpu.products import Products
from baton_engine.kernels.cpu.thread_pool import ThreadPool, encode_operation
from tests.support.encoded_weights import FORMS, encoded_weight
from tests.support.other_processors import AVX2, AVX512, run_python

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
    script += "tile.compiler_barrier = lambda *_: None\n"  # It names registers that this processor may lack.
    script += "compiler.PROCESSOR, compiler._version = host, lambda version=compiler._version(): version + '-as-host'\n"
    run_python(script + SUITE)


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


@pytest.mark.parametrize(
    ("listed", "usable"),
    [("+neon,+sve2,+sve2-aes,-sve", "+neon,-sve2,-sve2-aes,-sve"), ("+sve2", "-sve2"), ("+sve,+sve2", "+sve,+sve2")],
)
def test_sve2_is_not_used_where_sve_is_missing(listed, usable, monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: SimpleNamespace(flatten=lambda: listed))
    assert detect_processor().features == usable
