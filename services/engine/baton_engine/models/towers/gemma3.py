"""Gemma 3's tower: SigLIP on a square picture, whose patches are then averaged in squares and projected."""

from math import isqrt
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.siglip.configuration_siglip import SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipVisionModel

from baton_engine.models.config import ConfigError
from baton_engine.models.towers.configs import tower_config
from baton_engine.models.towers.tower import Tower, Unit
from baton_engine.models.towers.units import blank_picture, read_pixels


class Gemma3Tower(Tower):
    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        vision, rows = tower_config(SiglipVisionConfig, config, "vision_config"), config.get("mm_tokens_per_image", 256)
        self._side, patches = vision.image_size, vision.image_size // vision.patch_size
        if isqrt(rows) ** 2 != rows or patches % isqrt(rows):
            raise ConfigError(f"mm_tokens_per_image is {rows}, which is no square that divides {patches}² patches")
        text = SimpleNamespace(hidden_size=hidden_size)
        self.vision_tower = SiglipVisionModel(vision)
        self.multi_modal_projector = Gemma3MultiModalProjector(
            SimpleNamespace(vision_config=vision, text_config=text, mm_tokens_per_image=rows)
        )
        self.vision_tower.embeddings.position_ids = torch.arange(patches**2, device="cpu")[None]  # in no checkpoint

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        pixels = read_pixels(tensors, options, self._side, self._side).permute(2, 0, 1)
        rows: Tensor = self.multi_modal_projector(self.vision_tower(pixels[None]).last_hidden_state)[0]
        return rows

    def largest_unit(self, context: int) -> Unit:
        return blank_picture(self._side, self._side)
