"""SmolVLM's and Idefics3's tower: SigLIP on one tile, whose patches are then merged and projected."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers.models.idefics3.configuration_idefics3 import Idefics3VisionConfig
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from baton_engine.models.towers.configs import tower_config
from baton_engine.models.towers.tower import Tower, Unit
from baton_engine.models.towers.units import blank_picture, malformed, read_pixels


class Idefics3Tower(Tower):
    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        self._config = vision = tower_config(Idefics3VisionConfig, config, "vision_config")
        self._merged, text = config.get("scale_factor", 2), SimpleNamespace(hidden_size=hidden_size)
        self.vision_model = Idefics3VisionTransformer(vision)
        self.connector = Idefics3Connector(
            SimpleNamespace(vision_config=vision, text_config=text, scale_factor=self._merged)
        )

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        pixels = read_pixels(tensors, options, None, None)
        height, width, _ = pixels.shape
        patches = width // self._config.patch_size
        if height != width or not patches or patches % self._merged:
            raise malformed(f"a tile of {width} x {height} is no square of whole merged patches")
        states = self.vision_model(pixels.permute(2, 0, 1)[None].to(self.dtype)).last_hidden_state
        rows: Tensor = self.connector(states)[0]
        return rows

    def largest_unit(self, context: int) -> Unit:
        return blank_picture(self._config.image_size, self._config.image_size)
