"""The cpu back end's cache of machine code, and its code for other processors."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from baton_engine.kernels.cpu import compiler
from baton_engine.kernels.cpu.language.processor import PROCESSOR
from baton_engine.kernels.cpu.operations import rowwise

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
    script += "from baton_engine.kernels.cpu import compiler\n"
    script += "compiler.PROCESSOR, compiler._version = host, lambda version=compiler._version(): version + '-as-host'\n"
    run_python(script + SUITE)


@pytest.mark.full
@pytest.mark.parametrize(
    ("triple", "name", "features"),
    [
        pytest.param(
            PROCESSOR.triple, "skylake-avx512", "+avx,+avx2,+avx512f,+avx512bw,+fma,+f16c", marks=on_x86, id="avx512"
        ),
        pytest.param("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", id="neon"),
    ],
)
def test_tiles_and_threads_compile_for_another_processor(triple, name, features):
    script = """
from baton_engine.kernels.cpu import compiler, thread_pool
from baton_engine.kernels.cpu.operations import attention, kv_cache, linear
kernels = [(attention.attention, "float16"), (kv_cache.rotate_and_store, "float16"), (linear.linear, "bfloat16")]
if processor.PROCESSOR.is_x86:
    kernels += [(linear.linear, "int8x2"), (linear.round_to_int16, "")]
for kernel, stored in [*kernels, (thread_pool.run_program, "")]:
    assert compiler.machine_code(kernel, stored, "kernel", processor.PROCESSOR)
"""
    # Numba makes machine code too, and aborts at an instruction that its processor lacks.
    for_numba = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features} if triple.startswith("x86_64") else {}
    run_python(as_processor(triple, name, features) + script, **for_numba)
