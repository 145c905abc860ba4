"""One small kernel interface and the table of its back ends."""

from importlib import import_module
from typing import cast

import torch

from baton_engine.kernels.interface import Kernels, Target

# Imported on demand, so that a machine needs only the compiler that it uses.
BACKENDS = {
    "reference": "baton_engine.kernels.reference:ReferenceKernels",
    "cpu": "baton_engine.kernels.cpu:CpuKernels",
    "triton": "baton_engine.kernels.triton:TritonKernels",
}


def create_kernels(backend: str, target: Target | None = None) -> Kernels:
    module, name = BACKENDS[backend].split(":")
    return cast(Kernels, getattr(import_module(module), name)(target or Target(torch.device("cpu"), torch.float32)))
