"""Hands the decoder its share of each weight, in the decoder's row order and the type that was asked for."""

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
from baton_engine.models.layout import Stored
from baton_engine.models.sharding import Share
from baton_engine.models.spec import Module
from baton_shared.errors import StartupError

# glibc keeps the freed copies that packing goes through, since small objects land between them. Others lack this call.
return_freed_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


class CheckpointWeights:
    """Implements `WeightSource`."""

    def __init__(
        self,
        files: TensorFiles,
        modules: Sequence[Stored],
        fp8: Fp8,
        dtype: torch.dtype,
        int8: bool,
        share: Share,
        on_read: Callable[[Module], None],
    ) -> None:
        self._files, self._fp8, self._dtype, self._int8, self._on_read = files, fp8, dtype, int8, on_read
        self._share = share
        self._stored = {part: stored for stored in modules for part in stored.parts}
        self._stacked: dict[str, Weight] = {}  # read once, and held until its last part has been taken

    def matrix(self, module: Module) -> Weight:
        return_freed_memory(0)
        stored = self._stored[module]
        whole = self._stacked.pop(stored.name, None) or self._read(stored)
        if module != stored.parts[-1]:
            self._stacked[stored.name] = whole
        # Up to here it is a view of the file, so what is sliced off is never read.
        weight, inputs = stored.cut(whole, module, self._share.outputs(module)), self._share.inputs(module)
        self._on_read(module)
        if weight.scales is not None:
            return weight.take_columns(inputs.start, inputs.stop)
        if self._int8 and module.role != "positions":
            # Whole groups are rounded, so that the weights are the same however the model is split.
            first, last = inputs.start - inputs.start % GROUP_SIZE, inputs.stop + -inputs.stop % GROUP_SIZE
            rounded = quantize_int8(weight.take_columns(first, last))
            return rounded.take_columns(inputs.start - first, inputs.stop - first)
        weight = weight.take_columns(inputs.start, inputs.stop)
        return replace(weight, values=weight.values.to(self._dtype).contiguous())

    def vector(self, module: Module) -> tuple[Tensor, Tensor | None]:
        stored = self._stored[module]
        self._on_read(module)
        return self._finite(stored.weight), self._bias(stored)

    def plain(self, module: Module, dtype: torch.dtype) -> tuple[Tensor, Tensor | None] | None:
        if module not in self._stored:
            return None
        weight = self._read(self._stored[module])
        self._on_read(module)
        values = weight.values.to(dtype, copy=True) if weight.scales is None else weight.dequantize(dtype)
        return values, None if weight.bias is None else weight.bias.to(dtype)

    def _read(self, stored: Stored) -> Weight:
        values = self._files.read(stored.weight)
        if scale := scale_name(stored, self._files.tensors):
            return self._fp8.weight(values, self._bias(stored), self._finite(scale))
        return Weight(values.T if stored.transposed else values, self._bias(stored))

    def _bias(self, stored: Stored) -> Tensor | None:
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
