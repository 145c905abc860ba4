"""What the attention and MLP sublayers compute, and so which weights each needs."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, Protocol

from baton_engine.cache_groups import CacheSpec, Cross, Full, Transient, Window
from baton_engine.kernels.interface import Activation
from baton_engine.models.positions import RotarySpec
from baton_engine.models.weight_spec import NormSpec, WeightSpec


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
