"""BERT, and the encoders that differ from it in little but their names: DistilBERT, RoBERTa, XLM-R and MPNet."""

from dataclasses import replace
from typing import Any, Literal

from msgspec import Struct, field

from baton_engine.models.config import (
    ConfigError,
    Count,
    LayerCount,
    Positive,
    Size,
    activation,
    quotient,
    read_config,
)
from baton_engine.models.families.family import Family
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec, DenseSpec, EncoderSpec, PoolingSpec
from baton_engine.models.sublayer_spec import AttentionSpec, MlpSpec
from baton_engine.models.weight_spec import NormSpec

LAYER = "encoder.layer.{}."
EMBEDDINGS = {
    "embed": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "embed_norm": "embeddings.LayerNorm",
}
BERT_NAMES = EMBEDDINGS | {
    "q": LAYER + "attention.self.query",
    "k": LAYER + "attention.self.key",
    "v": LAYER + "attention.self.value",
    "out": LAYER + "attention.output.dense",
    "attention_post_norm": LAYER + "attention.output.LayerNorm",
    "up": LAYER + "intermediate.dense",
    "down": LAYER + "output.dense",
    "mlp_post_norm": LAYER + "output.LayerNorm",
    "pooler": "pooler.dense",
}
MPNET_NAMES = BERT_NAMES | {
    **{role: f"{LAYER}attention.attn.{role}" for role in "qkv"},
    "out": LAYER + "attention.attn.o",
    "attention_post_norm": LAYER + "attention.LayerNorm",
    "distance_bias": "encoder.relative_attention_bias",
}
DISTILBERT_NAMES = EMBEDDINGS | {
    **{role: f"transformer.layer.{{}}.attention.{role}_lin" for role in ("q", "k", "v", "out")},
    "attention_post_norm": "transformer.layer.{}.sa_layer_norm",
    "up": "transformer.layer.{}.ffn.lin1",
    "down": "transformer.layer.{}.ffn.lin2",
    "mlp_post_norm": "transformer.layer.{}.output_layer_norm",
}
ROBERTA_HEAD = {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}


def encoder_layouts(names: dict[str, str], *prefixes: str, **head: str) -> list[Layout]:
    """As the encoder is saved by itself, and as it is saved inside a class with a head."""
    bare = Layout("Hugging Face", names, unused=r"embeddings\.(position|token_type)_ids$|\.inv_freq$")
    return [bare.with_prefix("", prefix).with_names(**head) for prefix in ("", *prefixes)]


class BertKeys(Struct):
    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Count = 12
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    max_position_embeddings: Count = 512
    type_vocab_size: Size = 2
    position_embedding_type: Literal["absolute"] | None = None
    is_decoder: Literal[False] | None = None

    def attention(self, **changes: Any) -> AttentionSpec:
        heads = self.num_attention_heads
        size = quotient("hidden_size", self.hidden_size, "num_attention_heads", heads)
        spec = AttentionSpec(heads, heads, size, size**-0.5, qkv_bias=True, out_bias=True, bidirectional=True)
        return replace(spec, **changes)

    def mlp(self, **changes: Any) -> MlpSpec:
        spec = MlpSpec(self.intermediate_size, activation("hidden_act", self.hidden_act), gated=False, bias=True)
        return replace(spec, **changes)

    def encoder(
        self,
        attention: AttentionSpec,
        mlp: MlpSpec,
        position_offset: int = 0,
        pooler_activation: Literal["tanh", "relu"] = "tanh",
    ) -> DecoderSpec:
        if position_offset >= self.max_position_embeddings:
            raise ConfigError("pad_token_id leaves no room in max_position_embeddings")
        hidden, norm = self.hidden_size, NormSpec(self.layer_norm_eps, centered=True, bias=True)
        return DecoderSpec(
            vocab_size=self.vocab_size,
            hidden_size=hidden,
            max_positions=self.max_position_embeddings - position_offset,
            norm=norm,
            layers=((attention, mlp),) * self.num_hidden_layers,
            tied=True,
            learned_positions=attention.rotary is None,
            pre_norm=False,
            post_norm=norm,
            encoder=EncoderSpec(norms_the_sum=True, token_types=self.type_vocab_size, position_offset=position_offset),
            pooling=PoolingSpec(("cls",), (DenseSpec("pooler", hidden, hidden, True, pooler_activation),)),
        )


class DistilBertKeys(BertKeys):
    hidden_size: Count = field(default=768, name="dim")
    intermediate_size: Count = field(default=3072, name="hidden_dim")
    num_hidden_layers: LayerCount = field(default=6, name="n_layers")
    num_attention_heads: Count = field(default=12, name="n_heads")
    hidden_act: str = field(default="gelu", name="activation")


class RobertaKeys(BertKeys):
    vocab_size: Count = 50265
    pad_token_id: Size = 1


class MpnetKeys(BertKeys):
    vocab_size: Count = 30527
    relative_attention_num_buckets: Literal[32] = 32


def translate_bert(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, BertKeys)
    return keys.encoder(keys.attention(), keys.mlp())


def translate_distilbert(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config | {"type_vocab_size": 0, "layer_norm_eps": 1e-12}, DistilBertKeys)
    return keys.encoder(keys.attention(), keys.mlp(), pooler_activation="relu")


def translate_roberta(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, RobertaKeys)
    return keys.encoder(keys.attention(), keys.mlp(), position_offset=keys.pad_token_id + 1)


def translate_mpnet(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config | {"type_vocab_size": 0}, MpnetKeys)
    return keys.encoder(keys.attention(distance_bias=True), keys.mlp(), position_offset=2)


BERT = Family("BERT", translate_bert, encoder_layouts(BERT_NAMES, "bert.", classifier="classifier"))
DISTILBERT = Family(
    "DistilBERT",
    translate_distilbert,
    encoder_layouts(DISTILBERT_NAMES, "distilbert.", pooler="pre_classifier", classifier="classifier"),
)
ROBERTA = Family("RoBERTa and XLM-R", translate_roberta, encoder_layouts(BERT_NAMES, "roberta.", **ROBERTA_HEAD))
MPNET = Family("MPNet", translate_mpnet, encoder_layouts(MPNET_NAMES, "mpnet.", **ROBERTA_HEAD))
