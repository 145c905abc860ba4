"""Gemma 4. Its full-attention layers have larger heads. The small models (E2B and E4B) add per-layer inputs and layers
that read an earlier layer's KV, and 26B-A4B adds experts.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from baton_engine.models.config import ConfigError, Count, LayerCount, Size, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.gemma import GemmaKeys
from baton_engine.models.families.gemma4_experts import expert_layouts, with_experts_beside
from baton_engine.models.families.llama import LAYER, WITH_POST_NORMS, text_layouts
from baton_engine.models.families.nested import as_in_memory, as_published, in_text_config
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.layout import Layout
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec, PerLayerInputSpec, SublayerSpec
from baton_engine.models.towers.tower import Tower
from baton_engine.models.weight_spec import NormSpec

LAYOUT = replace(
    WITH_POST_NORMS.with_names(
        layer_scalar=LAYER + "layer_scalar",
        per_layer_embed="model.embed_tokens_per_layer",
        per_layer_embed_projection="model.per_layer_model_projection",
        per_layer_embed_norm="model.per_layer_projection_norm",
        per_layer_gate=LAYER + "per_layer_input_gate",
        per_layer_out=LAYER + "per_layer_projection",
        per_layer_post_norm=LAYER + "post_per_layer_input_norm",
    ),
    unused=r"\.self_attn\.(k_proj|v_proj|k_norm)\.",  # published for the layers that read another's KV, too
)
FULL_ATTENTION_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}

LayerIndex = Annotated[str, Meta(pattern=r"^[0-9]{1,4}$")]


class LayerKeys(Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Keys(GemmaKeys):
    vocab_size: Count = 262144
    num_hidden_layers: LayerCount = 30
    sliding_window: int | None = 512
    pad_token_id: Size | None = 0
    use_bidirectional_attention: Literal["vision"] | None = None  # among a picture's tokens, in the sliding layers
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Size = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Size | None = 256
    vocab_size_per_layer_input: Size | None = 262144
    # Published configs have the first two, and transformers saves the third in their place.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[LayerIndex, LayerKeys] | None = None

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        keys = self.for_layer_type(sliding)
        if sliding or keys.rope_parameters:
            return read_rotary(keys, head_size, partial_rotary_factor=1)
        return read_rotary(keys, head_size, **FULL_ATTENTION_ROPE)

    def layer_attention(self, layer: int, sliding: bool, kv_source: int | None) -> AttentionSpec:
        own = LayerKeys()
        if self.per_layer_config is not None:
            own = {int(index): keys for index, keys in self.per_layer_config.items()}.get(layer, own)
        elif not sliding:
            own = LayerKeys(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        keys = structs.replace(
            self,
            head_dim=own.head_dim or self.head_dim,
            num_key_value_heads=own.num_key_value_heads or self.num_key_value_heads,
        )
        from_keys = self.attention_k_eq_v and not sliding
        return keys.attention(
            sliding,
            scale=1.0,
            qk_norm="head",
            value_norm=True,
            values_from_keys=from_keys,
            kv_source=kv_source,
            bidirectional_pictures=sliding and self.use_bidirectional_attention == "vision",
        )


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Gemma4Keys)
    attentions, mlp, per_layer_input = _attentions(keys), keys.mlp(), None
    if size := keys.hidden_size_per_layer_input:
        vocab_size = keys.vocab_size_per_layer_input or keys.vocab_size
        per_layer_input = PerLayerInputSpec(size, vocab_size, keys.pad_token_id or 0, mlp.activation)

    def layer(attention: AttentionSpec) -> tuple[SublayerSpec, ...]:
        is_wide = keys.use_double_wide_mlp and attention.kv_source is not None
        own_mlp = replace(mlp, width=2 * mlp.width) if is_wide else mlp
        return (attention, own_mlp, per_layer_input) if per_layer_input else (attention, own_mlp)

    spec = keys.gemma(attentions, NormSpec(keys.rms_norm_eps))
    return replace(spec, layers=tuple(map(layer, attentions)), per_layer_input=per_layer_input, layer_scalars=True)


def translate_with_any_experts(config: dict[str, Any]) -> DecoderSpec:
    """The dense models' configs have the experts' keys too, and transformers reads them only with the switch on."""
    dense = translate(config | dict.fromkeys(("enable_moe_block", "num_experts", "top_k_experts")))
    return with_experts_beside(dense, config) if config.get("enable_moe_block") else dense


def _attentions(keys: Gemma4Keys) -> list[AttentionSpec]:
    """Each of the last `num_kv_shared_layers` reads the KV of the last layer of its type that has any."""
    layers = keys.sliding_layers(lambda layer: (layer + 1) % 6 != 0)
    layers[-1] = False  # whatever the config says
    first_shared = max(len(layers) - keys.num_kv_shared_layers, 0)
    source_by_type = {sliding: layer for layer, sliding in enumerate(layers[:first_shared])}
    if set(layers) != source_by_type.keys():
        raise ConfigError("num_kv_shared_layers leaves a type of layer with no KV to read")
    attentions = []
    for layer, sliding in enumerate(layers):
        source = source_by_type[sliding] if layer >= first_shared else None
        attentions.append(keys.layer_attention(layer, sliding, source))
        own, read = attentions[-1], attentions[-1 if source is None else source]
        if (own.kv_heads, own.head_size) != (read.kv_heads, read.head_size):
            raise ConfigError(f"per_layer_config gives layer {layer} other heads than the layer whose KV it reads")
    return attentions


def tower() -> type[Tower]:
    from baton_engine.models.towers.gemma4 import Gemma4Tower

    return Gemma4Tower


def unified_tower() -> type[Tower]:
    from baton_engine.models.towers.gemma4 import Gemma4UnifiedTower

    return Gemma4UnifiedTower


def _wrapped(layout: Layout) -> list[Layout]:
    return [*text_layouts(layout), as_in_memory(layout), as_published(layout)]


LAYOUTS = [each for layout in expert_layouts(LAYOUT) for each in _wrapped(layout)]
GEMMA4 = Family("Gemma 4", in_text_config(translate_with_any_experts), LAYOUTS, tower)
UNIFIED_DEFAULTS = {
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
    "use_bidirectional_attention": "vision",
}
UNIFIED_PUBLISHED_NAMES = {
    "embed_vision.p": "vision_embedder.p",  # patch_... and pos_...
    "embed_vision.multimodal_embedder.": "embed_vision.",
}
GEMMA4_UNIFIED = Family(
    "Gemma 4 12B",
    in_text_config(translate, **UNIFIED_DEFAULTS),
    [*_wrapped(LAYOUT), replace(as_in_memory(LAYOUT), tower_renames=UNIFIED_PUBLISHED_NAMES)],
    unified_tower,
)
