"""The activations of a step. They are reserved once, and a view of them is made once for each number of rows."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels
from baton_engine.kernels.routing import Routing

CACHED_ROW_COUNTS = 1024


class Columns(NamedTuple):
    """A matrix, and the ranges of its columns that each of several projections writes."""

    whole: Tensor
    parts: tuple[Tensor, ...]

    @staticmethod
    def undivided(matrix: Tensor) -> "Columns":
        return Columns(matrix, (matrix,))


class Scratch(dict[tuple[int, ...], Columns]):
    """Memory that all sublayers use in turn. Indexed by column widths, it gives a contiguous matrix of those."""

    def __init__(self, memory: Tensor, rows: int) -> None:
        self._memory, self._rows = memory, rows
        self._repeated: dict[int, Scratch] = {}
        self._after: dict[int, Scratch] = {}

    def after(self, width: int) -> "Scratch":
        """The memory that a matrix of that width leaves free."""
        if width not in self._after:
            self._after[width] = Scratch(self._memory[self._rows * width :], self._rows)
        return self._after[width]

    def repeated(self, times: int) -> "Scratch":
        """The same memory with that many rows for each of the step's, one for each of its experts."""
        if times not in self._repeated:
            self._repeated[times] = Scratch(self._memory, self._rows * times)
        return self._repeated[times]

    def __missing__(self, widths: tuple[int, ...]) -> Columns:
        whole = self._memory[: self._rows * sum(widths)].view(self._rows, sum(widths))
        self[widths] = Columns(whole, whole.split(list(widths), dim=1))
        return self[widths]


class Activations(NamedTuple):
    """The buffers, for one number of rows."""

    residual: Tensor
    normed: Tensor  # the output of the norm before a sublayer, or of the final one
    update: Columns  # what a sublayer writes, to be added to the residual
    projected: Scratch  # q, k and v, or gate and up
    intermediate: Scratch  # the output of attention or of the MLP's activation, before the last projection
    per_layer_inputs: Tensor  # [rows, layers * size]; it has no columns in most models
    row_factors: Tensor  # float32 [rows, 1]
    by_head: Routing | None  # for latent attention: it sends each pair of a row and a head to that head's matrix
    # Few models need these two, so each shape is reserved when it is first asked for.
    floats: Callable[[int], Columns]  # float32 [rows, that width], such as a router's logits
    routing: Callable[[int, int], Routing]  # given `top_k` and the number of experts that this rank holds


class Buffers:
    def __init__(
        self,
        kernels: Kernels,
        max_rows: int,
        *,
        hidden: int,
        projected: int,
        intermediate: int,
        per_layer_inputs: int,
        routed_heads: int,
    ) -> None:
        """The keywords are widths, apart from `routed_heads`."""

        def reserve(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=kernels.activation_dtype, device=kernels.device)

        residual, normed, update = (reserve(max_rows, hidden) for _ in range(3))
        projected_memory, intermediate_memory = reserve(max_rows * projected), reserve(max_rows * intermediate)
        per_layer, row_factors = reserve(max_rows, per_layer_inputs), torch.empty(max_rows, 1, device=kernels.device)

        floats = cache(lambda width: torch.empty(max_rows, width, device=kernels.device))
        routing = cache(lambda top_k, held: Routing.empty(max_rows, top_k, held, kernels.device))

        by_head = Routing.empty(max_rows * routed_heads, 1, routed_heads, kernels.device)
        by_head.expert_ids.view(max_rows, routed_heads).copy_(torch.arange(routed_heads))

        @lru_cache(CACHED_ROW_COUNTS)
        def view(rows: int) -> Activations:
            assert rows <= max_rows, "the step is larger than the buffers"
            return Activations(
                residual=residual[:rows],
                normed=normed[:rows],
                update=Columns.undivided(update[:rows]),
                projected=Scratch(projected_memory, rows),
                intermediate=Scratch(intermediate_memory, rows),
                per_layer_inputs=per_layer[:rows],
                row_factors=row_factors[:rows],
                by_head=by_head.first_rows(rows * routed_heads) if routed_heads else None,
                floats=cache(lambda width: Columns.undivided(floats(width)[:rows])),
                routing=cache(lambda top_k, held: routing(top_k, held).first_rows(rows)),
            )

        self.view = view
