"""The linear layer of a mixture of experts: the same projections of every expert that a rank holds, with adapters."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, LoraWeights
from baton_engine.kernels.routing import Routing
from baton_engine.kernels.weight import Weight
from baton_engine.models.buffers import Columns, Scratch
from baton_engine.models.linear import LoraDelta
from baton_engine.models.sharding import Shard
from baton_engine.models.weight_spec import WeightSpec
from baton_shared.errors import StartupError


class ExpertLinear:
    """Unlike `Linear` it never adds up the ranks' products, since that is cheaper after the experts are combined."""

    def __init__(
        self,
        kernels: Kernels,
        weight_specs: Sequence[WeightSpec],
        experts: Iterable[Sequence[Weight]],
        top_k: int,
        shard: Shard,
    ) -> None:
        """`experts` gives each expert's projections in turn. They are packed at once, so none stays in memory twice."""
        self._kernels, self._weight_specs, self._shard = kernels, weight_specs, shard
        self._held = shard.experts(weight_specs[0].experts)
        packed, joined = [], None
        for parts in experts:
            self.widths, self.inputs = tuple(part.outputs for part in parts), parts[0].inputs
            can_join = all(parts[0].can_join(part) for part in parts)  # GGUF may have gate and up in different types.
            if joined is None:
                joined = can_join
            elif joined and not can_join:
                raise StartupError(
                    "The experts of a layer are not all quantized in the same way. Fetch another version of the model."
                )
            packed.append([kernels.pack(weight) for weight in ([Weight.join(parts)] if joined else parts)])
        self._packed = [kernels.group_experts(each, top_k) for each in zip(*packed, strict=True)]
        # To the kernels, each adapter of each expert is an adapter of its own.
        self.adapters: dict[WeightSpec, LoraWeights] = {}

    def run(self, scratch: Scratch, x: Tensor, routing: Routing, *, gather: bool, has_adapters: bool) -> Columns:
        """The result is in the sorted order. So is x, unless `gather` says that it has the step's rows.

        `scratch` has room for the result, and with `gather` for `inputs` more columns.
        """
        out, adapters = scratch[self.widths], self.adapters if has_adapters else {}
        if adapters and gather:
            wider = scratch[(*self.widths, self.inputs)]
            self._kernels.gather_rows(wider.parts[-1], x, routing.source_rows)
            out, x, gather = Columns(wider.whole[:, : -self.inputs], wider.parts[:-1]), wider.parts[-1], False
        for part, packed in zip([out.whole] if len(self._packed) == 1 else out.parts, self._packed, strict=True):
            self._kernels.grouped_linear(part, x, packed, routing, gather)
        for weight_spec, part in zip(self._weight_specs, out.parts, strict=True):
            if lora := adapters.get(weight_spec):
                self._kernels.add_lora(part, x, lora, routing.adapter_indices)
        return out

    def larger_adapters(self, max_loras: int, changes: Mapping[WeightSpec, LoraDelta]) -> dict[WeightSpec, LoraWeights]:
        """Copies of those `adapters` that have no room for these changes, with room.

        Room for --max-lora-rank in every expert would often be larger than the model, and most adapters leave the
        experts alone. So memory is taken only for the highest rank so far.
        """
        count, device, dtype = max_loras * len(self._held), self._kernels.device, self._kernels.activation_dtype
        larger = {}
        for weight_spec, width in zip(self._weight_specs, self.widths, strict=True):
            old, change = self.adapters.get(weight_spec), changes.get(weight_spec)
            old_rank, rank = old.a.shape[1] if old else 0, change.a.shape[1] if change else 0
            if rank > old_rank:
                a, b = (torch.empty(count, rank, size, dtype=dtype, device=device) for size in (self.inputs, width))
                ranks = old.ranks if old else torch.zeros(count, dtype=torch.int32, device=device)
                if old:
                    loaded = ranks > 0  # The others' host memory stays untouched.
                    a[loaded, :old_rank], b[loaded, :old_rank] = old.a[loaded], old.b[loaded]
                larger[weight_spec] = LoraWeights(a, b, ranks)
        return larger

    def set_adapter(self, index: int, changes: Mapping[WeightSpec, LoraDelta]) -> None:
        held = slice(self._held.start, self._held.stop)
        own = slice(index * len(self._held), (index + 1) * len(self._held))
        for weight_spec, lora in self.adapters.items():
            rank = 0
            if change := changes.get(weight_spec):
                rank = change.a.shape[1]
                lora.a[own, :rank] = change.a[held, :, self._shard.inputs(weight_spec)]
                lora.b[own, :rank] = change.b[held, :, self._shard.outputs(weight_spec)]
            lora.ranks[own] = rank
