"""Hands the decoder its shard of each weight, in the decoder's row order and the type that was asked for."""

import ctypes
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from baton_engine.kernels.quantize import GROUP_SIZE, QUANTIZERS
from baton_engine.kernels.weight import Weight
from baton_engine.loading.accounting import abbreviate
from baton_engine.loading.files import TensorFiles
from baton_engine.loading.formats.fp8 import quantize_fp8
from baton_engine.loading.formats.interface import WeightFormat, format_of
from baton_engine.loading.stacks import ExpertFiles, ExpertView
from baton_engine.models.layout import CheckpointTensor
from baton_engine.models.sharding import Shard
from baton_engine.models.weight_spec import WeightSpec
from baton_engine.sizes import ceil_div

log = logging.getLogger(__name__)

ROWS_CHECKED_AT_ONCE = 16
EXPERTS_PER_CHECK = 8  # a damaged file has its zeros in long runs

# glibc keeps the memory of the copies that packing frees, since small objects land between them. Other C libraries
# lack this call.
return_freed_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)
TRIMS_PER_LOAD = 16  # Memory that was given back costs a page fault for every 4 KB when it is next used.


Quantization: TypeAlias = Literal["int8", "int4", "fp8"] | None


def quantization_of(weight_spec: WeightSpec, asked: Quantization) -> Quantization:
    """What `--quantization` makes of a matrix. FP8 and int4 are too coarse for the tables, and int4 for a tower."""
    if weight_spec.role in ("positions", "token_types") or weight_spec.is_router or weight_spec.in_pooling_head:
        return None
    if asked == "fp8" and weight_spec.is_table:
        return None
    return "int8" if asked == "int4" and (weight_spec.is_table or weight_spec.in_tower) else asked


