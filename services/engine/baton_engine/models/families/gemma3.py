"""Gemma 3: norms that multiply by 1 + w, also on q and k, and a rotary base of their own for the windowed layers."""

from dataclasses import replace
from typing import Any

from baton_engine.models.config import Count, Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.gemma import GemmaKeys
from baton_engine.models.families.llama import WITH_POST_NORMS, text_layouts
from baton_engine.models.families.nested import as_in_memory, as_published, in_text_config
from baton_engine.models.families.rotary import Theta, read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import Tower
from baton_engine.models.weight_spec import NormSpec

WRAPPED = [as_published(WITH_POST_NORMS), as_in_memory(WITH_POST_NORMS)]
# Until version 5, transformers held SigLIP one level deeper, and the published checkpoints still do.
NESTED_SIGLIP = {"vision_tower.": "vision_tower.vision_model."}
LAYOUTS = [*text_layouts(WITH_POST_NORMS), *(replace(each, tower_renames=NESTED_SIGLIP) for each in WRAPPED), *WRAPPED]


class Gemma3Keys(GemmaKeys):
    vocab_size: Count = 262208
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6  # the last layer of each run of this many has no window
    rope_local_base_freq: Theta = 1e4
    use_bidirectional_attention: bool | None = None  # EmbeddingGemma

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(self.for_layer_type(sliding, self.rope_local_base_freq), head_size, rope_theta=1e6)


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Gemma3Keys)
    layers = keys.sliding_layers(lambda layer: (layer + 1) % keys.sliding_window_pattern != 0)
    scale = keys.query_pre_attn_scalar**-0.5
    attentions = [
        keys.attention(sliding, scale=scale, qk_norm="head", bidirectional_pictures=True) for sliding in layers
    ]
    if keys.use_bidirectional_attention:  # The window is then shared between the two sides.
        attentions = [replace(each, bidirectional=True, window=each.window // 2) for each in attentions]
    return keys.gemma(attentions, NormSpec(keys.rms_norm_eps, weight_offset=1.0))


def tower() -> type[Tower]:
    from baton_engine.models.towers.gemma3 import Gemma3Tower

    return Gemma3Tower


GEMMA3 = Family("Gemma 3", in_text_config(translate), LAYOUTS, tower, overflows_float16=True)
