"""The table of quantized formats. Each is a file that names its tensors, reads them and counts their bytes."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from baton_engine.loading.formats.auto_round import read_auto_round
from baton_engine.loading.formats.awq import read_awq
from baton_engine.loading.formats.compressed_tensors import read_compressed_tensors
from baton_engine.loading.formats.fp8 import Fp8, read_fp8
from baton_engine.loading.formats.gptq import read_gptq
from baton_engine.loading.formats.interface import WeightFormat, unknown_method
from baton_engine.loading.formats.modelopt import read_modelopt
from baton_engine.loading.formats.mxfp4 import read_mxfp4
from baton_engine.models.config import OFF, ConfigError, read_keys, refuse
from baton_shared.errors import StartupError
from baton_shared.model.folder import QUANTIZATION_FILES, ModelFolder
from baton_shared.model.text import read_json

# By `quant_method`. Each reads the config's section on quantization, and gives the formats that it allows.
METHODS: dict[str, Callable[[dict[str, Any]], Sequence[WeightFormat]]] = {
    "auto-round": read_auto_round,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "modelopt-fp4": read_modelopt,
    "mxfp4": read_mxfp4,
}
# Under these keys, writers describe a rotation that must be applied to the activations while the model runs.
ROTATIONS = ("transform_config", "rotation_config", "spinquant_config", "hadamard_config")


class MethodKeys(Struct):
    quant_method: str | None = None
    qformat_weight: str | None = None  # Mistral's spelling
    quant_algo: str | None = None  # Older versions of ModelOpt name no method.


def read_formats(folder: ModelFolder) -> Sequence[WeightFormat]:
    """The formats that a checkpoint's weights may be in. FP8 tensors are recognised even if the config is silent."""
    config, text_config = folder.config, folder.config.get("text_config")
    holders = [config, text_config] if isinstance(text_config, dict) else [config]
    sections = (
        each.get(key) for each in holders for key in ("quantization_config", "compression_config", "quantization")
    )
    if section := next(filter(None, sections), None):
        return _read_section(section)
    for file, method in QUANTIZATION_FILES.items():
        if section := read_json(folder.path / file):
            try:
                return _read_section({"quant_method": method} | section)
            except ConfigError as error:
                raise StartupError(f"{folder.name} cannot be loaded: in its {file}, {error}.") from None
    return [Fp8()]


def _read_section(section: dict[str, Any]) -> Sequence[WeightFormat]:
    keys = read_keys(section, MethodKeys)
    refuse(section, dict.fromkeys(ROTATIONS, OFF), "quantization_config.")
    method = (keys.quant_method or ("modelopt" if keys.quant_algo else "")).lower().replace("_", "-")
    if method in METHODS:
        return METHODS[method](section)
    if not method and keys.qformat_weight == "fp8_e4m3":
        return [Fp8("Mistral-native")]
    raise unknown_method(keys.quant_method or keys.qformat_weight or "a method that it does not name")
