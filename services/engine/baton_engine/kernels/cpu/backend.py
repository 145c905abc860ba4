"""Encodes each operation of the kernel interface for the thread pool, and runs it at once or records it for replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from baton_engine.kernels.cpu.compiler import Kernel, address_of
from baton_engine.kernels.cpu.experts import Operation, PackedExperts, grouped_product
from baton_engine.kernels.cpu.language.elements import INT8_PAIR
from baton_engine.kernels.cpu.language.processor import LANES, PROCESSOR
from baton_engine.kernels.cpu.language.vectors import pad_to_lanes
from baton_engine.kernels.cpu.memory import Arena, reserve
from baton_engine.kernels.cpu.operations import attention, experts, kv_cache, linear, rowwise, sampling, weights
from baton_engine.kernels.cpu.operations.kv_cache import PackedKV
from baton_engine.kernels.cpu.operations.lora import LoraArgs, add_lora
from baton_engine.kernels.cpu.operations.weights import TILE_COLUMNS, PanelWeight
from baton_engine.kernels.cpu.thread_pool import ThreadPool, encode_operation
from baton_engine.kernels.interface import (
    Activation,
    AttentionMetadata,
    AttentionOptions,
    Kernels,
    LogprobsTensors,
    LoraWeights,
    Rotary,
    SamplingMetadata,
    Target,
    storage_dtypes,
)
from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.kernels.weight import Weight
from baton_engine.sizes import ceil_div
from baton_shared.prefix import BLOCK_SIZE

KV_DTYPES = (torch.float32, torch.float16, torch.float8_e4m3fn)
MAX_CAPTURED_ROWS = 64  # beyond this, Python's share of a step is small
# Rows times weights: about a second's work. A replay reports no progress, so a long one would look like a stall.
MAX_CAPTURED_PRODUCTS = 50_000_000_000
FLOAT32_KERNELS: tuple[Kernel, ...] = (
    rowwise.norm,
    rowwise.activate,
    rowwise.copy,
    rowwise.add,
    rowwise.soft_cap_row,
    add_lora,
    sampling.sample,
    sampling.gather_logprobs,
)


@dataclass(frozen=True)
class CapturedStep:
    """A step's encoded operations. It holds their arguments, to keep alive the memory that they point to."""

    threads: ThreadPool
    program: bytes
    arguments: list[Any]

    def __call__(self) -> None:
        self.threads.run(self.program)