class CheckpointWeights:
    """Implements `WeightSource`."""

    def __init__(
        self,
        files: TensorFiles,
        tensors: Sequence[CheckpointTensor],
        formats: Sequence[WeightFormat],
        *,
        dtype: torch.dtype,
        quantization: Quantization,
        shard: Shard,
        on_read: Callable[[WeightSpec], None],
    ) -> None:
        self._files, self._formats, self.dtype, self._quantization = files, formats, dtype, quantization
        self._shard, self._report = shard, on_read
        self._size = sum(part.size for part in {part for stored in tensors for part in stored.parts})
        self._read_since_trim = 0
        self._stored = {part: stored for stored in tensors for part in stored.parts}
        self._by_expert = {(part, stored.expert): stored for stored in tensors for part in stored.parts if part.experts}
        self._stacked: dict[str, Weight] = {}  # read once, and held until its last part has been taken
        self._all_zero: dict[str, list[str]] = defaultdict(list)  # the names of such matrices, by file

    def matrix(self, weight_spec: WeightSpec) -> Weight:
        self._trim_now_and_then()
        stored = self._stored[weight_spec]
        whole = self._stacked.pop(stored.name, None) or self._read(stored)
        if weight_spec != stored.parts[-1]:
            self._stacked[stored.name] = whole
        self._on_read(weight_spec)
        return self._own_shard(stored, whole, weight_spec)

    def expert_matrices(self, *weight_specs: WeightSpec) -> Iterator[list[Weight]]:
        self._trim_now_and_then()
        tensors = [self._stored[weight_spec] for weight_spec in weight_specs]
        views = {stored.name: ExpertView(stored, self._files.tensors) for stored in tensors if stored.stacked}
        for expert in self._shard.experts(weight_specs[0].experts):
            wholes: dict[str, Weight] = {}  # Gate and up may share a tensor.
            parts = []
            files: TensorFiles
            for weight_spec, stored in zip(weight_specs, tensors, strict=True):
                if view := views.get(stored.name):
                    files, stored = ExpertFiles(self._files, stored, view, expert), view.stored
                else:
                    files, stored = self._files, self._by_expert[weight_spec, expert]
                if stored.name not in wholes:
                    wholes[stored.name] = self._read(stored, files, check=expert % EXPERTS_PER_CHECK == 0)
                parts.append(self._own_shard(stored, wholes[stored.name], weight_spec))
            yield parts
        for weight_spec in weight_specs:
            self._on_read(weight_spec)

    def _own_shard(self, stored: CheckpointTensor, whole: Weight, weight_spec: WeightSpec) -> Weight:
        # Up to here it is a view of the file, so what is sliced off is never read.
        weight = stored.extract(whole, weight_spec, self._shard.outputs(weight_spec))
        inputs = self._shard.inputs(weight_spec)
        if weight.scales is not None:
            return weight.take_columns(inputs.start, inputs.stop, same_width=weight_spec.experts > 0)
        # Whole rows or groups are rounded, so that the weights are the same however the model is split.
        match quantization_of(weight_spec, self._quantization):
            case "fp8":
                return quantize_fp8(weight).take_columns(inputs.start, inputs.stop)
            case "int8" | "int4" as kind:
                first, last = inputs.start // GROUP_SIZE * GROUP_SIZE, ceil_div(inputs.stop, GROUP_SIZE) * GROUP_SIZE
                rounded = QUANTIZERS[kind](weight.take_columns(first, last))
                return rounded.take_columns(inputs.start - first, inputs.stop - first)
        weight = weight.take_columns(inputs.start, inputs.stop)
        keeps_type = weight_spec.is_router and weight.values.dtype == torch.float32
        return replace(weight, values=weight.values.to(torch.float32 if keeps_type else self.dtype).contiguous())

    def vector(self, weight_spec: WeightSpec) -> tuple[Tensor, Tensor | None]:
        stored = self._stored[weight_spec]
        self._on_read(weight_spec)
        return self._files.read_finite(stored.weight_name), _bias(stored, self._files)

    def plain(self, weight_spec: WeightSpec, dtype: torch.dtype) -> tuple[Tensor, Tensor | None] | None:
        if weight_spec not in self._stored:
            return None
        stored = self._stored[weight_spec]
        weight = self._read(stored)
        if weight_spec.rotary_size:
            weight = stored.extract(weight, weight_spec)
        self._on_read(weight_spec)
        values = weight.values.to(dtype, copy=True) if weight.scales is None else weight.dequantize(dtype)
        return values, None if weight.bias is None else weight.bias.to(dtype)

    def rows(self, weight_spec: WeightSpec, indices: Sequence[int]) -> Tensor:
        """A few rows of a table, whole and in float32."""
        return self._read(self._stored[weight_spec]).take_rows(torch.tensor(indices)).dequantize()

    def experts(self, weight_spec: WeightSpec, transposed: bool) -> Iterator[Weight]:
        self._trim_now_and_then()
        for values in self._read(self._stored[weight_spec]).values:
            weight = Weight(values.T if transposed else values)
            if self._quantization:
                yield quantize_fp8(weight) if self._quantization == "fp8" else QUANTIZERS[self._quantization](weight)
            else:
                yield Weight(weight.values.to(self.dtype))
        self._on_read(weight_spec)

    def warn_of_zeros(self) -> None:
        """A download that reserves its file's size first and is then interrupted leaves a valid file full of zeros."""
        for file, names in self._all_zero.items():
            log.warning(
                "Every value is zero in %s of %s. The file is probably damaged, and the answers will be nonsense; "
                "download it again.",
                *(abbreviate(names), file),
            )

    def _on_read(self, weight_spec: WeightSpec) -> None:
        self._read_since_trim += weight_spec.size
        self._report(weight_spec)

    def _trim_now_and_then(self) -> None:
        if self._read_since_trim * TRIMS_PER_LOAD >= self._size:
            self._read_since_trim = 0
            return_freed_memory(0)

    def _read(self, stored: CheckpointTensor, files: TensorFiles | None = None, check: bool = True) -> Weight:
        files = files or self._files
        if weight_format := format_of(self._formats, stored, files.tensors):
            weight = weight_format.read(stored, files, _bias(stored, files))
            name = next(iter(weight_format.shapes(stored, files.tensors)))
        else:
            values, name = files.read(stored.weight_name), stored.weight_name
            weight = Weight(values.T if stored.transposed else values, _bias(stored, files))
        if check and len(stored.shape) == 2 and _is_all_zero(weight):
            self._all_zero[files.tensors[name].file].append(name)
        return weight


def _bias(stored: CheckpointTensor, files: TensorFiles) -> Tensor | None:
    return files.read_finite(stored.bias_name) if stored.bias else None


def _is_all_zero(weight: Weight) -> bool:
    """A sound matrix shows it in its first rows, so only those are read."""
    starts = range(0, weight.outputs, ROWS_CHECKED_AT_ONCE)
    return not any(weight.take_rows(slice(at, at + ROWS_CHECKED_AT_ONCE)).dequantize().any() for at in starts)
