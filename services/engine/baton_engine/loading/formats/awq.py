"""AWQ as AutoAWQ's GEMM kernel reads it: 4-bit codes, with a row of words for each input."""

from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from baton_engine.kernels.weight import Weight
from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.loading.formats.integers import GroupSize, IntegerFormat, IntegerScheme, unpack_words
from baton_engine.loading.formats.interface import Headers, WeightFormat, unknown_method
from baton_engine.loading.formats.packed import Expected, type_of
from baton_engine.models.config import read_keys
from baton_engine.models.layout import CheckpointTensor

NIBBLE_OF_OUTPUT = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # within a word


class AwqKeys(Struct):
    bits: int = 4
    group_size: GroupSize = 128
    w_bit: int | None = None  # quant_config.json's names for those two
    q_group_size: GroupSize | None = None
    zero_point: bool = True
    version: str | None = None
    format: str | None = None  # transformers' name for the version
    backend: str | None = None


@dataclass(frozen=True)
class Awq(IntegerFormat):
    method = "AWQ"
    scales = "scales"

    def holds(self, stored: CheckpointTensor, tensors: Headers) -> bool:
        return type_of(stored, "qweight", tensors) is not None

    def expected_in(self, scheme: IntegerScheme, stored: CheckpointTensor, tensors: Headers) -> dict[str, Expected]:
        outputs, inputs = stored.shape
        return {
            "qweight": Expected(["I32"], (inputs, scheme.words(outputs))),
            "qzeros": Expected(["I32"], (scheme.groups(inputs), scheme.words(outputs))),
            "scales": Expected(FLOATS, (scheme.groups(inputs), outputs)),
        }

    def read(self, stored: CheckpointTensor, files: TensorFiles, bias: Tensor | None) -> Weight:
        (outputs, inputs), name = stored.shape, stored.name
        order = torch.arange(outputs) // 8 * 8 + NIBBLE_OF_OUTPUT[torch.arange(outputs) % 8]
        zeros = files.read(f"{name}.qzeros")
        return self.scheme(stored, files.tensors).weight(
            words=_transpose_nibbles(files.read(f"{name}.qweight")).index_select(0, order),
            inputs=inputs,
            scales=self.read_scales(stored, files).T.contiguous(),
            zero_points=unpack_words(zeros, 4, 8 * zeros.shape[1]).T[order],
            group_of_input=None,
            bias=bias,
        )


def _transpose_nibbles(words: Tensor) -> Tensor:
    """int32 [rows, columns / 8] becomes uint8 [columns, rows / 2], without a byte for each nibble on the way."""
    data = words.contiguous().view(torch.uint8)
    if len(data) % 2:
        data = torch.cat([data, data[:1]])
    even, odd = data[0::2], data[1::2]
    halves = (even & 15) | (odd << 4), (even >> 4) | (odd & 240)
    return torch.stack([half.T.contiguous() for half in halves], 1).flatten(0, 1)


def read_awq(section: dict[str, Any]) -> list[WeightFormat]:
    keys = read_keys(section, AwqKeys)
    for version in (keys.version, keys.format):
        if version and version.lower() != "gemm":
            raise unknown_method(f"AWQ in the version {version}")
    if keys.backend == "llm-awq":
        raise unknown_method("AWQ for the back end llm-awq")
    if (bits := keys.w_bit or keys.bits) != 4:
        raise unknown_method(f"AWQ in {bits} bits")
    return [Awq((IntegerScheme(4, keys.q_group_size or keys.group_size, symmetric=not keys.zero_point),))]
