"""What a decoder computes, and so which weights it needs. A family translates its config into these terms."""

from dataclasses import dataclass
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

    def modules(self, hidden: int, norm: NormSpec, layer: int) -> list[Module]:
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        modules = [
            norm.module("attention_norm", hidden, layer),
            Module("q", (q, hidden), self.qkv_bias, layer, self.head_size),
            Module("k", (kv, hidden), self.qkv_bias, layer, self.head_size),
            Module("v", (kv, hidden), self.qkv_bias, layer),
            Module("out", (hidden, q), self.out_bias, layer),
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
            *(Module(role, (self.width, hidden), self.bias, layer) for role in inward),
            Module("down", (hidden, self.width), self.bias, layer),
        ]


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

    def outer_modules(self) -> dict[str, Module]:
        """Those that belong to no layer, by role."""
        table = (self.vocab_size, self.hidden_size)
        modules = [Module("embed", table), self.norm.module("final_norm", self.hidden_size)]
        if not self.tied:
            modules.append(Module("head", table))
        if self.learned_positions:
            modules.append(Module("positions", (self.max_positions, self.hidden_size)))
        return {module.role: module for module in modules}

    def block_modules(self, block: BlockSpec, layer: int) -> dict[str, Module]:
        return {module.role: module for module in block.modules(self.hidden_size, self.norm, layer)}

    def modules(self) -> list[Module]:
        inner = (self.block_modules(block, index) for index, layer in enumerate(self.layers) for block in layer)
        return [module for group in (self.outer_modules(), *inner) for module in group.values()]
