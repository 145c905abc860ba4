"""Reads the config of compressed-tensors, which names a format for each group of modules."""

from typing import Any

from msgspec import Struct

from baton_engine.loading.formats.fp8 import Fp8
from baton_engine.loading.formats.interface import WeightFormat, unknown_method
from baton_engine.models.config import Count, read_keys, refuse


class WeightKeys(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None


class GroupKeys(Struct):
    weights: WeightKeys | None = None
    format: str | None = None


class CompressedTensorsKeys(Struct):
    format: str | None = None
    config_groups: dict[str, GroupKeys] | None = None


def read_compressed_tensors(section: dict[str, Any]) -> list[WeightFormat]:
    keys = read_keys(section, CompressedTensorsKeys)
    refuse(section, {"transform_config": [{}]}, "quantization_config.")
    blocks = []
    for group in (keys.config_groups or {}).values():
        if (weights := group.weights) is None:
            continue
        if (weights.type, weights.num_bits, weights.symmetric) != ("float", 8, True):
            raise unknown_method(
                f"compressed-tensors {'' if weights.symmetric else 'asymmetric '}{weights.type}{weights.num_bits}"
            )
        if (stored := group.format or keys.format) not in (None, "float-quantized", "naive-quantized"):
            raise unknown_method(f"compressed-tensors in the format {stored}")
        if weights.block_structure:
            blocks.append(weights.block_structure)
        elif weights.group_size and weights.group_size > 0:
            blocks.append((1, weights.group_size))
    return [Fp8("compressed-tensors", tuple(blocks))]
