"""What AWQ, GPTQ and compressed-tensors share: a weight is scale * (code - zero point), for each group of inputs."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import lcm
from typing import Annotated, ClassVar

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from baton_engine.kernels.bits import unpack_bits
from baton_engine.kernels.weight import Encoding, Weight
from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.loading.formats.interface import Headers
from baton_engine.loading.formats.packed import ONE_NUMBER, Expected, PackedFormat, from_nibbles
from baton_engine.models.layout import CheckpointTensor
from baton_engine.sizes import ceil_div
from baton_shared.errors import StartupError

Bits = Annotated[int, msgspec.Meta(ge=2, le=8)]
GroupSize = Annotated[int, msgspec.Meta(ge=-1, le=1 << 24)]  # -1 and 0 mean a whole row

BITS_IN_MEMORY = {2: 4, 3: 4, 4: 4, 5: 5, 6: 6, 7: 8, 8: 8}


@dataclass(frozen=True)
class IntegerScheme:
    """What a config says about some of its weights. Which ones is found from their shapes."""

    bits: int
    group_size: int
    symmetric: bool = False  # every zero point is in the middle of the codes' range
    act_order: bool = False  # a tensor says which group each input is in

    def words(self, count: int) -> int:
        """The int32 words that this many codes fill."""
        return ceil_div(count * self.bits, 32)

    def inputs_per_group(self, inputs: int) -> int:
        return min(self.group_size, inputs) if self.group_size > 0 else inputs

    def groups(self, inputs: int) -> int:
        return ceil_div(inputs, self.inputs_per_group(inputs))

    def weight(
        self,
        words: Tensor,
        inputs: int,
        scales: Tensor,
        zero_points: Tensor | None,
        group_of_input: Tensor | None,
        bias: Tensor | None,
    ) -> Weight:
        """`words` has each output's codes in a row. The scales and the uint8 zero points are [outputs, groups]."""
        middle, bits, group_size = 1 << (self.bits - 1), BITS_IN_MEMORY[self.bits], self.inputs_per_group(inputs)
        shift = middle if bits == 8 else 0  # 8-bit codes are signed in memory.
        encoding, offsets, multipliers = Encoding(bits, middle - shift), None, None
        if zero_points is not None and not (self.symmetric and (zero_points == middle).all()):
            # The product of a scale and a zero point would round in 16 bits, so both are kept.
            encoding, offsets = Encoding(bits), scales
            multipliers = (zero_points - shift).view(torch.int8).contiguous()
        in_order = torch.arange(inputs) // group_size
        if group_of_input is None or torch.equal(group_of_input, in_order):
            # Writers leave an expert in order if calibration never reached it, and it must be stored as the others are.
            group_of_input = in_order if self.act_order and scales.shape[1] > 1 else None
        if self.bits == 4 and group_of_input is None:
            build: Callable[..., Weight] = partial(from_nibbles, words.contiguous().view(torch.uint8), inputs)
        else:
            codes = unpack_words(words, self.bits, inputs)
            codes = (codes - shift).view(torch.int8) if bits == 8 else codes
            build = partial(Weight.from_codes, codes, group_of_input=group_of_input)
        return build(encoding, scales, group_size, offsets=offsets, offset_multipliers=multipliers, bias=bias)


@dataclass(frozen=True)
class IntegerFormat(PackedFormat):
    method: ClassVar[str]
    scales: ClassVar[str]  # the name of that tensor

    schemes: tuple[IntegerScheme, ...]

    @abstractmethod
    def expected_in(self, scheme: IntegerScheme, stored: CheckpointTensor, tensors: Headers) -> dict[str, Expected]:
        """`expected`, if the weight has that scheme."""

    def scheme(self, stored: CheckpointTensor, tensors: Headers) -> IntegerScheme:
        """The first of those that the fewest of a weight's tensors contradict. The accounting names any that does."""

        def contradictions(scheme: IntegerScheme) -> int:
            count = 0
            for suffix, (_, shape) in self.expected_in(scheme, stored, tensors).items():
                info = tensors.get(f"{stored.name}.{suffix}")
                if info is None or shape not in (None, ONE_NUMBER, info.shape):
                    count += 1
            return count

        return self.schemes[0] if len(self.schemes) == 1 else min(self.schemes, key=contradictions)

    def expected(self, stored: CheckpointTensor, tensors: Headers) -> dict[str, Expected]:
        return self.expected_in(self.scheme(stored, tensors), stored, tensors)

    def bytes_per_weight(self, stored: CheckpointTensor, tensors: Headers) -> float:
        """A zero point takes a byte, and a second copy of the scale."""
        scheme = self.scheme(stored, tensors)
        scale_bytes = min(FLOATS[tensors[f"{stored.name}.{self.scales}"].dtype].itemsize, 4)
        per_group = scale_bytes if scheme.symmetric else 2 * scale_bytes + 1
        input_order = 4 / stored.shape[0] if scheme.act_order else 0
        return BITS_IN_MEMORY[scheme.bits] / 8 + per_group / scheme.inputs_per_group(stored.shape[1]) + input_order

    def title(self, stored: CheckpointTensor, tensors: Headers) -> str:
        scheme = self.scheme(stored, tensors)
        groups = f"groups of {scheme.group_size}" if scheme.group_size > 0 else "whole rows"
        return f"{self.method} int{scheme.bits} ({groups}{', act-order' if scheme.act_order else ''})"

    def read_scales(self, stored: CheckpointTensor, files: TensorFiles) -> Tensor:
        """They stay in 16 bits if the file has them so."""
        name = f"{stored.name}.{self.scales}"
        dtype = FLOATS[files.tensors[name].dtype]
        return files.read_finite(name).to(torch.float32 if dtype == torch.float64 else dtype)


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [rows, count], from rows of words that fill from their lowest bit. A code may span two words."""
    data = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        return (data if bits == 8 else unpack_bits(data, bits))[:, :count]
    run = lcm(bits, 8) // 8  # the bytes after which the pattern repeats
    runs = functional.pad(data, (0, -data.shape[1] % run)).unflatten(1, (-1, run))
    codes = []
    for byte, shift in (divmod(first, 8) for first in range(0, 8 * run, bits)):
        code = runs[..., byte] >> shift
        codes.append(code | (runs[..., byte + 1] << (8 - shift)) if shift + bits > 8 else code)
    return torch.stack(codes, -1).flatten(1)[:, :count] & ((1 << bits) - 1)


def read_group_indices(files: TensorFiles, name: str, groups: int) -> Tensor:
    indices = files.read(name).long()
    if indices.min() < 0 or indices.max() >= groups:
        raise StartupError(
            f"{name} in {files.tensors[name].file} names a group outside 0 to {groups - 1}. "
            "The file is damaged; fetch it again."
        )
    return indices
