"""Encodes each operation of the kernel interface for the thread pool, and runs it at once or records it for replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from baton_engine.kernels.cpu.compiler import Kernel, address_of
from baton_engine.kernels.cpu.experts import PackedExperts
from baton_engine.kernels.cpu.language.processor import PROCESSOR
from baton_engine.kernels.cpu.language.vectors import pad_to_lanes
from baton_engine.kernels.cpu.memory import Workspace, reserve
from baton_engine.kernels.cpu.operations import attention, experts, kv_cache, pooling, recurrence, rowwise, sampling
from baton_engine.kernels.cpu.operations.kv_cache import PackedKV
from baton_engine.kernels.cpu.operations.lora import LoraArgs, add_lora
from baton_engine.kernels.cpu.products import CpuWeight, Products, element_name
from baton_engine.kernels.cpu.thread_pool import ThreadPool, encode_operation
from baton_engine.kernels.interface import (
    Activation,
    AttentionMetadata,
    AttentionOptions,
    Kernels,
    LogprobsTensors,
    LoraWeights,
    PoolKind,
    Rotary,
    SamplingMetadata,
    Target,
    storage_dtypes,
)
from baton_engine.kernels.recurrence import ConvWeights, ScanWeights, StateMetadata
from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.kernels.weight import Weight
from baton_engine.sizes import ceil_div
from baton_shared.prefix import BLOCK_SIZE

KV_DTYPES = (torch.float32, torch.float16, torch.float8_e4m3fn)
MAX_CAPTURED_ROWS = 64  # up to this, each number of rows has a capture of its own
# Rows times weights: about a second's work. A replay reports no progress, so a long one would look like a stall.
MAX_CAPTURED_PRODUCTS = 50_000_000_000
MAX_PROMPT_ROWS, TOKEN_BUCKET_ROWS = 512, 4  # of the captured steps that read prompts
POOLING_BUCKET_ROWS = 8  # Python would take a tenth of a small encoder's step.
FLOAT32_KERNELS: tuple[Kernel, ...] = (
    rowwise.norm,
    rowwise.activate,
    rowwise.copy,
    rowwise.add,
    rowwise.soft_cap_row,
    add_lora,
    attention.merge_splits,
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


def _encode_sampling(out: Tensor, logits: Tensor, rows: SamplingMetadata) -> tuple[bytes, sampling.SampleArgs]:
    arguments = sampling.SampleArgs(out, logits, vocabulary=logits.shape[1], **vars(rows))
    return encode_operation(address_of(sampling.sample, ""), len(logits), arguments), arguments


class CpuKernels(Kernels):
    """Kernels that read weights are compiled by `pack`, for the types that a model has, and all others at once."""

    name = "cpu"
    activation_dtype = torch.float32

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        _, self.kv_dtype = storage_dtypes("cpu", target)
        if self.kv_dtype not in KV_DTYPES or target.device.type != "cpu":  # `choose_kernels` tells the user.
            raise ValueError(f"the cpu back end has no KV cache of {self.kv_dtype} on {target.device}")
        self._kv_element = element_name(self.kv_dtype)
        self._threads = ThreadPool(max(1, target.threads))
        self.bfloat16_products = target.bfloat16_products and PROCESSOR.has("avx512bf16")
        self._products = Products(self._threads, self._run, self.bfloat16_products)
        self._captured: list[tuple[bytes, Any]] | None = None  # a list while a step is being captured
        self._num_weights = 0
        self._partials = Workspace()
        # Step after step samples with the same tensors, and by then the weights have pushed torch out of the caches.
        self._encode_sampling = lru_cache(maxsize=8)(_encode_sampling)
        for kernel in FLOAT32_KERNELS:
            address_of(kernel, "")
        address_of(kv_cache.rotate_and_store, self._kv_element)
        address_of(attention.attention, self._kv_element)

    def _run(self, kernel: Kernel, items: int, arguments: Any, stored: str = "") -> None:
        if items:
            self._submit(encode_operation(address_of(kernel, stored), items, arguments), arguments)

    def _submit(self, operation: bytes, arguments: Any) -> None:
        if self._captured is None:
            self._threads.run(operation)
        else:
            self._captured.append((operation, arguments))

    def buckets(self, max_rows: int) -> list[int]:
        quick_rows = MAX_CAPTURED_PRODUCTS // max(1, self._num_weights)
        return list(range(1, min(max_rows, MAX_CAPTURED_ROWS, quick_rows) + 1))

    def token_buckets(self, max_rows: int) -> list[int]:
        """Python would take up to a tenth of a small model's prompt. Short steps are not padded at all."""
        sizes = range(1, min(max_rows, MAX_CAPTURED_PRODUCTS // max(1, self._num_weights), MAX_PROMPT_ROWS) + 1)
        return [rows for rows in sizes if rows <= MAX_CAPTURED_ROWS or rows % TOKEN_BUCKET_ROWS == 0]

    def pooling_buckets(self, max_rows: int) -> list[int]:
        quick_rows = MAX_CAPTURED_PRODUCTS // max(1, self._num_weights)
        return list(range(POOLING_BUCKET_ROWS, min(max_rows, MAX_PROMPT_ROWS, quick_rows) + 1, POOLING_BUCKET_ROWS))

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        captured = self._captured = []
        try:
            with _RefuseTorchOperations():  # type: ignore[no-untyped-call]
                step()
        finally:
            self._captured = None
        program = b"".join(operation for operation, _ in captured)
        return CapturedStep(self._threads, program, [arguments for _, arguments in captured])

    def pack(self, weight: Weight) -> CpuWeight:
        self._num_weights += weight.outputs * weight.inputs
        return self._products.pack(weight)

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int, latent_size: int = 0) -> PackedKV:
        memory = reserve(num_blocks * self.block_bytes(kv_heads, head_size, latent_size))
        panels = BLOCK_SIZE * pad_to_lanes(head_size)
        keys_to_values = 0 if latent_size else num_blocks * panels
        return PackedKV(memory, kv_heads, head_size, panels, keys_to_values, latent_size)

    def view_cache(self, memory: Tensor, kv_heads: int, head_size: int, latent_size: int = 0) -> PackedKV:
        block_stride = memory.stride(0) // self.kv_dtype.itemsize
        keys_to_values = 0 if latent_size else BLOCK_SIZE * pad_to_lanes(head_size)
        return PackedKV(memory, kv_heads, head_size, block_stride, keys_to_values, latent_size)

    def block_bytes(self, kv_heads: int, head_size: int, latent_size: int = 0) -> int:
        return super().block_bytes(kv_heads, pad_to_lanes(head_size), latent_size)

    def embed(self, out: Tensor, table: CpuWeight, ids: Tensor, first_id: int = 0, add: bool = False) -> None:
        self._products.embed(out, table, ids, first_id, add)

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

    def linear(self, out: Tensor, x: Tensor, weight: CpuWeight) -> None:
        self._products.linear(out, x, weight)

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraWeights, adapter_indices: Tensor) -> None:
        inputs, outputs = x.shape[1] // lora.heads, out.shape[1] // lora.heads
        arguments = LoraArgs(
            out=out,
            x=x,
            a=lora.a,
            b=lora.b,
            ranks=lora.ranks,
            adapter_indices=adapter_indices,
            a_adapter_stride=lora.a.stride(0),
            b_adapter_stride=lora.b.stride(0),
            a_head_stride=inputs if lora.a.shape[2] > inputs else 0,
            b_head_stride=outputs if lora.b.shape[2] > outputs else 0,
            heads=lora.heads,
            inputs=inputs,
            outputs=outputs,
        )
        self._run(add_lora, x.shape[0] * lora.heads, arguments)

    def group_experts(self, experts: Sequence[CpuWeight], top_k: int) -> PackedExperts:
        first = experts[0]
        self._num_weights -= max(0, len(experts) - top_k) * first.outputs * first.inputs  # A row does not read these.
        return self._products.group_experts(experts)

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
        self._products.grouped_linear(out, x, weight, routing, gather)

    def combine(self, out: Tensor, x: Tensor, routing: Routing, add: bool) -> None:
        (rows, width), top_k = out.shape, routing.places.shape[1]
        self._run(
            experts.combine, rows, experts.CombineArgs(out, x, routing.places, routing.weights, top_k, width, add)
        )

    def activate(self, out: Tensor, x: Tensor, kind: Activation, multiplier: Tensor | None = None) -> None:
        rows, width = out.shape
        columns = rowwise.columns_per_item(rows, width, self._threads.threads)
        arguments = rowwise.ActivateArgs(
            out,
            x,
            multiplier,
            has_multiplier=multiplier is not None,
            width=width,
            kind=rowwise.ACTIVATIONS.index(kind),
            item_columns=columns,
        )
        self._run(rowwise.activate, rows * ceil_div(width, columns), arguments)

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

    def pool(self, out: Tensor, x: Tensor, spans: Tensor, kind: PoolKind) -> None:
        arguments = pooling.PoolArgs(out, x, spans, width=x.shape[1], kind=pooling.POOL_KINDS.index(kind))
        self._run(pooling.pool, len(out) * ceil_div(x.shape[1], pooling.ITEM_COLUMNS), arguments)

    def rotate(self, q: Tensor, head_size: int, rotary: Rotary, positions: Tensor) -> None:
        arguments = kv_cache.RotateAndStoreArgs(
            head_size=head_size,
            q=q,
            heads=q.shape[1] // head_size,
            table=rotary.table,
            axes=rotary.axes,
            positions=positions,
            half=rotary.axes.shape[0],
            rows=len(q),
        )
        self._run(kv_cache.rotate_and_store, q.shape[0], arguments, self._kv_element)

    def rotate_and_store(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor | None,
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
            rows=len(k),
            item_rows=kv_cache.rows_per_item(len(k), self._threads.threads),
            k=k,
            v=v,
            kv_heads=cache.kv_heads,
            cache=cache.data,
            cache_indices=cache_indices,
            block_stride=cache.block_stride,
            keys_to_values=cache.keys_to_values,
        )
        self._run(kv_cache.rotate_and_store, ceil_div(len(k), arguments.item_rows), arguments, self._kv_element)

    def attention(
        self, out: Tensor, q: Tensor, cache: PackedKV, metadata: AttentionMetadata, options: AttentionOptions
    ) -> None:
        rows, heads, sequences = q.shape[0], q.shape[1] // cache.head_size, metadata.query_starts.shape[0] - 1
        group = heads // cache.kv_heads
        if cache.latent_size:
            group = attention.latent_group(heads, rows, self._threads.threads)
        if not rows or not sequences:
            return
        splits = attention.count_splits(rows, metadata.max_rows, heads, group, self._threads.threads)
        chunks = ceil_div(metadata.block_table.shape[1] * BLOCK_SIZE, attention.CHUNK_KEYS) if splits > 1 else 0
        self._threads.reserve_scratch(attention.scratch_floats(group, cache.head_size, cache.latent_size))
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
            latent_size=cache.latent_size,
            scale=options.scale,
            soft_cap=options.soft_cap,
            slopes=options.slopes,
            has_slopes=options.slopes is not None,
            sinks=options.sinks,
            has_sinks=options.sinks is not None,
            distance_bias=options.distance_bias,
            zero_distance=0 if options.distance_bias is None else options.distance_bias.shape[1] // 2,
            splits=splits,
            partials=self._partials.floats(chunks * rows * heads * attention.partial_floats(cache.head_size)),
            heads=heads,
        )
        self._run(attention.attention, rows * (heads // group) * splits, arguments, self._kv_element)
        if splits > 1:
            pieces = ceil_div(cache.latent_size or cache.head_size, attention.MERGED_COLUMNS)
            self._run(attention.merge_splits, rows * heads * pieces, arguments)

    def new_state_pages(self, num_pages: int, floats: int) -> Tensor:
        address_of(recurrence.causal_conv, "")
        address_of(recurrence.recurrent_scan, "")
        return reserve(4 * num_pages * floats, huge_pages=True).view(torch.float32).view(num_pages, floats)

    def causal_conv(
        self,
        out: Tensor,
        x: Tensor,
        weights: ConvWeights,
        pages: Tensor,
        metadata: StateMetadata,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self._run(recurrence.causal_conv, *recurrence.conv_work(out, x, weights, pages, metadata, gates))

    def recurrent_scan(
        self,
        out: Tensor,
        qkv: tuple[Tensor, Tensor, Tensor],
        steps: Tensor,
        betas: Tensor | None,
        weights: ScanWeights,
        pages: Tensor,
        metadata: StateMetadata,
    ) -> None:
        self._run(recurrence.recurrent_scan, *recurrence.scan_work(out, qkv, steps, betas, weights, pages, metadata))

    def sample(self, out: Tensor, logits: Tensor, rows: SamplingMetadata) -> None:
        operation, arguments = self._encode_sampling(out, logits, rows)
        self._threads.reserve_scratch(sampling.scratch_floats(arguments.vocabulary))
        self._submit(operation, arguments)

    def gather_logprobs(self, out: LogprobsTensors, logits: Tensor, ids: Tensor) -> None:
        rows, vocabulary = logits.shape
        arguments = sampling.LogprobsArgs(
            logits=logits, ids=ids, vocabulary=vocabulary, k=out.top_ids.shape[1], **vars(out)
        )
        self._run(sampling.gather_logprobs, rows, arguments)
