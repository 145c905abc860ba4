"""Reads the config of compressed-tensors, which names a format for each group of modules."""

from typing import Any

from msgspec import Struct

from baton_engine.loading.formats.compressed_integers import CompressedIntegers
from baton_engine.loading.formats.fp8 import Fp8
from baton_engine.loading.formats.integers import BITS_IN_MEMORY, GroupSize, IntegerScheme
from baton_engine.loading.formats.interface import WeightFormat, unknown_method
from baton_engine.loading.formats.mxfp4 import Mxfp4
from baton_engine.loading.formats.nvfp4 import Nvfp4
from baton_engine.models.config import Count, read_keys

# The formats in which each type of weight may be stored.
STORAGE = {
    "int": ("pack-quantized", "int-quantized", "naive-quantized"),
    "float8": ("float-quantized", "naive-quantized"),
    "float4": ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


class WeightKeys(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: GroupSize | None = None
    block_structure: tuple[Count, Count] | None = None
    actorder: str | bool | None = None

    def kind(self) -> str:
        """Its key in `STORAGE`."""
        name = f"{self.type}{self.num_bits}"
        if self.type == "int" and self.num_bits in BITS_IN_MEMORY and not self.block_structure:
            return "int"
        if name in STORAGE and self.symmetric:
            return name
        blocks = " in blocks" if self.block_structure else ""
        raise unknown_method(f"compressed-tensors {'' if self.symmetric else 'asymmetric '}{name}{blocks}")


class GroupKeys(Struct):
    weights: WeightKeys | None = None
    format: str | None = None


class SparsityKeys(Struct):
    format: str = "dense"


class CompressedTensorsKeys(Struct):
    format: str | None = None
    config_groups: dict[str, GroupKeys] | None = None
    sparsity_config: SparsityKeys | None = None


def read_compressed_tensors(section: dict[str, Any]) -> list[WeightFormat]:
    keys = read_keys(section, CompressedTensorsKeys)
    if keys.sparsity_config and keys.sparsity_config.format != "dense":
        raise unknown_method(f"compressed-tensors in the format {keys.sparsity_config.format}")
    blocks, schemes = [], []
    for group in (keys.config_groups or {}).values():
        if (weights := group.weights) is None:
            continue
        kind, group_size = weights.kind(), max(weights.group_size or 0, 0)
        if (stored := group.format or keys.format) not in (None, "mixed-precision", *STORAGE[kind]):
            raise unknown_method(f"compressed-tensors {weights.type}{weights.num_bits} in the format {stored}")
        if kind == "int":
            act_order = group_size > 0 and weights.actorder in (True, "group", "dynamic")
            schemes.append(IntegerScheme(weights.num_bits, group_size, weights.symmetric, act_order))
        elif kind == "float8" and (weights.block_structure or group_size):
            blocks.append(weights.block_structure or (1, group_size))
    return [
        *([CompressedIntegers(tuple(dict.fromkeys(schemes)))] if schemes else []),
        Mxfp4("weight_packed", "weight_scale"),
        Nvfp4("weight_packed", "weight_global_scale", divides=True),
        Fp8("compressed-tensors", tuple(blocks)),  # It comes last, since it holds any weight that has a scale.
    ]
