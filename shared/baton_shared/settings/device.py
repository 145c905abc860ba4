"""Which device an engine runs on, and how it uses it."""

from dataclasses import dataclass
from typing import Literal

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class DeviceSettings:
    """Device"""

    device: str = setting(
        "auto", "cpu, cuda, cuda:N, mps, xpu or hpu; auto takes a GPU where there is one.", bare="auto"
    )
    gpu_memory_utilization: float = setting(
        0.9,
        "The fraction of a GPU's memory that weights, activations and the KV cache may take together.",
        minimum=0.01,
        maximum=1,
        flags=("--cuda-memory-fraction",),
    )
    enforce_eager: bool = setting(False, "Launch kernels one by one, and capture no CUDA graphs.")
    deterministic: bool = setting(
        False, "On a GPU, use slower kernels whose rounding does not depend on the batch. The cpu back end always does."
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "float16", "bfloat16", "float32"] = setting(
        "auto", "The data type of the KV cache; fp8 holds twice as many tokens as a 16-bit type, less exactly."
    )
    local_rank: int = setting(
        0,
        "This engine's index on its machine, which picks its GPU. With --engines, the others get the next indices.",
        minimum=0,
    )
    gpu_claims: str | None = setting(
        None, "A folder of lock files by which the engines on a machine each claim free NVIDIA GPUs, or wait for some."
    )
