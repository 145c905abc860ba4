"""Llama 3.2 Vision's tower, which reads a picture's tiles together."""

from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn
from transformers.models.mllama.configuration_mllama import MllamaVisionConfig
from transformers.models.mllama.modeling_mllama import MllamaVisionModel

from baton_engine.models.config import ConfigError
from baton_engine.models.towers.configs import tower_config
from baton_engine.models.towers.tower import Tower, Unit
from baton_engine.models.towers.units import blank_picture, malformed, read_options, read_pixels


class Canvas(Struct):
    aspect_ratio_id: int


class MllamaTower(Tower):
    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        self._config = vision = tower_config(MllamaVisionConfig, config, "vision_config")
        tapped = vision.intermediate_layers_indices
        if (
            max(tapped) >= vision.num_hidden_layers
            or vision.vision_output_dim != (len(tapped) + 1) * vision.hidden_size
        ):
            raise ConfigError("vision_config.intermediate_layers_indices does not fit its layers and vision_output_dim")
        self.vision_model = MllamaVisionModel(vision)
        self.multi_modal_projector = nn.Linear(vision.vision_output_dim, hidden_size)
        self.cross_keys = vision.max_num_tiles * self.vision_model.num_patches

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        """The real tiles' rows, then the padding's. Real tiles attend to the padding, so it cannot be left out."""
        side, most = self._config.image_size, self._config.max_num_tiles
        tiles, ratio = read_pixels(tensors, options, None, side, side), read_options(options, Canvas).aspect_ratio_id
        if len(tiles) > most or not 0 < ratio <= self._config.max_aspect_ratio_id:
            raise malformed(f"there is no canvas of {len(tiles)} tiles with the aspect_ratio_id {ratio}")
        canvas = tiles.new_zeros(1, 1, most, 3, side, side, dtype=self.dtype)
        canvas[0, 0, : len(tiles)] = tiles.permute(0, 3, 1, 2)
        is_real = torch.arange(most, device=tiles.device) < len(tiles)
        ratios = torch.tensor([[ratio]], device=tiles.device)
        states = self.vision_model(canvas, ratios, is_real.view(1, 1, most)).last_hidden_state
        rows: Tensor = self.multi_modal_projector(states.flatten(0, 3))
        return rows

    def largest_unit(self, context: int) -> Unit:
        return blank_picture(1, self._config.image_size, self._config.image_size, aspect_ratio_id=1)
