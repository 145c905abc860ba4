"""What a decoder computes, and so which weights it needs. A family translates its config into these specs."""

from dataclasses import dataclass
from functools import partial
from math import prod
from typing import ClassVar, Literal, Protocol

from baton_engine.cache_groups import CacheGroup, CacheSpec, Cross, Full, Transient, Window, group_layers
from baton_engine.kernels.interface import Activation
from baton_engine.models.positions import DISTANCE_BUCKETS, RotarySpec
from baton_shared.model.pooling import PoolingMode


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centered: bool = False  # LayerNorm rather than RMSNorm
    bias: bool = False
    weight_offset: float = 0.0  # Gemma stores w and multiplies by 1 + w

    def weight_spec(self, role: str, width: int, layer: int | None = None) -> "WeightSpec":
        return WeightSpec(role, (width,), self.bias, layer, norm=self)


@dataclass(frozen=True)
class WeightSpec:
    """A matrix or a vector that the model needs, with its bias. A `Layout` knows what a checkpoint calls it."""

    role: str
    shape: tuple[int, ...]  # (outputs, inputs), or (width,)
    bias: bool = False
    layer: int | None = None
    norm: NormSpec | None = None  # the norm that a vector belongs to
    split: Literal["outputs", "inputs"] | None = None  # the side that tensor parallelism cuts; None is held whole
    head_size: int = 0  # of the heads along that side, which no cut may divide; 0 if it has none
    rotary_size: int = 0  # how many outputs of each head get rotated
    rotary_last: bool = False  # a checkpoint has those outputs last in each head, where the decoder has them first
    paired_rotary: bool = False  # as `Layout.paired_rotary`, where the config decides it and not the layout
    is_table: bool = False  # it has a row for each token or position
    is_parameter: bool = False  # a bare parameter, whose name does not end in .weight
    in_tower: bool = False  # its role is then its path in the tower, and it may have any shape
    is_tower_linear: bool = False  # it is the matrix of one of a tower's linear layers, which may be quantized
    in_pooling_head: bool = False  # it is held whole, and is never quantized while loading
    experts: int = 0  # if not 0, there is one such matrix for each of this many experts
    is_router: bool = False  # it is never rounded while loading, since a small error in it flips a choice of experts

    @property
    def size(self) -> int:
        return prod(self.shape) * (self.experts or 1)

    @property
    def is_projection(self) -> bool:
        """Whether it belongs to one of the decoder's linear layers, which are what an adapter may change."""
        return len(self.shape) == 2 and not (self.is_table or self.in_tower or self.in_pooling_head or self.experts)

    @property
    def split_size(self) -> int:
        """The length of the side that tensor parallelism cuts."""
        return self.shape[1] if self.split == "inputs" else self.shape[0]


class SublayerSpec(Protocol):
    name: ClassVar[str]  # the norms before and after it have the roles NAME_norm and NAME_post_norm

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        """Its weights apart from those norms, in the order in which a checkpoint that fuses some stacks them."""


@dataclass(frozen=True)
class AttentionSpec:
    name: ClassVar[str] = "attention"

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    window: int = 0  # 0 attends to every earlier token
    rotary: RotarySpec | None = None
    alibi_bias_max: float | None = None
    clip: float | None = None  # of q, k and v
    soft_cap: float = 0.0  # of the scores; 0 is none
    sinks: bool = False  # each head has a learned score, which joins the softmax and has no value
    # A norm on q and k: of each head, of all heads at once, or of each head with no learned weight.
    qk_norm: Literal["head", "whole", "weightless"] | None = None
    value_norm: bool = False  # of each head, with no learned weight
    values_from_keys: bool = False  # there is no v projection: `value_norm` reads k as it is before its own norm
    unbiased_keys: bool = False  # an exception to `qkv_bias`
    output_gate: bool = False  # the result is multiplied by `gate_activation` of one more projection of the input
    gate_activation: Activation = "sigmoid"
    gate_by_head: bool = False  # that projection has one output for each head, and not for each column
    kv_source: int | None = None  # the earlier layer whose cache it reads; it then has no k or v of its own
    bidirectional_pictures: bool = False  # the tokens of a picture also attend to its later tokens
    bidirectional: bool = False  # an encoder's: a token sees all others, or else `window` tokens on each side
    distance_bias: bool = False  # MPNet's: each head adds a learned number for how far the key is from the query

    @property
    def cache(self) -> CacheSpec:
        if self.bidirectional:
            return CacheSpec(Transient(reach=self.window), self.kv_heads, self.head_size)
        kind = Window(self.window, self.bidirectional_pictures) if self.window else Full(self.bidirectional_pictures)
        return CacheSpec(kind, self.kv_heads, self.head_size)

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        by_head = partial(WeightSpec, layer=layer, split="outputs", head_size=self.head_size)
        rotated = partial(by_head, rotary_size=self.rotary.size if self.rotary else 0)
        weights, normed_widths = [rotated("q", (q, hidden), self.qkv_bias)], {"q_norm": q}
        if self.kv_source is None:
            weights.append(rotated("k", (kv, hidden), self.qkv_bias and not self.unbiased_keys))
            normed_widths["k_norm"] = kv
            if not self.values_from_keys:
                weights.append(by_head("v", (kv, hidden), self.qkv_bias))
        if self.output_gate and self.gate_by_head:
            weights.append(by_head("output_gate", (self.heads, hidden), head_size=1))
        elif self.output_gate:
            weights.append(by_head("output_gate", (q, hidden)))
        weights.append(by_head("out", (hidden, q), self.out_bias, split="inputs"))
        if self.sinks:
            weights.append(WeightSpec("sinks", (self.heads,), layer=layer, is_parameter=True))
        if self.qk_norm == "head":
            weights += [norm.weight_spec(role, self.head_size, layer) for role in normed_widths]
        elif self.qk_norm == "whole":
            weights += [norm.weight_spec(role, width, layer) for role, width in normed_widths.items()]
        return weights


