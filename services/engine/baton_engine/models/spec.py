"""What a decoder computes, and so which weights it needs. A family translates its config into these terms."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from baton_engine.kernels.interface import Activation
from baton_engine.models.positions import RotarySpec


@dataclass(frozen=True)
class WeightSpec:
    """A matrix or a norm's vector, with its bias. A `Layout` knows what a checkpoint calls it."""

    role: str
    shape: tuple[int, ...]  # (outputs, inputs), or (width,)
    bias: bool = False
    layer: int | None = None
    head_size: int = 0  # set where the outputs are heads that get rotated
    is_parameter: bool = False  # a bare parameter, whose name does not end in .weight
    in_tower: bool = False  # its role is then its path in the tower, and it may have any shape
    split: Literal["outputs", "inputs"] | None = None  # the side that tensor parallelism cuts; None is held whole
    alignment: int = 0  # cuts fall on multiples of this, the size of a head; 0 if anywhere will do

    @property
    def is_projection(self) -> bool:
        """Whether it is one of a layer's matrices, which are the weights that an adapter may change."""
        return self.layer is not None and len(self.shape) == 2

    @property
    def split_size(self) -> int:
        """The length of the side that tensor parallelism cuts."""
        return self.shape[1] if self.split == "inputs" else self.shape[0]


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centered: bool = False  # LayerNorm rather than RMSNorm
    bias: bool = False

    def weight_spec(self, role: str, width: int, layer: int | None = None) -> WeightSpec:
        return WeightSpec(role, (width,), self.bias, layer)


class SublayerSpec(Protocol):
    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        """The weights of such a sublayer, in the order in which a checkpoint that fuses some of them stacks them."""


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    window: int = 0  # 0 attends to every earlier token
    clip: float | None = None  # of q, k and v
    qk_norm: Literal["head", "whole"] | None = None  # what one run of the norm covers
    alibi_bias_max: float | None = None
    unbiased_keys: bool = False  # an exception to `qkv_bias`

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        by_head = partial(WeightSpec, split="outputs", alignment=self.head_size)
        weight_specs = [
            norm.weight_spec("attention_norm", hidden, layer),
            by_head("q", (q, hidden), self.qkv_bias, layer, self.head_size),
            by_head("k", (kv, hidden), self.qkv_bias and not self.unbiased_keys, layer, self.head_size),
            by_head("v", (kv, hidden), self.qkv_bias, layer),
            by_head("out", (hidden, q), self.out_bias, layer, split="inputs"),
        ]
        if self.qk_norm:
            q_run, k_run = (q, kv) if self.qk_norm == "whole" else (self.head_size, self.head_size)
            weight_specs += [norm.weight_spec("q_norm", q_run, layer), norm.weight_spec("k_norm", k_run, layer)]
        return weight_specs


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    gated: bool
    bias: bool = False

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        inward = ("gate", "up") if self.gated else ("up",)
        return [
            norm.weight_spec("mlp_norm", hidden, layer),
            *(WeightSpec(role, (self.width, hidden), self.bias, layer, split="outputs") for role in inward),
            WeightSpec("down", (hidden, self.width), self.bias, layer, split="inputs"),
        ]


@dataclass(frozen=True)
class CrossAttentionSpec:
    """Attends to a tower's output."""

    heads: int
    kv_heads: int
    head_size: int
    bias: bool = False  # on all but the keys
    qk_norm: bool = False  # of each head
    tanh_gate: bool = False  # a learned number whose tanh scales the result

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        by_head = partial(WeightSpec, split="outputs", alignment=self.head_size)
        weight_specs = [
            norm.weight_spec("cross_norm", hidden, layer),
            by_head("cross_q", (q, hidden), self.bias, layer),
            by_head("cross_k", (kv, hidden), False, layer),
            by_head("cross_v", (kv, hidden), self.bias, layer),
            by_head("cross_out", (hidden, q), self.bias, layer, split="inputs"),
        ]
        if self.qk_norm:
            weight_specs += [norm.weight_spec(role, self.head_size, layer) for role in ("cross_q_norm", "cross_k_norm")]
        if self.tanh_gate:
            weight_specs.append(WeightSpec("cross_tanh_gate", (1,), layer=layer, is_parameter=True))
        return weight_specs


@dataclass(frozen=True)
class CrossMlpSpec(MlpSpec):
    """An MLP behind a tanh gate, which changes only the rows in a media unit's span."""

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        return [
            *super().weight_specs(hidden, norm, layer),
            WeightSpec("mlp_tanh_gate", (1,), layer=layer, is_parameter=True),
        ]


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm: NormSpec
    layers: tuple[tuple[SublayerSpec, ...], ...]  # each sublayer adds its result to the residual stream
    tied: bool  # the head is the embedding table
    rotary: RotarySpec | None = None
    learned_positions: bool = False
    logit_scale: float = 1.0
    input_only_tokens: int = 0  # rows of the embedding table beyond the vocabulary
    tower_weights: tuple[WeightSpec, ...] = ()

    def outer_weights(self) -> dict[str, WeightSpec]:
        """The weights that belong to no layer, by role."""
        embed = WeightSpec("embed", (self.vocab_size + self.input_only_tokens, self.hidden_size), split="outputs")
        weight_specs = [embed, self.norm.weight_spec("final_norm", self.hidden_size)]
        if not self.tied:
            weight_specs.append(WeightSpec("head", (self.vocab_size, self.hidden_size), split="outputs"))
        if self.learned_positions:
            weight_specs.append(WeightSpec("positions", (self.max_positions, self.hidden_size)))
        return {weight_spec.role: weight_spec for weight_spec in weight_specs}

    def sublayer_weights(self, sublayer: SublayerSpec, layer: int) -> dict[str, WeightSpec]:
        return {
            weight_spec.role: weight_spec for weight_spec in sublayer.weight_specs(self.hidden_size, self.norm, layer)
        }

    def weight_specs(self) -> list[WeightSpec]:
        inner = (
            self.sublayer_weights(sublayer, index) for index, layer in enumerate(self.layers) for sublayer in layer
        )
        own = (weight_spec for group in (self.outer_weights(), *inner) for weight_spec in group.values())
        return [*own, *self.tower_weights]