class _RefuseTorchOperations(TorchDispatchMode):
    """A replay runs only this back end's kernels, so torch may make views and empty tensors but compute nothing."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first capture would spend seconds on importing torch._dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # `reshape` and its like are views or copies, as their decomposition shows
            result = func.decompose(*args, **kwargs or {})
        if result is not NotImplemented:
            return result
        if not func.is_view and func is not torch.ops.aten.empty.memory_format:
            raise RuntimeError(f"a captured step called torch's {func}, which a replay would leave out")
        return func(*args, **kwargs or {})


def _element(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _can_multiply_as_integers(inputs: int, group_size: int) -> bool:
    """No pair of int8 weights may span two groups. Weights that fail this test are widened to floats instead."""
    return PROCESSOR.has("avx2") and inputs % 2 == 0 and group_size % 2 == 0 and group_size <= linear.MAX_INT16_GROUP


class CpuKernels(Kernels):
    """Kernels that read weights are compiled by `pack`, for the types that a model has, and all others at once."""

    name = "cpu"
    activation_dtype = torch.float32

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        _, self.kv_dtype = storage_dtypes("cpu", target)
        if self.kv_dtype not in KV_DTYPES or target.device.type != "cpu":  # `choose_kernels` tells the user.
            raise ValueError(f"the cpu back end has no KV cache of {self.kv_dtype} on {target.device}")
        self._kv_element = _element(self.kv_dtype)
        self._threads, self._arena = ThreadPool(max(1, target.threads)), Arena()
        self._captured: list[tuple[bytes, Any]] | None = None  # a list while a step is being captured
        self._num_weights = 0
        self._int16_inputs = self._sorted_inputs = torch.empty(0)
        for kernel in FLOAT32_KERNELS:
            address_of(kernel, "")
        address_of(kv_cache.rotate_and_store, self._kv_element)
        address_of(attention.attention, self._kv_element)

    def _run(self, kernel: Kernel, items: int, arguments: Any, stored: str = "") -> None:
        if items:
            operation = encode_operation(address_of(kernel, stored), items, arguments)
            if self._captured is None:
                self._threads.run(operation)
            else:
                self._captured.append((operation, arguments))

    def buckets(self, max_rows: int) -> list[int]:
        quick_rows = MAX_CAPTURED_PRODUCTS // max(1, self._num_weights)
        return list(range(1, min(max_rows, MAX_CAPTURED_ROWS, quick_rows) + 1))

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        captured = self._captured = []
        try:
            with _RefuseTorchOperations():  # type: ignore[no-untyped-call]
                step()
        finally:
            self._captured = None
        program = b"".join(operation for operation, _ in captured)
        return CapturedStep(self._threads, program, [arguments for _, arguments in captured])

    def pack(self, weight: Weight) -> PanelWeight:
        if weight.encoding:
            weight = Weight(weight.dequantize(), weight.bias)
        element, outputs, inputs = _element(weight.values.dtype), weight.outputs, weight.inputs
        groups = 1 if weight.scales is None else weight.scales.shape[1]
        source, group_size = weight.values, inputs if groups == 1 else weight.group_size
        if element == "int8" and _can_multiply_as_integers(inputs, group_size):
            source, element = source.clone(memory_format=torch.contiguous_format).view(torch.int16), INT8_PAIR
            address_of(linear.round_to_int16, "")
        self._num_weights += outputs * inputs
        address_of(linear.linear, element)
        address_of(weights.embed, element)
        self._threads.reserve_scratch(linear.scratch_floats(inputs))
        bias = self._arena.take(ceil_div(outputs, TILE_COLUMNS) * TILE_COLUMNS, torch.float32)
        if weight.bias is not None:
            bias[:outputs] = weight.bias
        return PanelWeight(
            values=self._to_panels(source, element),
            scales=None if weight.scales is None else self._to_panels(weight.scales.float(), "float32"),
            bias=bias,
            element=element,
            outputs=outputs,
            inputs=inputs,
            group_size=group_size,
            groups=groups,
        )

    def _to_panels(self, matrix: Tensor, element: str) -> Tensor:
        outputs, inputs = matrix.shape
        panels = self._arena.take(ceil_div(outputs, TILE_COLUMNS) * TILE_COLUMNS * inputs, matrix.dtype)
        arguments = weights.PackArgs(panels, matrix, matrix.stride(0), matrix.stride(1), outputs, inputs)
        self._run(weights.pack, ceil_div(outputs, LANES), arguments, element)
        return panels

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> PackedKV:
        memory, panels = (
            reserve(num_blocks * self.block_bytes(kv_heads, head_size)),
            BLOCK_SIZE * pad_to_lanes(head_size),
        )
        return PackedKV(memory, kv_heads, head_size, block_stride=panels, keys_to_values=num_blocks * panels)

    def view_cache(self, memory: Tensor, kv_heads: int, head_size: int) -> PackedKV:
        block_stride, panels = memory.stride(0) // self.kv_dtype.itemsize, BLOCK_SIZE * pad_to_lanes(head_size)
        return PackedKV(memory, kv_heads, head_size, block_stride, keys_to_values=panels)

    def block_bytes(self, kv_heads: int, head_size: int) -> int:
        return 2 * BLOCK_SIZE * kv_heads * pad_to_lanes(head_size) * self.kv_dtype.itemsize

    def embed(self, out: Tensor, table: PanelWeight, ids: Tensor, first_id: int = 0, add: bool = False) -> None:
        arguments = weights.EmbedArgs(
            out=out,
            ids=ids,
            values=table.values,
            scales=table.scales,
            has_scales=table.scales is not None,
            outputs=table.outputs,
            inputs=table.inputs,
            group_size=table.group_size,
            groups=table.groups,
            first_id=first_id,
            add=add,
        )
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
        arguments = rowwise.NormArgs(
            out=out,
            x=x,
            residual=residual,
            weight=weight,
            bias=bias,
            has_residual=residual is not None,
            has_bias=bias is not None,
            centered=centered,
            size=size,
            groups=width // size,
            eps=eps,
        )
        self._run(rowwise.norm, rows, arguments)

    def linear(self, out: Tensor, x: Tensor, weight: PanelWeight) -> None:
        rows, inputs = x.shape
        if (rows, weight.outputs, inputs) != (*out.shape, weight.inputs):
            raise ValueError(f"cannot multiply {x.shape} by [{weight.outputs}, {weight.inputs}].T into {out.shape}")
        if weight.element == INT8_PAIR:
            x = self._round_to_int16(x, weight)
        self._run(*self._product(out, x, weight, rows))

    def _product(self, out: Tensor | None, x: Tensor | None, weight: PanelWeight, rows: int) -> Operation:
        inputs, group_size = weight.inputs, weight.group_size
        if weight.element == INT8_PAIR:
            inputs, group_size = inputs // 2, group_size // 2
        item_rows = linear.rows_per_item(max(1, rows), inputs)
        arguments = linear.LinearArgs(
            out=out,
            x=x,
            values=weight.values,
            scales=weight.scales,
            bias=weight.bias,
            rows=rows,
            outputs=weight.outputs,
            inputs=inputs,
            group_size=group_size,
            groups=weight.groups,
            item_rows=item_rows,
        )
        items = ceil_div(rows, item_rows) * ceil_div(weight.outputs, TILE_COLUMNS)
        return Operation(linear.linear, items, arguments, weight.element)

    def _round_to_int16(self, x: Tensor, weight: PanelWeight) -> Tensor:
        """The result is valid until the next product. A captured step keeps the buffer that it was made with."""
        rows, width = x.shape[0], pad_to_lanes(weight.inputs // 2 + weight.groups)
        if rows * width > self._int16_inputs.numel():
            self._int16_inputs = reserve(4 << (rows * width).bit_length()).view(torch.float32)
        out = self._int16_inputs[: rows * width].view(rows, width)
        arguments = linear.RoundArgs(out, x, weight.inputs, weight.group_size, weight.groups)
        self._run(linear.round_to_int16, rows, arguments)
        return out

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraWeights, adapter_indices: Tensor) -> None:
        arguments = LoraArgs(
            out=out,
            x=x,
            a=lora.a,
            b=lora.b,
            ranks=lora.ranks,
            adapter_indices=adapter_indices,
            a_adapter_stride=lora.a.stride(0),
            b_adapter_stride=lora.b.stride(0),
            inputs=x.shape[1],
            outputs=out.shape[1],
        )
        self._run(add_lora, x.shape[0], arguments)

    def group_experts(self, experts: Sequence[PanelWeight], top_k: int) -> PackedExperts:
        first = experts[0]
        self._num_weights -= max(0, len(experts) - top_k) * first.outputs * first.inputs  # A row does not read these.
        max_rows = linear.rows_per_item(1 << 16, first.inputs)
        return PackedExperts.of(experts, [self._product(None, None, each, max_rows) for each in experts])

    def route(self, routing: Routing, logits: Tensor, options: RouterOptions) -> None:
        arguments = experts.RouteArgs(
            expert_ids=routing.expert_ids,
            weights=routing.weights,
            logits=logits,
            experts=logits.shape[1],
            top_k=routing.expert_ids.shape[1],
            has_bias=options.bias is not None,
            has_expert_scales=options.expert_scales is not None,
            **vars(options),
        )
        self._run(experts.route, len(logits), arguments)

    def sort_by_expert(self, routing: Routing, first_expert: int, adapter_indices: Tensor | None) -> None:
        arguments = experts.SortArgs(
            expert_ids=routing.expert_ids,
            places=routing.places,
            starts=routing.starts,
            source_rows=routing.source_rows,
            adapter_indices=routing.adapter_indices,
            row_adapters=adapter_indices,
            has_adapters=adapter_indices is not None,
            pairs=routing.expert_ids.numel(),
            top_k=routing.expert_ids.shape[1],
            first_expert=first_expert,
            held=len(routing.starts) - 1,
        )
        self._run(experts.sort_by_expert, 1, arguments)

    def grouped_linear(self, out: Tensor, x: Tensor, weight: PackedExperts, routing: Routing, gather: bool) -> None:
        if gather:
            size = len(out) * x.shape[1]
            if size > self._sorted_inputs.numel():
                self._sorted_inputs = reserve(4 << size.bit_length()).view(torch.float32)
            rows, x = x, self._sorted_inputs[:size].view(len(out), x.shape[1])
            self.gather_rows(x, rows, routing.source_rows)
        if weight.weights[0].element == INT8_PAIR:
            x = self._round_to_int16(x, weight.weights[0])
        for operation in grouped_product(out, x, weight, routing, self._threads.threads):
            self._run(*operation)

    def combine(self, out: Tensor, x: Tensor, routing: Routing, add: bool) -> None:
        (rows, width), top_k = out.shape, routing.places.shape[1]
        self._run(
            experts.combine, rows, experts.CombineArgs(out, x, routing.places, routing.weights, top_k, width, add)
        )

    def activate(self, out: Tensor, x: Tensor, kind: Activation, multiplier: Tensor | None = None) -> None:
        rows, width = out.shape
        arguments = rowwise.ActivateArgs(
            out, x, multiplier, has_multiplier=multiplier is not None, width=width, kind=rowwise.ACTIVATIONS.index(kind)
        )
        self._run(rowwise.activate, rows, arguments)

    def add(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        self._run(rowwise.add, out.shape[0], rowwise.AddArgs(out, x, y, width=out.shape[1]))

    def clamp(self, x: Tensor, limit: float) -> None:
        self._run(rowwise.copy, x.shape[0], rowwise.CopyArgs(x, x, width=x.shape[1], limit=limit))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._run(rowwise.soft_cap_row, x.shape[0], rowwise.SoftCapArgs(x, width=x.shape[1], cap=cap))

    def scale(self, x: Tensor, factor: float, row_factors: Tensor | None = None) -> None:
        arguments = rowwise.CopyArgs(
            x, x, width=x.shape[1], row_factors=row_factors, has_row_factors=row_factors is not None, factor=factor
        )
        self._run(rowwise.copy, x.shape[0], arguments)

    def gather_rows(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        self._run(rowwise.copy, out.shape[0], rowwise.CopyArgs(out, x, width=out.shape[1], rows=rows, has_rows=True))

    def rotate(self, q: Tensor, head_size: int, rotary: Rotary, positions: Tensor) -> None:
        arguments = kv_cache.RotateAndStoreArgs(
            head_size=head_size,
            q=q,
            heads=q.shape[1] // head_size,
            table=rotary.table,
            axes=rotary.axes,
            positions=positions,
            half=rotary.axes.shape[0],
        )
        self._run(kv_cache.rotate_and_store, q.shape[0], arguments, self._kv_element)

    def rotate_and_store(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor,
        cache: PackedKV,
        cache_indices: Tensor,
        rotary: Rotary | None = None,
        positions: Tensor | None = None,
    ) -> None:
        arguments = kv_cache.RotateAndStoreArgs(
            head_size=cache.head_size,
            q=q,
            heads=0 if q is None else q.shape[1] // cache.head_size,
            table=rotary.table if rotary else None,
            axes=rotary.axes if rotary else None,
            positions=positions,
            half=rotary.axes.shape[0] if rotary else 0,
            k=k,
            v=v,
            kv_heads=cache.kv_heads,
            cache=cache.data,
            cache_indices=cache_indices,
            block_stride=cache.block_stride,
            keys_to_values=cache.keys_to_values,
        )
        self._run(kv_cache.rotate_and_store, k.shape[0], arguments, self._kv_element)

    def attention(
        self, out: Tensor, q: Tensor, cache: PackedKV, metadata: AttentionMetadata, options: AttentionOptions
    ) -> None:
        rows, width = q.shape
        group, sequences = width // (cache.head_size * cache.kv_heads), metadata.query_starts.shape[0] - 1
        self._threads.reserve_scratch(attention.scratch_floats(group, cache.head_size))
        arguments = attention.AttentionArgs(
            out=out,
            q=q,
            cache=cache.data,
            query_starts=metadata.query_starts,
            table_rows=metadata.table_rows,
            block_table=metadata.block_table,
            key_starts=metadata.key_starts,
            key_ends=metadata.key_ends,
            sequences=sequences,
            rows=rows,
            item_rows=attention.rows_per_item(group),
            block_stride=cache.block_stride,
            keys_to_values=cache.keys_to_values,
            group=group,
            head_size=cache.head_size,
            scale=options.scale,
            soft_cap=options.soft_cap,
            slopes=options.slopes,
            has_slopes=options.slopes is not None,
        )
        self._run(attention.attention, rows * cache.kv_heads if sequences else 0, arguments, self._kv_element)

    def sample(self, out: Tensor, logits: Tensor, rows: SamplingMetadata) -> None:
        count, vocabulary = logits.shape
        self._threads.reserve_scratch(sampling.scratch_floats(vocabulary))
        self._run(sampling.sample, count, sampling.SampleArgs(out, logits, vocabulary=vocabulary, **vars(rows)))

    def gather_logprobs(self, out: LogprobsTensors, logits: Tensor, ids: Tensor) -> None:
        rows, vocabulary = logits.shape
        arguments = sampling.LogprobsArgs(
            logits=logits, ids=ids, vocabulary=vocabulary, k=out.top_ids.shape[1], **vars(out)
        )
        self._run(sampling.gather_logprobs, rows, arguments)
