"""The linear layer of a mixture of experts: the same projections of every expert that a rank holds."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from baton_engine.kernels.interface import Kernels
from baton_engine.kernels.routing import Routing
from baton_engine.kernels.weight import Weight
from baton_engine.models.buffers import Columns


class ExpertLinear:
    """Unlike `Linear` it never adds up the ranks' products, since that is cheaper after the experts are combined."""

    def __init__(self, kernels: Kernels, experts: Iterable[Sequence[Weight]], top_k: int) -> None:
        """`experts` gives each expert's projections in turn. They are packed at once, so none stays in memory twice."""
        self._kernels = kernels
        packed, joined = [], True
        for parts in experts:
            self.widths = tuple(part.outputs for part in parts)
            # GGUF may have gate and up in different types.
            joined = joined and all(parts[0].can_join(part) for part in parts)
            packed.append([kernels.pack(weight) for weight in ([Weight.join(parts)] if joined else parts)])
        self._packed = [kernels.group_experts(each, top_k) for each in zip(*packed, strict=True)]

    def run(self, out: Columns, x: Tensor, routing: Routing, *, gather: bool, has_adapters: bool) -> None:
        """`out` is in the sorted order. So is x, unless `gather` says that it has the step's rows."""
        for part, packed in zip([out.whole] if len(self._packed) == 1 else out.parts, self._packed, strict=True):
            self._kernels.grouped_linear(part, x, packed, routing, gather)
