"""What all Gemmas have: scaled embeddings, norms on both sides of each sublayer, and windows in most layers."""

from collections.abc import Iterable

from msgspec import field

from baton_engine.models.config import Count, LayerCount, NonNegative
from baton_engine.models.families.llama import LlamaKeys
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec
from baton_engine.models.weight_spec import NormSpec


class GemmaKeys(LlamaKeys):
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_act: str = field(default="gelu_pytorch_tanh", name="hidden_activation")
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    sliding_window: int | None = 4096
    final_logit_softcapping: NonNegative | None = None

    def gemma(self, attentions: Iterable[AttentionSpec], norm: NormSpec) -> DecoderSpec:
        return self.decoder(
            attentions,
            max_positions=self.max_position_embeddings,  # Gemma's configs state the context after any scaling.
            norm=norm,
            post_norm=norm,
            embedding_scale=self.hidden_size**0.5,
            rounds_embedding_scale=True,
            logit_soft_cap=self.final_logit_softcapping or 0.0,
        )
