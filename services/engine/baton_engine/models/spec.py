"""What a decoder computes, and so which weights it needs. A family translates its config into these terms."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from baton_engine.kernels.interface import Activation
from baton_engine.models.positions import RotarySpec


@dataclass(frozen=True)
class Module:
    """A matrix or a norm's vector, with its bias. A `Layout` knows what a checkpoint calls it."""

    role: str
    shape: tuple[int, ...]  # (outputs, inputs), or (width,)
    bias: bool = False
    layer: int | None = None
    head_size: int = 0  # set where the outputs are heads that get rotated
    bare: bool = False  # a tensor whose name does not end in .weight
    in_tower: bool = False  # its role is then its path in the tower, and it may have any shape
    split: Literal["outputs", "inputs"] | None = None  # the side that tensor parallelism cuts; None is held whole
    grain: int = 0  # cuts fall on multiples of this, the size of a head; 0 if anywhere will do


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centered: bool = False  # LayerNorm rather than RMSNorm
    bias: bool = False

    def module(self, role: str, width: int, layer: int | None = None) -> Module:
        return Module(role, (width,), self.bias, layer)


class BlockSpec(Protocol):
    def modules(self, hidden: int, norm: NormSpec, layer: int) -> list[Module]:
        """The weights of such a block, in the order in which a checkpoint that fuses some of them stacks them."""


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

    def modules(self, hidden: int, norm: NormSpec, layer: int) -> list[Module]:
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        by_head = partial(Module, split="outputs", grain=self.head_size)
        modules = [
            norm.module("attention_norm", hidden, layer),
            by_head("q", (q, hidden), self.qkv_bias, layer, self.head_size),
            by_head("k", (kv, hidden), self.qkv_bias and not self.unbiased_keys, layer, self.head_size),
            by_head("v", (kv, hidden), self.qkv_bias, layer),
            by_head("out", (hidden, q), self.out_bias, layer, split="inputs"),
        ]
        if self.qk_norm:
            q_run, k_run = (q, kv) if self.qk_norm == "whole" else (self.head_size, self.head_size)
            modules += [norm.module("q_norm", q_run, layer), norm.module("k_norm", k_run, layer)]
        return modules


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    gated: bool
    bias: bool = False

    def modules(self, hidden: int, norm: NormSpec, layer: int) -> list[Module]:
        inward = ("gate", "up") if self.gated else ("up",)
        return [
            norm.module("mlp_norm", hidden, layer),
            *(Module(role, (self.width, hidden), self.bias, layer, split="outputs") for role in inward),
            Module("down", (hidden, self.width), self.bias, layer, split="inputs"),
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

    def modules(self, hidden: int, norm: NormSpec, layer: int) -> list[Module]:
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        by_head = partial(Module, split="outputs", grain=self.head_size)
        modules = [
            norm.module("cross_norm", hidden, layer),
            by_head("cross_q", (q, hidden), self.bias, layer),
            by_head("cross_k", (kv, hidden), False, layer),
            by_head("cross_v", (kv, hidden), self.bias, layer),
            by_head("cross_out", (hidden, q), self.bias, layer, split="inputs"),
        ]
        if self.qk_norm:
            modules += [norm.module(role, self.head_size, layer) for role in ("cross_q_norm", "cross_k_norm")]
        if self.tanh_gate:
            modules.append(Module("cross_tanh_gate", (1,), layer=layer, bare=True))
        return modules


@dataclass(frozen=True)
class CrossMlpSpec(MlpSpec):
    """An MLP behind a tanh gate, which changes only the rows in a media unit's span."""

    def modules(self, hidden: int, norm: NormSpec, layer: int) -> list[Module]:
        return [*super().modules(hidden, norm, layer), Module("mlp_tanh_gate", (1,), layer=layer, bare=True)]


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm: NormSpec
    layers: tuple[tuple[BlockSpec, ...], ...]  # each block adds its result to the residual stream
    tied: bool  # the head is the embedding table
    rotary: RotarySpec | None = None
    learned_positions: bool = False
    logit_scale: float = 1.0
    input_only_tokens: int = 0  # rows of the embedding table beyond the vocabulary
    tower_modules: tuple[Module, ...] = ()

    def outer_modules(self) -> dict[str, Module]:
        """Those that belong to no layer, by role."""
        embed = Module("embed", (self.vocab_size + self.input_only_tokens, self.hidden_size), split="outputs")
        modules = [embed, self.norm.module("final_norm", self.hidden_size)]
        if not self.tied:
            modules.append(Module("head", (self.vocab_size, self.hidden_size), split="outputs"))
        if self.learned_positions:
            modules.append(Module("positions", (self.max_positions, self.hidden_size)))
        return {module.role: module for module in modules}

    def block_modules(self, block: BlockSpec, layer: int) -> dict[str, Module]:
        return {module.role: module for module in block.modules(self.hidden_size, self.norm, layer)}

    def modules(self) -> list[Module]:
        inner = (self.block_modules(block, index) for index, layer in enumerate(self.layers) for block in layer)
        own = (module for group in (self.outer_modules(), *inner) for module in group.values())
        return [*own, *self.tower_modules]
