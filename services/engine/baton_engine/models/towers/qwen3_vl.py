"""Qwen3-VL's tower. It is fed as Qwen2-VL's is, and also gives the output of some inner layers (DeepStack)."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from baton_engine.models.config import ConfigError
from baton_engine.models.towers.qwen2_vl import Qwen2VlTower


class Qwen3VlTower(Qwen2VlTower):
    config_class, model_class, width_key = Qwen3VLVisionConfig, Qwen3VLVisionModel, "out_hidden_size"

    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        tapped = self._config.deepstack_visual_indexes
        if len(set(tapped).intersection(range(self._config.depth))) != len(tapped):
            raise ConfigError("vision_config.deepstack_visual_indexes must name different layers of the tower")
        self.output_width = hidden_size * (1 + len(tapped))

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        output = self._run(tensors, options)
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)


class Qwen35Tower(Qwen3VlTower):
    """Qwen3.5 has the same tower without DeepStack, whatever its config says."""

    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        vision: dict[str, Any] = (config.get("vision_config") or {}) | {"deepstack_visual_indexes": []}
        super().__init__(config | {"vision_config": vision}, hidden_size)
