"""Each operation of the kernel interface as a descriptor for the team, run at once or recorded for replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.cpu.compiler import Kernel, address_of
from baton_engine.kernels.cpu.descriptor import describe
from baton_engine.kernels.cpu.language.processor import LANES, PROCESSOR
from baton_engine.kernels.cpu.language.twins import MAX_GROUP, TWINS
from baton_engine.kernels.cpu.memory import Arena, reserve
from baton_engine.kernels.cpu.operations import (
    adapters,
    attention,
    linear,
    pool,
    rounding,
    rowwise,
    sampling,
    scoring,
    weights,
)
from baton_engine.kernels.cpu.operations.pool import Pool, padded
from baton_engine.kernels.cpu.operations.weights import PAIR, Panels
from baton_engine.kernels.cpu.team import Team
from baton_engine.kernels.interface import (
    Activation,
    AttentionMetadata,
    Kernels,
    LogprobsTensors,
    LoraWeights,
    Rotary,
    SamplingMetadata,
    Target,
    storage_dtypes,
)
from baton_engine.kernels.weight import Weight
from baton_engine.sizes import ceil_div
from baton_shared.prefix import BLOCK_SIZE

KV_DTYPES = (torch.float32, torch.float16, torch.float8_e4m3fn)
MAX_CAPTURED_ROWS = 64  # beyond this, Python's share of a step is small
# Rows times weights: about a second's work. A replay reports no progress, so a long one would look like a stall.
MAX_CAPTURED_PRODUCTS = 50_000_000_000


@dataclass(frozen=True)
class Recording:
    """A step's descriptors, and the arguments that keep alive the memory that they point to."""

    team: Team
    program: bytes
    arguments: list[Any]

    def __call__(self) -> None:
        self.team.run(self.program)


