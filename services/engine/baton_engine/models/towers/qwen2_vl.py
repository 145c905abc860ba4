"""The towers of Qwen2-VL and Qwen2.5-VL, which read a whole picture of any shape."""

from math import isqrt
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLVisionConfig
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

from baton_engine.models.config import ConfigError
from baton_engine.models.towers.configs import tower_config
from baton_engine.models.towers.tower import Tower, Unit
from baton_engine.models.towers.units import blank_picture, read_whole_patches

PUBLISHED_MAX_ROWS = 16384  # what the published checkpoints' max_pixels comes to


class Qwen2VlTower(Tower):
    config_class: Any = Qwen2VLVisionConfig
    model_class: Any = Qwen2VisionTransformerPretrainedModel
    width_key = "hidden_size"  # the key of the config that gives the width of the output

    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        self._config = vision = tower_config(self.config_class, config, "vision_config")
        if (width := getattr(vision, self.width_key)) != hidden_size:
            raise ConfigError(
                f"vision_config.{self.width_key} is {width}, but the decoder's hidden_size is {hidden_size}"
            )
        self._step = vision.patch_size * vision.spatial_merge_size
        self.visual = self.model_class(vision)
        self._rebuild_rotary(self.visual, vision)

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        rows: Tensor = self._run(tensors, options).pooler_output
        return rows

    def _run(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Any:
        pixels = read_whole_patches(tensors, options, self._step).to(self.dtype)
        (height, width, _), step = pixels.shape, self._step
        patch, merged = self._config.patch_size, self._config.spatial_merge_size
        # The patches that will be merged follow each other. A still picture fills every frame of a patch.
        patches = pixels.reshape(height // step, merged, patch, width // step, merged, patch, 3, 1)
        patches = patches.permute(0, 3, 1, 4, 6, 7, 2, 5).flatten(0, 3)
        patches = patches.expand(-1, -1, self._config.temporal_patch_size, -1, -1).flatten(1)
        grid = torch.tensor([[1, height // patch, width // patch]], device=pixels.device)
        return self.visual(patches, grid)

    def largest_unit(self, context: int) -> Unit:
        side = self._step * (isqrt(min(context, PUBLISHED_MAX_ROWS) - 1) + 1)
        return blank_picture(side, side)


class Qwen25VlTower(Qwen2VlTower):
    config_class = Qwen2_5_VLVisionConfig
    model_class = Qwen2_5_VisionTransformerPretrainedModel
    width_key = "out_hidden_size"
