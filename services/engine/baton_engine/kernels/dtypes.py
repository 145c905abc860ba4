"""The types that each back end keeps numbers in. `baton check` asks too, and making a back end would compile it."""

import torch

from baton_engine.kernels.interface import Target


def held_dtypes(backend: str, target: Target) -> tuple[torch.dtype, torch.dtype]:
    """Of (weights that are not 8-bit, the KV pool)."""
    if backend == "cpu":
        return target.dtype, target.kv_dtype or (torch.float32 if target.dtype == torch.float32 else torch.float16)
    # Most processors have no 16-bit arithmetic, so there float32 is faster as well as more exact.
    dtype = torch.float32 if target.device.type == "cpu" else target.dtype
    return dtype, target.kv_dtype or dtype
