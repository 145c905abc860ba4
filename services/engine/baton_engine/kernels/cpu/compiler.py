"""Compiles a kernel with Numba, keeps its machine code on disk, and loads it.

Numba's own cache is not used: it misses edits to a callee in another file, and two processes can corrupt its index.
Here a file is named by all that its code depends on, carries a checksum, and appears by an atomic rename.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from llvmlite import binding as llvm

from baton_engine.kernels.compile_cache import cache_roots
from baton_engine.kernels.cpu.language.extension import OPTIONS, numba_type
from baton_engine.kernels.cpu.language.processor import PROCESSOR, Processor
from baton_shared.prefix import BLOCK_SIZE

Kernel = Callable[..., None]
# All that a kernel may call.
C_LIBRARY = {"read", "write", "sched_yield", "memcpy", "memmove", "memset", "log", "logf", "sqrt"}

_lock = threading.Lock()


@cache
def address_of(kernel: Kernel, stored: str = "") -> int:
    """The machine code of `kernel`, for weights or a KV cache of the `stored` element type. It is never unloaded."""
    name = f"baton_{kernel.__name__}_{stored}"
    with _lock:
        code = _read(name)
        if code is None:
            code = machine_code(kernel, stored, name, PROCESSOR)
            _write(name, code)
        return load(code, name)


def load(code: bytes, name: str) -> int:
    """Link an object file into this process, and give the address of its function."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(PROCESSOR))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = int(engine.get_function_address(name))
    engine.detach()  # a thread of the pool may still be in this code while the interpreter shuts down
    return address


def machine_code(kernel: Kernel, stored: str, name: str, processor: Processor) -> bytes:
    """An object file that defines only `name`."""
    return bytes(target_machine(processor).emit_object(llvm_module(kernel, stored, name, processor)))


def llvm_module(kernel: Kernel, stored: str, name: str, processor: Processor) -> Any:
    """The kernel's optimized IR, without Numba's wrappers, and with `name` as its only public symbol."""
    parameters = [numba_type(of, stored) for key, of in kernel.__annotations__.items() if key != "return"]
    compiled = numba.cfunc(numba.void(*parameters), **OPTIONS)(kernel)
    machine, module = target_machine(processor), llvm.parse_assembly(compiled.inspect_llvm())
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = name
        elif not value.is_declaration:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    needed = {value.name for value in module.functions if value.is_declaration and not value.name.startswith("llvm.")}
    if needed - C_LIBRARY:
        raise RuntimeError(f"{name} needs {sorted(needed - C_LIBRARY)}: a kernel must not raise or allocate")
    return module


def target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    relocation = "static" if processor.is_x86 else "default"
    return target.create_target_machine(processor.name, processor.features, opt=3, reloc=relocation, jit=True)


@cache
def _version() -> str:
    digest = hashlib.sha256(repr((PROCESSOR, BLOCK_SIZE, numba.__version__, llvmlite.__version__)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def cache_folders() -> list[Path]:
    return [root / _version() for root in cache_roots()]


def _read(name: str) -> bytes | None:
    for folder in cache_folders():
        with contextlib.suppress(OSError):
            content = (folder / name).read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                return content[32:]
    return None


def _write(name: str, code: bytes) -> None:
    for folder in cache_folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            partial = folder / f"{name}.{os.urandom(8).hex()}"
            partial.write_bytes(hashlib.sha256(code).digest() + code)
            partial.replace(folder / name)
            return
