"""Which device an engine runs on, and how it uses it."""

from dataclasses import dataclass
from typing import Literal

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class DeviceSettings:
    """Device"""

    device: str = setting("auto", "cpu, cuda, cuda:N, mps, xpu or hpu; auto takes a GPU where there is one.")
    gpu_memory_utilization: float = setting(
        0.9,
        "The share of a GPU's memory that weights, steps and the KV pool may take together.",
        minimum=0.01,
        maximum=1,
        flags=("--cuda-memory-fraction",),
    )
    enforce_eager: bool = setting(False, "Launch every kernel by itself, and capture no CUDA graphs.")
    deterministic: bool = setting(
        False, "On a GPU, use slower kernels whose rounding does not depend on the batch. The cpu back end always does."
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "float16", "bfloat16", "float32"] = setting(
        "auto", "The type of the KV pool; fp8 holds twice the tokens of a 16-bit one, less exactly."
    )
    local_rank: int = setting(
        0,
        "This engine's number among the machine's, which picks its GPU; further --engines count on from it.",
        minimum=0,
    )
    gpu_claims: str | None = setting(
        None, "A folder that a machine's engines share, where each locks NVIDIA GPUs for itself or waits for some."
    )
