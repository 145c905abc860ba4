"""The table of quantized formats. Each is a file that names its tensors, reads them and counts their bytes."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from baton_engine.loading.formats.compressed_tensors import read_compressed_tensors
from baton_engine.loading.formats.fp8 import Fp8, read_fp8
from baton_engine.loading.formats.interface import WeightFormat, unknown_method
from baton_engine.models.config import read_keys

# By `quant_method`. Each reads the config's section on quantization, and gives the formats that it allows.
METHODS: dict[str, Callable[[dict[str, Any]], Sequence[WeightFormat]]] = {
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
}


class MethodKeys(Struct):
    quant_method: str | None = None
    qformat_weight: str | None = None  # Mistral's spelling


def read_formats(config: dict[str, Any]) -> Sequence[WeightFormat]:
    """The formats that a checkpoint's weights may be in. FP8 tensors are recognised even if the config is silent."""
    text_config = config.get("text_config")
    holders = [config, text_config] if isinstance(text_config, dict) else [config]
    sections = (
        each.get(key) for each in holders for key in ("quantization_config", "compression_config", "quantization")
    )
    section = next(filter(None, sections), None)
    if section is None:
        return [Fp8()]
    keys = read_keys(section, MethodKeys)
    method = (keys.quant_method or "").replace("_", "-")
    if method in METHODS:
        return METHODS[method](section)
    if not method and keys.qformat_weight == "fp8_e4m3":
        return [Fp8("Mistral-native")]
    raise unknown_method(keys.quant_method or keys.qformat_weight or "a method that it does not name")
