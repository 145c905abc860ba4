"""The `cpu` back end: Numba kernels with explicit vectors, compiled for the processor that runs them.

`language` is what the kernels are written in, `operations` holds the kernels, and `team` runs them on threads.
"""

from baton_engine.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
