"""Gemma 4's towers, which read a whole picture of any shape as a list of patches, each with its column and row."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.models.gemma4.configuration_gemma4 import Gemma4VisionConfig
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel
from transformers.models.gemma4_unified.configuration_gemma4_unified import Gemma4UnifiedVisionConfig
from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

from baton_engine.models.towers.configs import tower_config
from baton_engine.models.towers.tower import Tower, Unit
from baton_engine.models.towers.units import blank_picture, malformed, read_whole_patches

LARGEST_GRID = (32, 35)  # the rows and columns of 1,120 tokens, the most that the processor gives a picture


class Gemma4Tower(Tower):
    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        self._config = vision = tower_config(Gemma4VisionConfig, config, "vision_config")
        self._step = vision.patch_size * vision.pooling_kernel_size
        self.vision_tower = Gemma4VisionModel(vision)
        self.embed_vision = Gemma4MultimodalEmbedder(vision, SimpleNamespace(hidden_size=hidden_size))
        self._rebuild_rotary(self.vision_tower.encoder, vision)

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        """transformers pads every picture to one number of patches and masks those, which changes nothing."""
        pixels = read_whole_patches(tensors, options, self._step)
        patches, positions = _patchify(pixels, self._config.patch_size, self._config.position_embedding_size)
        rows: Tensor = self.embed_vision(self.vision_tower(patches, positions).last_hidden_state)
        return rows

    def largest_unit(self, context: int) -> Unit:
        return _largest_picture(self._step, self._config.position_embedding_size // self._config.pooling_kernel_size)


class Gemma4UnifiedTower(Tower):
    """The 12B model has no vision layers: each token is a projection of one large patch."""

    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        self._config = vision = tower_config(Gemma4UnifiedVisionConfig, config, "vision_config")
        self.embed_vision = Gemma4UnifiedVisionEmbedder(vision, SimpleNamespace(hidden_size=hidden_size))

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        side = self._config.model_patch_size
        patches, positions = _patchify(read_whole_patches(tensors, options, side), side, self._config.mm_posemb_size)
        rows: Tensor = self.embed_vision(patches, positions, return_dict=True).pooler_output[0]
        return rows

    def largest_unit(self, context: int) -> Unit:
        return _largest_picture(self._config.model_patch_size, self._config.mm_posemb_size)


def _patchify(pixels: Tensor, side: int, max_patches_a_side: int) -> tuple[Tensor, Tensor]:
    """The patches row by row, [1, patches, side * side * 3], and the column and row of each, [1, patches, 2]."""
    rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
    if max(rows, columns) > max_patches_a_side:
        raise malformed(f"it has {columns} x {rows} patches, and the tower has positions for {max_patches_a_side}")
    patches = pixels.reshape(rows, side, columns, side, 3).transpose(1, 2).reshape(1, rows * columns, -1)
    index = torch.arange(rows * columns, device=pixels.device)
    return patches, torch.stack([index % columns, index // columns], dim=1)[None]


def _largest_picture(step: int, max_tokens_a_side: int) -> Unit:
    return blank_picture(*(step * min(tokens, max_tokens_a_side) for tokens in LARGEST_GRID))
