"""Starts a real engine on random weights of a published model's shape, with no download and no file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from baton_engine import startup
from baton_engine.core import EngineCore
from baton_engine.kernels.weight import Encoding, Weight
from baton_engine.loading import load
from baton_engine.loading.weights import CheckpointWeights
from baton_engine.models.weight_spec import WeightSpec
from baton_engine.sizes import ceil_div
from baton_shared.messages.engine import EngineInfo
from baton_shared.model.folder import open_model
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings

QWEN3_8B = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
QWEN3_30B = QWEN3_8B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN35_9B = QWEN3_8B | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 248320,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
TINY = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "vocab_size": 320, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
TINY |= {"num_hidden_layers": 2, "full_attention_interval": 2, "max_position_embeddings": 128}


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]
    form: str  # of the projections: bfloat16, fp8 with a scale for each row, or int4 as AWQ stores it
    layer_bytes: float

    def with_layers(self, layers: int) -> dict[str, Any]:
        return self.config | {"num_hidden_layers": layers}

    def tiny(self) -> dict[str, Any]:
        return {key: TINY.get(key, value) for key, value in self.config.items()}


SHAPES = {
    "8b": Shape(QWEN3_8B, "bfloat16", 390e6),
    "8b-fp8": Shape(QWEN3_8B, "fp8", 200e6),
    "8b-int4": Shape(QWEN3_8B, "int4", 105e6),
    "30b-a3b": Shape(QWEN3_30B, "bfloat16", 1250e6),
    "qwen3.5-9b": Shape(QWEN35_9B, "bfloat16", 440e6),
}


@dataclass
class Cost:
    """What one token needs of the weights. It uses only some of the experts, and one row of the embedding."""

    bytes: float = 0
    weights: float = 0  # without the head, which a prompt's tokens skip


def random_weight(outputs: int, inputs: int, form: str, device: torch.device) -> Weight:
    """Its products with unit inputs have a spread near 0.5."""
    spread = 0.5 * inputs**-0.5
    if form == "int4":
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=device)
        scales = torch.full((outputs, ceil_div(inputs, 128)), spread / 4.6, dtype=torch.float16, device=device)
        sizes = {"group_size": 128, "subgroup_size": 128, "encoded_inputs": inputs}
        return Weight(codes, scales=scales, encoding=Encoding(4), offsets=scales * 7.5, **sizes)
    values = torch.randn(outputs, inputs, dtype=torch.bfloat16, device=device)
    if form == "fp8":
        return Weight(values.to(torch.float8_e4m3fn), None, torch.full((outputs, 1), spread, device=device), inputs)
    return Weight(values.mul_(spread))


class DeviceWeights(CheckpointWeights):
    """Makes the matrices on the device. The host would take a minute to draw so many numbers."""

    def __init__(self, *arguments: Any, form: str, device: torch.device, top_k: int, cost: Cost, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._form, self._device, self._top_k, self._cost = form, device, top_k, cost

    def matrix(self, weight_spec: WeightSpec, share: float = 1) -> Weight:
        form = "bfloat16" if weight_spec.is_table or weight_spec.is_router else self._form
        weight = random_weight(*weight_spec.shape, form, self._device)
        if weight_spec.role == "embed":
            weight.values.mul_(2 * weight.inputs**0.5)  # Tokens then differ enough to choose different experts.
            return weight
        self._cost.bytes += share * weight.nbytes
        if not weight_spec.is_table:
            self._cost.weights += share * weight.outputs * weight.inputs
        return weight

    def expert_matrices(self, *weight_specs: WeightSpec) -> Iterator[list[Weight]]:
        experts = weight_specs[0].experts
        return ([self.matrix(each, self._top_k / experts) for each in weight_specs] for _ in range(experts))


@dataclass
class RandomEngine:
    core: EngineCore
    info: EngineInfo
    cost: Cost = field(default_factory=Cost)


def start(
    config: dict[str, Any], form: str, device: torch.device, devices: DeviceSettings, **settings: Any
) -> RandomEngine:
    cost, top_k = Cost(), config.get("num_experts_per_tok", 0)
    weights = partial(DeviceWeights, form=form, device=device, top_k=top_k, cost=cost)
    with TemporaryDirectory() as path, patch.object(load, "CheckpointWeights", weights):
        Path(path, "config.json").write_text(json.dumps(config))
        folder = open_model(ModelSettings(path, load_format="dummy"))
        engine_settings = EngineSettings(backend="triton", enable_prefix_caching=False, **settings)
        return RandomEngine(*startup.start_engine(folder, engine_settings, devices=devices), cost)
