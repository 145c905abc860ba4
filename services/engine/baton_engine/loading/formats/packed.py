"""What the formats that keep a weight's codes and scales in separate tensors have in common."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from baton_engine.kernels.bits import unpack_bits
from baton_engine.kernels.weight import GROUP_ALIGNMENT, WIDTH_ALIGNMENT, Encoding, Weight
from baton_engine.loading.formats.interface import Headers, TensorError, WeightFormat
from baton_engine.models.layout import CheckpointTensor

ONE_NUMBER = (1,)  # also stands for the shapes () and (1, 1)


class Expected(NamedTuple):
    dtypes: Collection[str]
    shape: tuple[int, ...] | None  # None for a tensor that is not read


class PackedFormat(WeightFormat):
    """A subclass lists a weight's tensors once, and their names, shapes and types are checked from that list."""

    @abstractmethod
    def expected(self, stored: CheckpointTensor, tensors: Headers) -> dict[str, Expected]:
        """By the part of each tensor's name that follows the module's. The codes come first."""

    @abstractmethod
    def title(self, stored: CheckpointTensor, tensors: Headers) -> str:
        """What a user would call that weight's format."""

    def shapes(self, stored: CheckpointTensor, tensors: Headers) -> dict[str, tuple[int, ...] | None]:
        return {
            f"{stored.name}.{suffix}": None if shape == ONE_NUMBER else shape
            for suffix, (_, shape) in self.expected(stored, tensors).items()
        }

    def check(self, stored: CheckpointTensor, tensors: Headers) -> None:
        for suffix, (dtypes, shape) in self.expected(stored, tensors).items():
            info = tensors[f"{stored.name}.{suffix}"]
            if info.dtype not in dtypes:
                fault = f"has the type {info.dtype}, where {self.title(stored, tensors)} has {' or '.join(dtypes)}"
            elif shape == ONE_NUMBER and prod(info.shape) != 1:
                fault = f"is {list(info.shape)}, where {self.title(stored, tensors)} has one number"
            else:
                continue
            raise TensorError(
                f"{stored.name}.{suffix} {fault}. It was probably changed in a conversion; fetch the original"
            )

    def describe(self, held: Sequence[CheckpointTensor], tensors: Headers) -> str:
        counts = Counter(self.title(stored, tensors) for stored in held)
        return "; ".join(f"{title} in {count} matrices" for title, count in counts.items())


def type_of(stored: CheckpointTensor, suffix: str, tensors: Headers) -> str | None:
    """The type of one of a matrix's tensors. None if there is no such tensor, or if `stored` is not a matrix."""
    info = tensors.get(f"{stored.name}.{suffix}")
    return info.dtype if info and len(stored.shape) == 2 else None


def from_nibbles(
    nibbles: Tensor,
    inputs: int,
    encoding: Encoding,
    scales: Tensor,
    group_size: int,
    *,
    offsets: Tensor | None = None,
    offset_multipliers: Tensor | None = None,
    row_scales: Tensor | None = None,
    bias: Tensor | None = None,
) -> Weight:
    """`Weight.from_codes` for 4-bit codes that are two to a byte already. It unpacks them only if they need padding."""
    if inputs % WIDTH_ALIGNMENT or group_size % GROUP_ALIGNMENT:
        return Weight.from_codes(
            unpack_bits(nibbles, 4)[:, :inputs],
            encoding,
            scales,
            group_size,
            offsets=offsets,
            offset_multipliers=offset_multipliers,
            row_scales=row_scales,
            bias=bias,
        )
    assert nibbles.dtype == torch.uint8 and nibbles.shape[1] * 2 == inputs
    return Weight(
        values=nibbles,
        bias=bias,
        scales=scales,
        group_size=group_size,
        encoding=encoding,
        offsets=offsets,
        subgroup_size=group_size,
        offset_multipliers=offset_multipliers,
        row_scales=row_scales,
        encoded_inputs=inputs,
    )
