"""The processor to compile for: this one, unless Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another."""

import os
from dataclasses import dataclass

from llvmlite import binding as llvm

CACHE_LINE = 64
LANES = 16  # floats in a vector on every processor; LLVM spreads one over as many registers as it takes


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str  # "+avx2,-avx512f,..."

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def has_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def register_lanes(self) -> int:
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512f") else 16

    @property
    def tile_vectors(self) -> int:
        """How many vectors of sums fit in three quarters of the registers, which leaves the rest for operands."""
        return self.registers * 3 // 4 * self.register_lanes // LANES


def _usable(features: str) -> str:
    """Some virtual machines on Apple's chips list SVE2 without SVE. Neither works there, and SVE2 would imply SVE."""
    listed = features.split(",")
    if "+sve" in listed:
        return features
    return ",".join(feature.replace("+", "-") if feature.startswith("+sve") else feature for feature in listed)


def detect_processor() -> Processor:
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return Processor(llvm.get_process_triple(), name, os.environ.get("NUMBA_CPU_FEATURES", ""))
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), _usable(features))


PROCESSOR = detect_processor()
