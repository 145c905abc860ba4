"""ModernBERT: norms before each sublayer, rotary positions, a gated MLP, and a window in two layers of three."""

from typing import Any, Literal

from msgspec import field

from baton_engine.models.config import Count, LayerCount, Positive, activation, read_config
from baton_engine.models.families.bert import encoder_layouts
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import LlamaKeys
from baton_engine.models.families.rotary import Theta, read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec, DenseSpec, EncoderSpec, HeadNormSpec, PoolingSpec
from baton_engine.models.weight_spec import NormSpec

NAMES = {
    "embed": "embeddings.tok_embeddings",
    "embed_norm": "embeddings.norm",
    "attention_norm": "layers.{}.attn_norm",
    **dict.fromkeys("qkv", "layers.{}.attn.Wqkv"),
    "out": "layers.{}.attn.Wo",
    "mlp_norm": "layers.{}.mlp_norm",
    **dict.fromkeys(("gate", "up"), "layers.{}.mlp.Wi"),
    "down": "layers.{}.mlp.Wo",
    "final_norm": "final_norm",
}


class ModernBertKeys(LlamaKeys):
    vocab_size: Count = 50368
    hidden_size: Count = 768
    intermediate_size: Count = 1152
    num_hidden_layers: LayerCount = 22
    num_attention_heads: Count = 12
    hidden_act: str = field(default="gelu", name="hidden_activation")
    max_position_embeddings: Count = 8192
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    global_attn_every_n_layers: Count = 3
    local_attention: Count = 128  # both sides together
    global_rope_theta: Theta = 160000.0
    local_rope_theta: Theta | None = 10000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        theta = (self.local_rope_theta if sliding else None) or self.global_rope_theta
        keys = self.for_layer_type(sliding, theta)
        keys.rope_scaling = self.rope_scaling  # Unlike Gemma's, it applies to every layer.
        return read_rotary(keys, head_size, rope_theta=theta)


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, ModernBertKeys)
    hidden, norm = keys.hidden_size, NormSpec(keys.norm_eps, centered=True, bias=keys.norm_bias)
    layers = keys.sliding_layers(lambda layer: layer % keys.global_attn_every_n_layers != 0)
    attentions = [
        keys.attention(sliding, bidirectional=True, window=keys.local_attention // 2 if sliding else 0)
        for sliding in layers
    ]
    kind = activation("classifier_activation", keys.classifier_activation)
    steps = DenseSpec("pooler", hidden, hidden, keys.classifier_bias, kind), HeadNormSpec("pooler_norm", hidden, norm)
    head = PoolingSpec((keys.classifier_pooling,), steps)
    return keys.decoder(attentions, norm=norm, tied=True, encoder=EncoderSpec(norms_the_sum=False), pooling=head)


LAYOUTS = encoder_layouts(NAMES, "model.", pooler="head.dense", pooler_norm="head.norm", classifier="classifier")
MODERNBERT = Family("ModernBERT", translate, LAYOUTS)
