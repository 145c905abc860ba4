"""One weight that a model needs: its shape, and how it may be cut, rounded and adapted."""

from dataclasses import dataclass
from math import prod
from typing import Literal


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
