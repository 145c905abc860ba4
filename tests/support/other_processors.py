"""Compiles the cpu back end's kernels for a processor that is not here, and finds the spills in their loops.

Numba and the kernels fix their processor when they are imported, so this module imports neither at its top.
"""

import importlib
import inspect
import os
import pkgutil
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from llvmlite import binding as llvm

X86, ARM, MAC = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "arm64-apple-darwin"
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
PROCESSORS = {  # the triple, LLVM's name, and the features that the kernels ask about
    "zen3": (X86, "znver3", AVX2),
    "zen5": (X86, "znver5", AVX512 + ",+avx512vnni,+avx512bf16,+avxvnni"),
    "sapphire-rapids": (X86, "sapphirerapids", AVX512 + ",+avx512vnni,+avx512bf16,+avxvnni"),
    "neoverse-v2": (ARM, "neoverse-v2", "+neon,+dotprod,+bf16,+sve,+sve2"),
    "apple-m1": (MAC, "apple-m1", "+neon,+dotprod"),
    "alder-lake": (X86, "alderlake", AVX2 + ",+avxvnni"),
    "skylake": (X86, "skylake-avx512", AVX512),
    "neoverse-n1": (ARM, "neoverse-n1", "+neon,+dotprod"),
}


def run_python(script, **environment):
    root = Path(__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, cwd=root, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def compile_for(processor):
    """Make Numba and the kernels take this machine for another. It must come before either is imported."""
    triple, os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"] = PROCESSORS[processor]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: triple
    from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

    # Baton takes only Numba's optimized IR. Numba would also make machine code, and link it into this process.
    JITCodeLibrary._finalize_specific = lambda self: None
    JITCodeLibrary.get_pointer_to_function = lambda self, name: self._ensure_finalized() or 1
    JITCPUCodegen.set_env = lambda self, name, environment: None


def every_kernel():
    """The functions in `operations` that the thread pool can call."""
    from baton_engine.kernels.cpu import operations

    for found in pkgutil.iter_modules(operations.__path__):
        module = importlib.import_module(f"{operations.__name__}.{found.name}")
        for name, function in inspect.getmembers(module, inspect.isfunction):
            parameters = list(inspect.signature(function).parameters)
            if function.__module__ == module.__name__ and name[0] != "_" and parameters[::2] == ["args", "scratch"]:
                yield function


def write_assembly(folder, stored, only):
    """A file for each kernel and each of its `stored` types, with LLVM's comments, which name loops and mark spills."""
    import torch

    from baton_engine.kernels.cpu import compiler
    from baton_engine.kernels.cpu.memory import Arena
    from baton_engine.kernels.cpu.operations.integer_weights import pack_integers
    from tests.support.encoded_weights import FORMS, encoded_weight

    machine = compiler.target_machine(compiler.PROCESSOR)
    machine.set_asm_verbosity(True)
    for kernel in every_kernel():
        if only and kernel.__name__ not in only:
            continue
        for name in stored.get(kernel.__name__, [""]):
            element = name
            if name in FORMS:
                weight, _ = encoded_weight(name, 1, 256, torch.Generator())
                element = pack_integers(weight, Arena(), run=lambda *_: None).element
            module = compiler.llvm_module(kernel, element, "kernel", compiler.PROCESSOR)
            Path(folder, f"{kernel.__name__}-{name}").write_text(machine.emit_assembly(module))


@dataclass(frozen=True)
class Loop:
    label: str
    text: str

    @property
    def products(self):
        """Its multiply-adds of vectors, in floats or integers."""
        return len(re.findall(r"vfn?madd\d+ps|vdpbf16ps|vpdpbusd|vpmaddubsw|(?:fmla|sdot).*\.4s", self.text))

    @property
    def spills(self):
        """The vectors that it saves on the stack. A constant that it only reads from there is like any other."""
        return sum(2 if "stp" in line else 1 for line in re.findall(r".*\b(?:16|32|64)-byte .*Spill", self.text))


def innermost_loops(assembly):
    blocks = re.split(r"^(?=\.?LBB\w+:|(?:#|//|;) %bb\.\d+:)", assembly, flags=re.MULTILINE)
    for header in blocks:
        if "Inner Loop Header" in header and (label := re.match(r"\.?L(BB\w+):", header)):
            others = [block for block in blocks if f"in Loop: Header={label[1]} " in block]
            yield Loop(label[1], "".join([header, *others]))
