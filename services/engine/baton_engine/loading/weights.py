"""Hands the decoder its shard of each weight, in the decoder's row order and the type that was asked for."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton_engine.kernels.quantize import GROUP_SIZE, quantize_int8
from baton_engine.kernels.weight import Weight
from baton_engine.loading.accounting import scale_name
from baton_engine.loading.files import TensorFiles
from baton_engine.loading.fp8 import Fp8
from baton_engine.models.layout import CheckpointTensor
from baton_engine.models.sharding import Shard
from baton_engine.models.spec import WeightSpec
from baton_shared.errors import StartupError

# glibc keeps the freed copies that packing goes through, since small objects land between them. Others lack this call.
return_freed_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


class CheckpointWeights:
    """Implements `WeightSource`."""

    def __init__(
        self,
        files: TensorFiles,
        tensors: Sequence[CheckpointTensor],
        fp8: Fp8,
        dtype: torch.dtype,
        int8: bool,
        shard: Shard,
        on_read: Callable[[WeightSpec], None],
    ) -> None:
        self._files, self._fp8, self._dtype, self._int8, self._on_read = files, fp8, dtype, int8, on_read
        self._shard = shard
        self._stored = {part: stored for stored in tensors for part in stored.parts}
        self._stacked: dict[str, Weight] = {}  # read once, and held until its last part has been taken

    def matrix(self, weight_spec: WeightSpec) -> Weight:
        return_freed_memory(0)
        stored = self._stored[weight_spec]
        whole = self._stacked.pop(stored.name, None) or self._read(stored)
        if weight_spec != stored.parts[-1]:
            self._stacked[stored.name] = whole
        # Up to here it is a view of the file, so what is sliced off is never read.
        weight = stored.extract(whole, weight_spec, self._shard.outputs(weight_spec))
        inputs = self._shard.inputs(weight_spec)
        self._on_read(weight_spec)
        if weight.scales is not None:
            return weight.take_columns(inputs.start, inputs.stop)
        if self._int8 and weight_spec.role != "positions":
            # Whole groups are rounded, so that the weights are the same however the model is split.
            first, last = inputs.start - inputs.start % GROUP_SIZE, inputs.stop + -inputs.stop % GROUP_SIZE
            rounded = quantize_int8(weight.take_columns(first, last))
            return rounded.take_columns(inputs.start - first, inputs.stop - first)
        weight = weight.take_columns(inputs.start, inputs.stop)
        return replace(weight, values=weight.values.to(self._dtype).contiguous())

    def vector(self, weight_spec: WeightSpec) -> tuple[Tensor, Tensor | None]:
        stored = self._stored[weight_spec]
        self._on_read(weight_spec)
        return self._finite(stored.weight), self._bias(stored)

    def plain(self, weight_spec: WeightSpec, dtype: torch.dtype) -> tuple[Tensor, Tensor | None] | None:
        if weight_spec not in self._stored:
            return None
        weight = self._read(self._stored[weight_spec])
        self._on_read(weight_spec)
        values = weight.values.to(dtype, copy=True) if weight.scales is None else weight.dequantize(dtype)
        return values, None if weight.bias is None else weight.bias.to(dtype)

    def _read(self, stored: CheckpointTensor) -> Weight:
        values = self._files.read(stored.weight)
        if scale := scale_name(stored, self._files.tensors):
            return self._fp8.weight(values, self._bias(stored), self._finite(scale))
        return Weight(values.T if stored.transposed else values, self._bias(stored))

    def _bias(self, stored: CheckpointTensor) -> Tensor | None:
        return self._finite(f"{stored.name}.bias") if stored.bias else None

    def _finite(self, name: str) -> Tensor:
        """Only small tensors are checked, which is enough to catch a training run that diverged."""
        values = self._files.read_floats(name)
        if not values.isfinite().all():
            raise StartupError(
                f"{name} in {self._files.tensors[name].file} holds NaN or infinity. "
                "The file is damaged, or the training run that saved it had diverged."
            )
        return values
