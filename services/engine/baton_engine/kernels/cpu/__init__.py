"""The `cpu` back end: Numba kernels with explicit vectors, compiled for the processor that runs them.

`language` is what the kernels are written in, `operations` holds the kernels, and `thread_pool` runs them.
"""

from baton_engine.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
