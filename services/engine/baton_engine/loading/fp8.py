"""Understands FP8 checkpoints, makes FP8 weights from others, and refuses any other quantized checkpoint.

The tensors decide which modules are 8-bit. A config's lists of targets and exceptions may use another layout's
names, so it is asked only for the method and the size of a block.
"""

from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from baton_engine.kernels.weight import Weight
from baton_engine.models.config import ConfigError, Count, read_keys, refuse
from baton_engine.sizes import ceil_div

SCALE_SUFFIXES = (".weight_scale", ".weight_scale_inv", ".qscale_weight")  # whatever its name, each multiplies
# Activations and the KV cache are not quantized, so their scales go unused.
ACTIVATION_SCALES = r"\.(input_scale|activation_scale|qscale_act|(q|k|v|kv|prob|output)_scale)$"
ROWS_AT_ONCE = 256  # that are held as float32 while a weight is quantized


class WeightKeys(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None


class GroupKeys(Struct):
    weights: WeightKeys | None = None
    format: str | None = None


class QuantizationKeys(Struct):
    quant_method: str | None = None
    format: str | None = None
    config_groups: dict[str, GroupKeys] | None = None
    weight_block_size: tuple[Count, Count] | None = None
    fmt: str = "e4m3"
    qformat_weight: str | None = None


@dataclass(frozen=True)
class Fp8:
    method: str = ""  # empty where the config names none
    blocks: tuple[tuple[int, int], ...] = ()  # the (rows, columns) that one scale may cover, beside a tensor or a row

    def block_of(self, shape: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, int] | None:
        """What each scale covers, or None if scales of that shape do not fit the weight."""
        outputs, inputs = shape
        grid = (*scales, 1, 1)[:2] if len(scales) <= 2 else None
        for rows, columns in ((outputs, inputs), (1, inputs), *self.blocks):
            if grid == (ceil_div(outputs, rows), ceil_div(inputs, columns)):
                return rows, columns
        return None

    def weight(self, values: Tensor, bias: Tensor | None, scales: Tensor) -> Weight:
        block = self.block_of(tuple(values.shape), tuple(scales.shape))
        assert block is not None, "the tensors were accounted for"
        (rows, columns), outputs = block, len(values)
        return Weight(values, bias, scales.view(ceil_div(outputs, rows), -1)[torch.arange(outputs) // rows], columns)


def quantize_fp8(weight: Weight) -> Weight:
    """Round a weight to FP8 with a scale for each row, for `--quantization fp8`."""
    values, scales = torch.empty(weight.values.shape, dtype=torch.float8_e4m3fn), torch.empty(weight.outputs, 1)
    for start in range(0, weight.outputs, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        exact = weight.values[rows].float()
        largest = exact.abs().amax(1, keepdim=True)
        scales[rows] = (largest / torch.finfo(values.dtype).max).clamp_(min=torch.finfo(torch.float32).tiny)
        values[rows] = exact / scales[rows]
    return Weight(values, weight.bias, scales, weight.inputs)


def read_quantization(config: dict[str, Any]) -> Fp8:
    text_config = config.get("text_config")
    holders = [config, text_config] if isinstance(text_config, dict) else [config]
    sections = (
        each.get(key) for each in holders for key in ("quantization_config", "compression_config", "quantization")
    )
    section = next(filter(None, sections), None)
    if section is None:
        return Fp8()
    keys = read_keys(section, QuantizationKeys)
    method = (keys.quant_method or "").replace("_", "-")
    if method == "compressed-tensors":
        return Fp8(method, _compressed_blocks(section, keys))
    if method == "fp8":
        if keys.fmt != "e4m3":
            raise _refusal(f"FP8 {keys.fmt}")
        return Fp8(method, (keys.weight_block_size,) if keys.weight_block_size else ())
    if not method and keys.qformat_weight == "fp8_e4m3":
        return Fp8("Mistral-native")
    raise _refusal(keys.quant_method or keys.qformat_weight or "a method that it does not name")


def _compressed_blocks(section: dict[str, Any], keys: QuantizationKeys) -> tuple[tuple[int, int], ...]:
    refuse(section, {"transform_config": [{}]}, "quantization_config.")
    blocks = []
    for group in (keys.config_groups or {}).values():
        if (weights := group.weights) is None:
            continue
        if (weights.type, weights.num_bits, weights.symmetric) != ("float", 8, True):
            raise _refusal(
                f"compressed-tensors {'' if weights.symmetric else 'asymmetric '}{weights.type}{weights.num_bits}"
            )
        if (stored := group.format or keys.format) not in (None, "float-quantized", "naive-quantized"):
            raise _refusal(f"compressed-tensors in the format {stored}")
        if weights.block_structure:
            blocks.append(weights.block_structure)
        elif weights.group_size and weights.group_size > 0:
            blocks.append((1, weights.group_size))
    return tuple(blocks)


def _refusal(method: str) -> ConfigError:
    return ConfigError(
        f"the weights are quantized with {method}, which Baton does not load. "
        "Fetch the unquantized model (--quantization int8 halves it while loading) or an FP8 version of it"
    )
