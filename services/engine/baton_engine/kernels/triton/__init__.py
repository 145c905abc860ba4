"""The `triton` back end: kernels for GPUs, which Triton's interpreter can also run on a CPU.

In a kernel, upper-case parameters are fixed when it is compiled. Whatever changes from step to step, such as a row
count or the address of an index vector, is listed in `do_not_specialize`, so that no request waits for the compiler.
"""

from baton_engine.kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
