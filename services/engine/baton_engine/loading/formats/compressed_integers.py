"""The integer weights of compressed-tensors: packed into words, as in W4A16, or one to a byte, as in W8A8."""

from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from baton_engine.kernels.weight import Weight
from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.loading.formats.integers import (
    IntegerFormat,
    IntegerScheme,
    read_group_indices,
    unpack_words,
)
from baton_engine.loading.formats.interface import Headers
from baton_engine.loading.formats.packed import ONE_NUMBER, Expected, type_of
from baton_engine.models.layout import CheckpointTensor


@dataclass(frozen=True)
class CompressedIntegers(IntegerFormat):
    """Codes and zero points are signed. In a packed word, half their range is added to make them unsigned."""

    method = "compressed-tensors"
    scales = "weight_scale"

    def holds(self, stored: CheckpointTensor, tensors: Headers) -> bool:
        is_int8 = type_of(stored, "weight", tensors) == "I8" and not stored.transposed
        return is_int8 or type_of(stored, "weight_packed", tensors) == "I32"

    def scheme(self, stored: CheckpointTensor, tensors: Headers) -> IntegerScheme:
        """A code that has a byte to itself is held in 8 bits, however few of them it uses."""
        scheme = super().scheme(stored, tensors)
        return scheme if _is_packed(stored, tensors) else replace(scheme, bits=8)

    def expected_in(self, scheme: IntegerScheme, stored: CheckpointTensor, tensors: Headers) -> dict[str, Expected]:
        outputs, inputs = stored.shape
        is_packed, scale = _is_packed(stored, tensors), tensors.get(f"{stored.name}.weight_scale")
        is_per_tensor = scheme.groups(inputs) == 1 and scale is not None and prod(scale.shape) == 1
        by_group = ONE_NUMBER if is_per_tensor else (outputs, scheme.groups(inputs))
        if is_packed:
            expected = {"weight_packed": Expected(["I32"], (outputs, scheme.words(inputs)))}
        else:
            expected = {"weight": Expected(["I8"], stored.shape)}
        expected["weight_scale"] = Expected(FLOATS, by_group)
        zero_point_type = type_of(stored, "weight_zero_point", tensors)
        if zero_point_type == "I32" and is_packed:
            expected["weight_zero_point"] = Expected(["I32"], (scheme.words(outputs), scheme.groups(inputs)))
        elif zero_point_type or not scheme.symmetric:
            expected["weight_zero_point"] = Expected(["I8"], by_group)
        if scheme.act_order or type_of(stored, "weight_g_idx", tensors):
            expected["weight_g_idx"] = Expected(["I32", "I64"], (inputs,))
        if type_of(stored, "weight_shape", tensors):
            expected["weight_shape"] = Expected(["I32", "I64"], None)
        return expected

    def read(self, stored: CheckpointTensor, files: TensorFiles, bias: Tensor | None) -> Weight:
        (outputs, inputs), name, scheme = stored.shape, stored.name, self.scheme(stored, files.tensors)
        expected, groups = self.expected(stored, files.tensors), scheme.groups(inputs)
        if "weight_packed" in expected:
            words = files.read(f"{name}.weight_packed")
        else:
            words = _unsigned(files.read(f"{name}.weight"), scheme)
        zero_points = indices = None
        if "weight_zero_point" in expected:
            stored_zeros = files.read(f"{name}.weight_zero_point")
            if stored_zeros.dtype == torch.int32:
                zero_points = unpack_words(stored_zeros.T, scheme.bits, outputs).T
            else:
                zero_points = _unsigned(stored_zeros.expand(outputs, groups), scheme)
        # Indices that calibration never set are all -1.
        if "weight_g_idx" in expected and (files.read(f"{name}.weight_g_idx") != -1).any():
            indices = read_group_indices(files, f"{name}.weight_g_idx", groups)
        scales = self.read_scales(stored, files).expand(outputs, groups).contiguous()
        return scheme.weight(words, inputs, scales, zero_points, indices, bias)


def _is_packed(stored: CheckpointTensor, tensors: Headers) -> bool:
    return type_of(stored, "weight_packed", tensors) is not None


def _unsigned(signed: Tensor, scheme: IntegerScheme) -> Tensor:
    return signed.view(torch.uint8) + (1 << (scheme.bits - 1))
