"""GPTQ: codes of 2 to 8 bits, with a column of words for each output, and perhaps with the inputs in any order."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from torch import Tensor

from baton_engine.kernels.weight import Weight
from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.loading.formats.integers import (
    Bits,
    GroupSize,
    IntegerFormat,
    IntegerScheme,
    read_group_indices,
    unpack_words,
)
from baton_engine.loading.formats.interface import Headers, WeightFormat, unknown_method
from baton_engine.loading.formats.packed import Expected, type_of
from baton_engine.models.config import OFF, read_keys, refuse
from baton_engine.models.layout import CheckpointTensor
from baton_shared.errors import StartupError

ONE_IN_EACH_CODE = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class GptqSchemeKeys(Struct):
    bits: Bits = 4
    group_size: GroupSize = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False  # the inputs were rounded in another order, but their groups are the usual ones

    def scheme(self) -> IntegerScheme:
        act_order = self.desc_act and not self.static_groups and self.group_size > 0
        return IntegerScheme(self.bits, self.group_size, self.sym, act_order)


class GptqKeys(Struct):
    checkpoint_format: str | None = None
    format: str | None = None  # the newer name for it
    dynamic: dict[str, dict[str, Any] | bool] | None = None  # what differs in the modules that match each pattern


@dataclass(frozen=True)
class Gptq(IntegerFormat):
    method = "GPTQ"
    scales = "scales"

    zeros_are_one_less: bool  # as in the first version of the format

    def holds(self, stored: CheckpointTensor, tensors: Headers) -> bool:
        return type_of(stored, "qweight", tensors) is not None

    def expected_in(self, scheme: IntegerScheme, stored: CheckpointTensor, tensors: Headers) -> dict[str, Expected]:
        outputs, inputs = stored.shape
        expected = {
            "qweight": Expected(["I32"], (scheme.words(inputs), outputs)),
            "qzeros": Expected(["I32"], (scheme.groups(inputs), scheme.words(outputs))),
            "scales": Expected(FLOATS, (scheme.groups(inputs), outputs)),
        }
        if scheme.act_order or type_of(stored, "g_idx", tensors):
            expected["g_idx"] = Expected(["I32", "I64"], (inputs,))
        if not stored.bias and type_of(stored, "bias", tensors):  # Older writers gave every layer a bias of zeros.
            expected["bias"] = Expected(FLOATS, (outputs,))
        return expected

    def read(self, stored: CheckpointTensor, files: TensorFiles, bias: Tensor | None) -> Weight:
        (outputs, inputs), name, scheme = stored.shape, stored.name, self.scheme(stored, files.tensors)
        expected = self.expected(stored, files.tensors)
        if "bias" in expected and files.read(f"{name}.bias").any():
            raise StartupError(
                f"{name}.bias in {files.tensors[f'{name}.bias'].file} is not zero, but the config gives that layer "
                "no bias. The config probably belongs to another model, or was edited."
            )
        indices = read_group_indices(files, f"{name}.g_idx", scheme.groups(inputs)) if "g_idx" in expected else None
        return scheme.weight(
            words=files.read(f"{name}.qweight").T.contiguous(),
            inputs=inputs,
            scales=self.read_scales(stored, files).T.contiguous(),
            zero_points=self._zero_points(files.read(f"{name}.qzeros"), scheme.bits, outputs).T,
            group_of_input=indices,
            bias=bias,
        )

    def _zero_points(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        if not self.zeros_are_one_less:
            return unpack_words(words, bits, outputs)
        if bits in ONE_IN_EACH_CODE:
            # Writers subtract from whole words, so a zero point of 0 has borrowed from the next one.
            return unpack_words(words + ONE_IN_EACH_CODE[bits], bits, outputs)
        return (unpack_words(words, bits, outputs) + 1) & ((1 << bits) - 1)


def gptq_schemes(section: dict[str, Any], overrides: list[Any]) -> tuple[IntegerScheme, ...]:
    """The section's own scheme, and those that it becomes with each override."""
    changed = [section, *(section | each for each in overrides if isinstance(each, dict))]
    return tuple(dict.fromkeys(read_keys(each, GptqSchemeKeys).scheme() for each in changed))


def read_gptq(section: dict[str, Any]) -> list[WeightFormat]:
    keys = read_keys(section, GptqKeys)
    refuse(section, {"is_marlin_format": OFF, "adapter": OFF, "pack_dtype": ["int32"]}, "quantization_config.")
    version = (keys.checkpoint_format or keys.format or "gptq").lower()
    if version not in ("gptq", "gptq_v2"):
        raise unknown_method(f"GPTQ in the format {version}")
    return [Gptq(gptq_schemes(section, list((keys.dynamic or {}).values())), zeros_are_one_less=version == "gptq")]
