"""The `reference` back end: plain torch on any device, and the oracle for the other back ends."""

from baton_engine.kernels.reference.backend import ReferenceKernels

__all__ = ["ReferenceKernels"]
