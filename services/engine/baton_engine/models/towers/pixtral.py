"""Mistral 3's tower: Pixtral on a whole picture of any shape, whose patches are then merged and projected."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta, Struct, structs
from torch import Tensor, nn
from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector
from transformers.models.pixtral.configuration_pixtral import PixtralVisionConfig
from transformers.models.pixtral.modeling_pixtral import PixtralVisionModel

from baton_engine.models.config import ConfigError, Count, Positive, read_keys
from baton_engine.models.towers.configs import tower_config
from baton_engine.models.towers.tower import Tower, Unit
from baton_engine.models.towers.units import blank_picture, read_whole_patches
from baton_engine.models.weight_spec import WeightSpec
from baton_engine.sizes import ceil_div


class ProjectorKeys(Struct):
    """At the top of a config.json."""

    spatial_merge_size: Count = 2
    multimodal_projector_bias: bool = False
    projector_hidden_act: str = "gelu"
    vision_feature_layer: Annotated[int, Meta(ge=-1, le=-1)] = -1  # only the last layer is implemented


class NativeVisionKeys(Struct, forbid_unknown_fields=True):
    """`vision_encoder` of a params.json. The defaults are Pixtral 12B's, which has no norm and merges no patches."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    image_size: Count
    patch_size: Count
    num_channels: Count = 3
    rope_theta: Positive = 1e4
    spatial_merge_size: Count = 1
    mm_projector_id: Literal["", "patch_merge"] = ""
    add_pre_mm_projector_layer_norm: bool = False
    adapter_bias: bool = True
    hidden_act: str = "silu"  # Only an mmproj file states it.
    # These are for the processor.
    max_image_size: Count | None = None
    image_token_id: int | None = None
    image_break_token_id: int | None = None
    image_end_token_id: int | None = None


class PixtralTower(Tower):
    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        section, native = config["vision_config"], None
        if "image_token_id" in section and "model_type" not in section:  # It comes from params.json or GGUF.
            native = read_keys(section, NativeVisionKeys)
            if native.spatial_merge_size > 1 and not native.mm_projector_id:
                raise ConfigError("vision_encoder has a spatial_merge_size, but no mm_projector_id to merge patches")
            config = config | {"vision_config": section | {"hidden_act": native.hidden_act}}
            keys = ProjectorKeys(native.spatial_merge_size, native.adapter_bias)
        else:
            keys = read_keys(config, ProjectorKeys)
        self._config = vision = tower_config(PixtralVisionConfig, config, "vision_config")
        self._step = vision.patch_size * keys.spatial_merge_size
        self.vision_tower = PixtralVisionModel(vision)
        self._rebuild_rotary(self.vision_tower, vision)

        text_keys = config.get("text_config") or {}
        eps = text_keys.get("rms_norm_eps", 1e-5 if text_keys.get("model_type") == "ministral3" else 1e-6)
        text = SimpleNamespace(hidden_size=hidden_size, rms_norm_eps=eps)
        projector: Any = Mistral3MultiModalProjector(
            SimpleNamespace(vision_config=vision, text_config=text, **structs.asdict(keys))
        )
        if native and not native.add_pre_mm_projector_layer_norm:
            projector.norm = nn.Identity()
        if native and not native.mm_projector_id:
            projector.patch_merger.merging_layer = nn.Identity()
        self.multi_modal_projector = projector

    def weights(self) -> tuple[WeightSpec, ...]:
        """The native layout stores the rows of q and k in another order, as it does the decoder's."""
        size = self._config.head_dim
        return tuple(
            replace(each, head_size=size, rotary_size=size) if each.role.endswith(("q_proj", "k_proj")) else each
            for each in super().weights()
        )

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        """transformers' own `forward` would build a mask of patches x patches, only to keep several pictures apart."""
        pixels, tower = read_whole_patches(tensors, options, self._step).to(self.dtype), self.vision_tower
        grid = tower.patch_conv(pixels.permute(2, 0, 1)[None])[0]  # [width of the tower, rows, columns]
        states = tower.ln_pre(grid.flatten(1).T[None])
        positions = torch.cartesian_prod(*(torch.arange(size, device=grid.device) for size in grid.shape[1:]))
        states = tower.transformer(states, position_embeddings=tower.rotary_emb(states, positions)).last_hidden_state
        rows: Tensor = self.multi_modal_projector(states[0], [pixels.shape[:2]])
        return rows

    def largest_unit(self, context: int) -> Unit:
        side = ceil_div(self._config.image_size, self._step) * self._step
        return blank_picture(side, side)
