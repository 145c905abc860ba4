"""Reads the config of NVIDIA's ModelOpt, which names an algorithm for the model or for each module."""

from typing import Any

from msgspec import Struct

from baton_engine.loading.formats.fp8 import Fp8
from baton_engine.loading.formats.interface import WeightFormat, unknown_method
from baton_engine.loading.formats.mxfp4 import Mxfp4
from baton_engine.loading.formats.nvfp4 import Nvfp4
from baton_engine.models.config import read_keys

# Those that differ only in how they round activations have the same weights.
ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")


class AlgorithmKeys(Struct):
    quant_algo: str | None = None  # None if only the KV cache was calibrated


class ModelOptKeys(AlgorithmKeys):
    quantized_layers: dict[str, AlgorithmKeys] | None = None


def read_modelopt(section: dict[str, Any]) -> list[WeightFormat]:
    """hf_quant_config.json has the keys under `quantization`, and config.json has them at the top of its section."""
    keys = read_keys(section.get("quantization", section), ModelOptKeys)
    modules = (keys.quantized_layers or {}).values() if keys.quant_algo == "MIXED_PRECISION" else [keys]
    for module in modules:
        if module.quant_algo and module.quant_algo.upper() not in ALGORITHMS:
            raise unknown_method(f"ModelOpt's {module.quant_algo}")
    return [Mxfp4("weight", "weight_scale"), Nvfp4("weight", "weight_scale_2", divides=False), Fp8("ModelOpt")]