@dataclass(frozen=True)
class LatentAttentionSpec:
    """DeepSeek's multi-head latent attention (MLA). A token caches one latent and one rotated key for all heads.

    `kv_up` turns the latent into each head's value, and into the part of its key that is not rotated.
    """

    name: ClassVar[str] = "attention"
    kv_heads: ClassVar[int] = 1

    heads: int
    query_rank: int | None  # the queries come from a latent of this size, or else straight from the input
    latent_size: int
    unrotated_size: int  # of a query or a key
    value_size: int
    scale: float
    rotary: RotarySpec
    paired_rotary: bool
    latent_norm: NormSpec
    bias: bool = False  # on the projections that make the latents, and on the last one

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(Full(), self.kv_heads, self.rotary.size + self.latent_size, self.latent_size)

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        weight, latent, heads = partial(WeightSpec, layer=layer), self.latent_size, self.heads
        rotated = partial(weight, rotary_size=self.rotary.size, rotary_last=True, paired_rotary=self.paired_rotary)
        q, k, kv = self.rotary.size + self.unrotated_size, self.cache.head_size, self.unrotated_size + self.value_size
        weights = [
            rotated(
                "q_up" if self.query_rank else "q", (heads * q, self.query_rank or hidden), split="outputs", head_size=q
            ),
            rotated("kv_down", (k, hidden), self.bias, head_size=k),
            self.latent_norm.weight_spec("kv_latent_norm", latent, layer),
            weight("kv_up", (heads * kv, latent), split="outputs", head_size=kv),
            weight("out", (hidden, heads * self.value_size), self.bias, split="inputs", head_size=self.value_size),
        ]
        if self.query_rank:
            weights.append(weight("q_down", (self.query_rank, hidden), self.bias))
            weights.append(self.latent_norm.weight_spec("q_latent_norm", self.query_rank, layer))
        return weights


@dataclass(frozen=True)
class MlpSpec:
    name: ClassVar[str] = "mlp"

    width: int
    activation: Activation
    gated: bool
    bias: bool = False
    down_bias: bool = False  # an exception to `bias`

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        inward = ("gate", "up") if self.gated else ("up",)
        return [
            *(WeightSpec(role, (self.width, hidden), self.bias, layer, split="outputs") for role in inward),
            WeightSpec("down", (hidden, self.width), self.bias or self.down_bias, layer, split="inputs"),
        ]


@dataclass(frozen=True)
class PerLayerInputSpec:
    """A second embedding of each token, with a slice for every layer, and the sublayer that mixes its slice in."""

    name: ClassVar[str] = "per_layer"

    size: int  # of one layer's slice
    vocab_size: int
    media_token_id: int  # the token that is looked up for the rows of a picture
    activation: Activation

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        return [
            WeightSpec("per_layer_gate", (self.size, hidden), layer=layer),
            WeightSpec("per_layer_out", (hidden, self.size), layer=layer),
        ]

    def embedding_weights(self, hidden: int, norm: NormSpec, layers: int) -> list[WeightSpec]:
        return [
            WeightSpec("per_layer_embed", (self.vocab_size, layers * self.size), split="outputs", is_table=True),
            WeightSpec("per_layer_embed_projection", (layers * self.size, hidden)),
            norm.weight_spec("per_layer_embed_norm", self.size),
        ]


@dataclass(frozen=True)
class CrossAttentionSpec:
    """Attends to a tower's output."""

    name: ClassVar[str] = "cross"

    heads: int
    kv_heads: int
    head_size: int
    bias: bool = False  # on all but the keys
    qk_norm: bool = False  # of each head
    tanh_gate: bool = False  # a learned number whose tanh scales the result

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(Cross(), self.kv_heads, self.head_size)

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        by_head = partial(WeightSpec, layer=layer, split="outputs", head_size=self.head_size)
        weights = [
            by_head("cross_q", (q, hidden), self.bias),
            by_head("cross_k", (kv, hidden)),
            by_head("cross_v", (kv, hidden), self.bias),
            by_head("cross_out", (hidden, q), self.bias, split="inputs"),
        ]
        if self.qk_norm:
            weights += [norm.weight_spec(role, self.head_size, layer) for role in ("cross_q_norm", "cross_k_norm")]
        if self.tanh_gate:
            weights.append(WeightSpec("cross_tanh_gate", (1,), layer=layer, is_parameter=True))
        return weights


@dataclass(frozen=True)
class CrossMlpSpec(MlpSpec):
    """An MLP behind a tanh gate, which changes only the rows in a media unit's span."""

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        gate = WeightSpec("mlp_tanh_gate", (1,), layer=layer, is_parameter=True)
        return [*super().weight_specs(hidden, norm, layer), gate]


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