def _element(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _suits_twins(inputs: int, group_size: int) -> bool:
    """No twin may span two groups. Other int8 weights are widened to floats."""
    return PROCESSOR.has("avx2") and inputs % 2 == group_size % 2 == 0 and group_size <= MAX_GROUP


class CpuKernels(Kernels):
    """Kernels that read weights are compiled by `pack`, for the types that a model has, and all others at once."""

    name = "cpu"
    activation_dtype = torch.float32

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        _, self.kv_dtype = storage_dtypes("cpu", target)
        if self.kv_dtype not in KV_DTYPES or target.device.type != "cpu":  # `choose_kernels` tells the user.
            raise ValueError(f"the cpu back end has no pool of {self.kv_dtype} on {target.device}")
        self._kv_element = _element(self.kv_dtype)
        self._team, self._arena = Team(max(1, target.threads)), Arena()
        self._recorded: list[tuple[bytes, Any]] | None = None
        self._num_weights = 0
        self._rounded = torch.empty(0)
        for kernel in (rowwise.norm, rowwise.activate, rowwise.copy, adapters.add_lora, sampling.sample, scoring.score):
            address_of(kernel, "")
        address_of(pool.rotate_and_store, self._kv_element)
        address_of(attention.attention, self._kv_element)

    def _run(self, kernel: Kernel, items: int, arguments: Any, stored: str = "") -> None:
        if items:
            descriptor = describe(address_of(kernel, stored), items, arguments)
            if self._recorded is None:
                self._team.run(descriptor)
            else:
                self._recorded.append((descriptor, arguments))

    def buckets(self, max_rows: int) -> list[int]:
        quick_rows = MAX_CAPTURED_PRODUCTS // max(1, self._num_weights)
        return list(range(1, min(max_rows, MAX_CAPTURED_ROWS, quick_rows) + 1))

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        recorded = self._recorded = []
        try:
            step()
        finally:
            self._recorded = None
        return Recording(self._team, b"".join(words for words, _ in recorded), [kept for _, kept in recorded])

    def pack(self, weight: Weight) -> Panels:
        element, outputs, inputs = _element(weight.values.dtype), weight.outputs, weight.inputs
        groups = 1 if weight.scales is None else weight.scales.shape[1]
        source, group_size = weight.values, inputs if groups == 1 else weight.group_size
        if element == "int8" and _suits_twins(inputs, group_size):
            source, element = source.clone(memory_format=torch.contiguous_format).view(torch.int16), TWINS
            address_of(rounding.round_row, "")
        self._num_weights += outputs * inputs
        address_of(linear.linear, element)
        address_of(weights.embed, element)
        self._team.need_scratch(linear.scratch_floats(inputs))
        bias = self._arena.take(outputs + -outputs % PAIR, torch.float32)
        if weight.bias is not None:
            bias[:outputs] = weight.bias
        values = self._to_panels(source, element)
        scales = None if weight.scales is None else self._to_panels(weight.scales.float(), "float32")
        return Panels(values, scales, bias, element, outputs, inputs, group_size, groups)

    def _to_panels(self, matrix: Tensor, element: str) -> Tensor:
        outputs, inputs = matrix.shape
        panels = self._arena.take((outputs + -outputs % PAIR) * inputs, matrix.dtype)
        arguments = weights.Pack(panels, matrix, matrix.stride(0), matrix.stride(1), outputs, inputs)
        self._run(weights.pack, ceil_div(outputs, LANES), arguments, element)
        return panels

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> Pool:
        return Pool(reserve(num_blocks * self.block_bytes(kv_heads, head_size)), num_blocks, kv_heads, head_size)

    def block_bytes(self, kv_heads: int, head_size: int) -> int:
        return 2 * BLOCK_SIZE * kv_heads * padded(head_size) * self.kv_dtype.itemsize

    def embed(self, out: Tensor, table: Panels, ids: Tensor, first_id: int = 0, add: bool = False) -> None:
        shape = table.outputs, table.inputs, table.group_size, table.groups
        arguments = weights.Embed(out, ids, table.values, table.scales, table.scales is not None, *shape, first_id, add)
        self._run(weights.embed, out.shape[0], arguments, table.element)

    def norm(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        centered: bool,
        residual: Tensor | None = None,
    ) -> None:
        (rows, width), size = x.shape, weight.shape[0]
        flags = residual is not None, bias is not None, centered
        self._run(rowwise.norm, rows, rowwise.Norm(out, x, residual, weight, bias, *flags, size, width // size, eps))

    def linear(self, out: Tensor, x: Tensor, weight: Panels) -> None:
        rows, inputs = x.shape
        if (rows, weight.outputs, inputs) != (*out.shape, weight.inputs):
            raise ValueError(f"cannot multiply {x.shape} by [{weight.outputs}, {weight.inputs}].T into {out.shape}")
        group_size = weight.group_size
        if weight.element == TWINS:
            x, inputs, group_size = self._round(x, weight), inputs // 2, group_size // 2
        block_rows = linear.rows_per_block(max(1, rows), inputs)
        shape = rows, weight.outputs, inputs, group_size, weight.groups, block_rows
        arguments = linear.Linear(out, x, weight.values, weight.scales, weight.bias, *shape)
        items = ceil_div(rows, block_rows) * ceil_div(weight.outputs, PAIR)
        self._run(linear.linear, items, arguments, weight.element)

    def _round(self, x: Tensor, weight: Panels) -> Tensor:
        """x as twins and scales, valid until the next product. A recording keeps the buffer that it was made with."""
        rows, width = x.shape[0], padded(weight.inputs // 2 + weight.groups)
        if rows * width > self._rounded.numel():
            self._rounded = reserve(4 << (rows * width).bit_length()).view(torch.float32)
        rounded = self._rounded[: rows * width].view(rows, width)
        self._run(rounding.round_row, rows, rounding.Round(rounded, x, weight.inputs, weight.group_size, weight.groups))
        return rounded

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraWeights, slots: Tensor) -> None:
        a, b, (rows, inputs) = lora.a, lora.b, x.shape
        arguments = adapters.Lora(out, x, a, b, lora.ranks, slots, a.stride(0), b.stride(0), inputs, out.shape[1])
        self._run(adapters.add_lora, rows, arguments)

    def activate(self, out: Tensor, x: Tensor, kind: Activation, gated: bool) -> None:
        rows, width = out.shape
        self._run(rowwise.activate, rows, rowwise.Activate(out, x, width, rowwise.ACTIVATIONS.index(kind), gated))

    def clamp(self, x: Tensor, limit: float) -> None:
        self._run(rowwise.copy, x.shape[0], rowwise.Copy(x, x, x.shape[1], limit=limit))

    def scale(self, x: Tensor, factor: float, row_factors: Tensor | None = None) -> None:
        arguments = rowwise.Copy(x, x, x.shape[1], None, False, row_factors, row_factors is not None, factor)
        self._run(rowwise.copy, x.shape[0], arguments)

    def gather_rows(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        self._run(rowwise.copy, out.shape[0], rowwise.Copy(out, x, out.shape[1], rows, True))

    def rotate_and_store(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor,
        cache: Pool,
        cache_indices: Tensor,
        rotary: Rotary | None = None,
        positions: Tensor | None = None,
    ) -> None:
        table, axes, half = (rotary.table, rotary.axes, rotary.axes.shape[0]) if rotary else (None, None, 0)
        heads = 0 if q is None else q.shape[1] // cache.head_size
        shape = half, heads, cache.blocks, cache.kv_heads, cache.head_size
        arguments = pool.Store(q, k, v, cache.data, cache_indices, table, axes, positions, *shape)
        self._run(pool.rotate_and_store, k.shape[0], arguments, self._kv_element)

    def attention(
        self,
        out: Tensor,
        q: Tensor,
        cache: Pool,
        view: AttentionMetadata,
        scale: float,
        window: int = 0,
        slopes: Tensor | None = None,
    ) -> None:
        rows, width = q.shape
        group, sequences = width // (cache.head_size * cache.kv_heads), view.query_starts.shape[0] - 1
        self._team.need_scratch(attention.scratch_floats(group, cache.head_size))
        keys = view.query_starts, view.table_rows, view.block_table, view.key_starts, view.key_ends
        shape = sequences, rows, attention.rows_per_item(group), cache.blocks, group, cache.head_size
        arguments = attention.Attention(out, q, cache.data, *keys, slopes, slopes is not None, *shape, window, scale)
        self._run(attention.attention, rows * cache.kv_heads if sequences else 0, arguments, self._kv_element)

    def sample(self, out: Tensor, logits: Tensor, rows: SamplingMetadata) -> None:
        count, vocabulary = logits.shape
        self._team.need_scratch(sampling.scratch_floats(vocabulary))
        self._run(sampling.sample, count, sampling.Sample(out, logits, vocabulary=vocabulary, **vars(rows)))

    def gather_logprobs(self, out: LogprobsTensors, logits: Tensor, ids: Tensor) -> None:
        rows, vocabulary = logits.shape
        results = out.logprobs, out.ranks, out.top_ids, out.top_logprobs
        self._run(scoring.score, rows, scoring.Score(*results, logits, ids, vocabulary, out.top_ids.shape[1]))
