"""OLMo 2 and 3: the norms follow the sublayers, and q and k are each normalised across all heads at once."""

from typing import Any

from baton_engine.models.config import Count, Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import WITH_POST_NORMS, LlamaKeys, text_layouts
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.weight_spec import NormSpec


class Olmo2Keys(LlamaKeys):
    vocab_size: Count = 50304
    rms_norm_eps: Positive = 1e-5

    def olmo(self, sliding_layers: list[bool]) -> DecoderSpec:
        attentions = [self.attention(sliding, qk_norm="whole") for sliding in sliding_layers]
        return self.decoder(attentions, pre_norm=False, post_norm=NormSpec(self.rms_norm_eps))


class Olmo3Keys(Olmo2Keys):
    sliding_window: int | None = 4096

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(self.for_layer_type(sliding), head_size, rope_theta=5e5)


def translate_olmo2(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Olmo2Keys)
    return keys.olmo([False] * keys.num_hidden_layers)


def translate_olmo3(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Olmo3Keys)
    return keys.olmo(keys.sliding_layers(lambda layer: (layer + 1) % 4 != 0))


OLMO2 = Family("OLMo 2", translate_olmo2, text_layouts(WITH_POST_NORMS))
OLMO3 = Family("OLMo 3", translate_olmo3, text_layouts(WITH_POST_NORMS))
