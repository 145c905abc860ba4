"""What a decoder computes, and so which weights it needs. A family translates its config into these specs."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from baton_engine.cache_groups import CacheGroup, group_layers
from baton_engine.kernels.interface import Activation
from baton_engine.models.positions import DISTANCE_BUCKETS
from baton_engine.models.sublayer_spec import (
    AttentionSpec,
    CrossAttentionSpec,
    LatentAttentionSpec,
    PerLayerInputSpec,
    SublayerSpec,
)
from baton_engine.models.weight_spec import NormSpec, WeightSpec
from baton_shared.model.pooling import PoolingMode


@dataclass(frozen=True)
class EncoderSpec:
    """How BERT and its relatives differ from a decoder. Their embedding ends in a norm, which the first layer reads."""

    norms_the_sum: bool  # a sublayer f turns x into post_norm(x + f(x)), and there is no final norm
    token_types: int = 0
    position_offset: int = 0  # the row of the table of positions that the first token has


@dataclass(frozen=True)
class DenseSpec:
    """A linear layer of a pooling head."""

    role: str
    inputs: int
    outputs: int
    bias: bool = False
    activation: Activation | Literal["tanh"] | None = None
    residual: bool = False  # the input is added to the result, through a projection if their sizes differ
    is_stored: bool = True  # among the model's own tensors

    def weight_specs(self) -> list[WeightSpec]:
        weight = partial(WeightSpec, shape=(self.outputs, self.inputs), in_pooling_head=True)
        has_projection = self.residual and self.inputs != self.outputs
        return [weight(self.role, bias=self.bias), *([weight(f"{self.role}_residual")] if has_projection else [])]


@dataclass(frozen=True)
class HeadNormSpec:
    role: str
    outputs: int
    norm: NormSpec
    is_stored: bool = True

    def weight_specs(self) -> list[WeightSpec]:
        return [WeightSpec(self.role, (self.outputs,), self.norm.bias, norm=self.norm, in_pooling_head=True)]


@dataclass(frozen=True)
class PoolingSpec:
    """A head that gives one vector for a whole input: the modes' results end to end, taken through the steps."""

    modes: tuple[PoolingMode, ...]
    steps: tuple[DenseSpec | HeadNormSpec, ...] = ()
    reads_language_head: bool = False  # its one step is made from a few rows of that head


@dataclass(frozen=True)
class DecoderSpec:
    """Each sublayer f turns the residual stream x into x + update_scale * post_norm(f(pre_norm(x)))."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    norm: NormSpec  # every norm that has no spec of its own below
    layers: tuple[tuple[SublayerSpec, ...], ...]
    tied: bool  # the head is the embedding table

    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the type of the weights, as the model was trained
    embedding_norm: bool = False  # with no learned weight
    learned_positions: bool = False
    input_only_tokens: int = 0  # rows of the embedding table beyond the vocabulary
    per_layer_input: PerLayerInputSpec | None = None  # it is also a sublayer of every layer

    pre_norm: bool = True
    post_norm: NormSpec | None = None
    update_scale: float = 1.0
    parallel_sublayers: bool = False  # a layer's MLP does not see the update of the attention before it
    layer_scalars: bool = False  # each layer ends by multiplying the stream by a learned number

    final_norm: NormSpec | None = None  # where it differs from `norm`
    logit_scale: float = 1.0
    logit_soft_cap: float = 0.0  # applied after `logit_scale`; 0 is none

    encoder: EncoderSpec | None = None
    pooling: PoolingSpec | None = None  # in place of the language head

    prediction_layers: int = 0  # the layers after the last one, which only draft tokens and are not loaded
    tower_weights: tuple[WeightSpec, ...] = ()

    @property
    def norms_the_sum(self) -> bool:
        return self.encoder is not None and self.encoder.norms_the_sum

    @property
    def pooled_size(self) -> int:
        if self.pooling is None:
            return 0
        return self.pooling.steps[-1].outputs if self.pooling.steps else self.hidden_size * len(self.pooling.modes)

    @property
    def needs_whole_prompts(self) -> bool:
        """Only the last token of a causal model can be pooled after chunks and prefix hits."""
        is_causal = not any(isinstance(each, AttentionSpec) and each.bidirectional for each in self.layers[0])
        return self.pooling is not None and not (is_causal and self.pooling.modes == ("lasttoken",))

    def outer_weights(self) -> dict[str, WeightSpec]:
        """The weights that belong to no layer, by role."""
        hidden, table = self.hidden_size, partial(WeightSpec, is_table=True)
        weights = [table("embed", (self.vocab_size + self.input_only_tokens, hidden), split="outputs")]
        if not self.norms_the_sum:
            weights.append((self.final_norm or self.norm).weight_spec("final_norm", hidden))
        if not self.tied:
            weights.append(table("head", (self.vocab_size, hidden), split="outputs"))
        if self.learned_positions:
            offset = self.encoder.position_offset if self.encoder else 0
            weights.append(table("positions", (offset + self.max_positions, hidden)))
        if self.encoder:
            weights.append(self.norm.weight_spec("embed_norm", hidden))
            if self.encoder.token_types:
                weights.append(table("token_types", (self.encoder.token_types, hidden)))
            if isinstance(attention := self.layers[0][0], AttentionSpec) and attention.distance_bias:
                weights.append(table("distance_bias", (DISTANCE_BUCKETS, attention.heads)))
        if self.pooling:
            weights += [weight for step in self.pooling.steps if step.is_stored for weight in step.weight_specs()]
        if self.per_layer_input:
            weights += self.per_layer_input.embedding_weights(hidden, self.norm, len(self.layers))
        return {weight.role: weight for weight in weights}

    def layer_weights(self, layer: int) -> dict[str, WeightSpec]:
        """The weights of one layer, by role."""
        hidden, weights = self.hidden_size, []
        for sublayer in self.layers[layer]:
            reads_embed_norm = self.encoder is not None and layer == 0 and isinstance(sublayer, AttentionSpec)
            if self.pre_norm and not (reads_embed_norm or isinstance(sublayer, PerLayerInputSpec)):
                weights.append(self.norm.weight_spec(f"{sublayer.name}_norm", hidden, layer))
            weights += sublayer.weight_specs(hidden, self.norm, layer)
            if self.post_norm:
                weights.append(self.post_norm.weight_spec(f"{sublayer.name}_post_norm", hidden, layer))
        if self.layer_scalars:
            weights.append(WeightSpec("layer_scalar", (1,), layer=layer, is_parameter=True))
        return {weight.role: weight for weight in weights}

    def cache_groups(self, context: int) -> list[CacheGroup]:
        """The groups of the layers that hold a cache of their own."""
        caches = [
            (index, sublayer.cache)
            for index, layer in enumerate(self.layers)
            for sublayer in layer
            if isinstance(sublayer, CrossAttentionSpec | LatentAttentionSpec)
            or (isinstance(sublayer, AttentionSpec) and sublayer.kv_source is None)
        ]
        return group_layers(caches, context)

    def weight_specs(self) -> list[WeightSpec]:
        inner = [weight for layer in range(len(self.layers)) for weight in self.layer_weights(layer).values()]
        return [*self.outer_weights().values(), *inner, *self.tower_weights]
