"""Shows a checkpoint under the names and shapes of transformers' model, for the fallback.

transformers' own rules rename, join and split the tensors. They are applied to the headers first, and to the values of
a tensor only when it is read.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from baton_engine.loading.accounting import ACTIVATION_SCALES
from baton_engine.loading.files import FLOATS, FP8, TensorFiles
from baton_engine.loading.formats.fp8 import SCALE_SUFFIXES, Fp8
from baton_engine.loading.formats.interface import TensorError, WeightFormat
from baton_engine.models.fallback.spec import FallbackSpec
from baton_engine.models.weight_spec import WeightSpec
from baton_shared.model.headers import TensorInfo

PACKED_MARKS = ("qweight", "weight_packed", "weight_scale_2", "weight_zero_point")  # Floats and FP8 have none of these.


@dataclass
class Conversion:
    """One use of a converter, such as stacking the experts of one layer."""

    converter: Any
    target: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # (a stored name, the pattern that it matched)

    def apply(self, read: Callable[[str], Tensor], model: Any) -> dict[str, Tensor]:
        converter = deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.target, name, pattern, partial(read, name))
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class ConvertedNames:
    """`tensors` is the converted table. What cannot be converted keeps its name, for the accounting to refuse."""

    def __init__(self, spec: FallbackSpec, stored: Mapping[str, TensorInfo], formats: Sequence[WeightFormat]) -> None:
        self._rules, self._stored, self._fp8 = spec.name_rules, stored, _fp8_among(formats)
        self.tensors: dict[str, TensorInfo] = {}
        self.origins: dict[str, str | Conversion] = {}
        wanted = {name: True for weight in spec.weights for name in _tensor_names(weight)}
        self._convert(wanted)
        for name in self._rules.transposed & self.tensors.keys():
            self.tensors[name] = replace(self.tensors[name], shape=self.tensors[name].shape[::-1])
        head = f"{spec.head.role}.weight"
        self.tied = spec.tied and not (head in self.tensors and self._rules.ties[head] in self.tensors)
        # A save holds one of two tied weights, and it may be either.
        for first, second in (pair for tie in self._rules.ties.items() for pair in (tie[::-1], tie)):
            if first in self.tensors and second in wanted and second not in self.tensors:
                self.tensors[second], self.origins[second] = self.tensors[first], self.origins[first]
        if self.tied:
            self.tensors.pop(head, None)

    def _convert(self, wanted: Mapping[str, bool]) -> None:
        rules, stored = self._rules, self._stored
        renamings = [rule for rule in rules.conversions if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules.conversions if isinstance(rule, WeightConverter)]
        converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        scales = {scale for name in stored if (scale := scale_of(name, stored))}
        conversions: dict[str, Conversion] = {}
        for name in sorted(stored.keys() - scales, key=dot_natural_key):
            if re.search(ACTIVATION_SCALES, name) and name not in wanted:
                continue
            target, pattern = rename_source_key(name, renamings, converters, rules.prefix, wanted)
            module, _, suffix = name.rpartition(".")
            if target not in wanted and any(f"{module}.{mark}" in stored for mark in PACKED_MARKS):
                # It is one of a packed weight's tensors, and takes the name that the weight would get.
                target, pattern = rename_source_key(f"{module}.weight", renamings, converters, rules.prefix, wanted)
                if pattern is not None:
                    raise TensorError(
                        f"{name} is part of a packed weight that transformers' model joins or splits, which the "
                        "fallback can do only to floats and FP8. Fetch the unquantized model, and pass --quantization"
                    )
                self._keep(target.removesuffix("weight") + suffix if target in wanted else name, name)
            elif target not in wanted:
                self._keep(name, name)
            elif pattern is not None:
                conversion = conversions.setdefault(target, Conversion(converter_of[pattern], target))
                conversion.sources.append((name, pattern))
            else:
                self._keep(target, name)
                if scale := scale_of(name, stored):
                    self._keep(target.removesuffix(".weight") + "." + scale.rpartition(".")[2], scale)
        for conversion in conversions.values():
            self._add_results(conversion)

    def _keep(self, target: str, name: str) -> None:
        if target in self.tensors:
            raise TensorError(f"both {self.origins[target]} and {name} stand for {target}. Keep one whole save")
        info = self._stored[name]
        self.tensors[target], self.origins[target] = replace(info, shape=info.shape or (1,)), name

    def _add_results(self, conversion: Conversion) -> None:
        stored = self._stored
        try:
            results = conversion.apply(lambda name: torch.empty(stored[name].shape, device="meta"), self._rules.model)
        except Exception as error:  # a converter meets a missing or misshapen tensor in any way
            raise TensorError(
                f"the tensors that make up {conversion.target} do not fit together ({str(error)[:200]}). "
                "The save is probably incomplete, or the config belongs to another model"
            ) from None
        infos = [stored[name] for name, _ in conversion.sources]
        for (name, _), info in zip(conversion.sources, infos, strict=True):
            scale = scale_of(name, stored)
            is_scaled_fp8 = scale and info.dtype == FP8 and self._fp8.block_of(info.shape, stored[scale].shape)
            if not (is_scaled_fp8 or (info.dtype in FLOATS and not scale)):
                raise TensorError(
                    f"{name} is {info.dtype}, and neither plain floats nor FP8 with scales that fit it. "
                    "Fetch the unquantized model, or an FP8 (e4m3) version of it"
                )
        # FP8 parts are dequantized before they are converted.
        dtype = next((info.dtype for info in infos if info.dtype != FP8), "F32")
        for name, result in results.items():
            self.tensors[name] = TensorInfo(infos[0].file, dtype, tuple(result.shape) or (1,))
            self.origins[name] = conversion


class ConvertedFiles(TensorFiles):
    def __init__(self, spec: FallbackSpec, files: TensorFiles, formats: Sequence[WeightFormat]) -> None:
        names = ConvertedNames(spec, files.tensors, formats)
        self.tensors, self._origins = names.tensors, names.origins
        self._stored, self._rules, self._fp8 = files, spec.name_rules, _fp8_among(formats)

    def read(self, name: str) -> Tensor:
        origin = self._origins[name]
        if isinstance(origin, Conversion):
            values = origin.apply(self._read_part, self._rules.model)[name]
        else:
            values = self._stored.read(origin)
        return values.T if name in self._rules.transposed else values.reshape(self.tensors[name].shape)

    def _read_part(self, name: str) -> Tensor:
        """A copy, since every mapping of a file holds a descriptor, and a layer may have a thousand parts."""
        if scale := scale_of(name, self._stored.tensors):
            return self._fp8.weight(self._stored.read(name), None, self._stored.read_floats(scale)).dequantize()
        return self._stored.read(name).clone()


def scale_of(name: str, tensors: Mapping[str, TensorInfo]) -> str | None:
    module = name.removesuffix(".weight")
    return next((module + suffix for suffix in SCALE_SUFFIXES if module != name and module + suffix in tensors), None)


def _fp8_among(formats: Sequence[WeightFormat]) -> Fp8:
    """FP8 is the one format whose tensors can be renamed, joined or split here."""
    return next((each for each in formats if isinstance(each, Fp8)), Fp8())


def _tensor_names(weight: WeightSpec) -> list[str]:
    if weight.is_parameter:
        return [weight.role]
    return [f"{weight.role}.weight", f"{weight.role}.bias"] if weight.bias else [f"{weight.role}.weight"]
