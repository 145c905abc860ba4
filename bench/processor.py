"""Names the processor that a figure was measured on."""

import platform
import re
from pathlib import Path

from llvmlite import binding as llvm

from baton_shared.machine import usable_cores


def processor_name():
    """Such as "2 cores of AMD EPYC (znver5)". In a virtual machine, only LLVM's name may tell the generation."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{usable_cores()} cores of {model[1] if model else platform.machine()} ({llvm.get_host_cpu_name()})"
