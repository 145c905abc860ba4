"""Binds the Triton kernels to the kernel interface."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton_engine.kernels.compile_cache import place_triton_cache
from baton_engine.kernels.interface import (
    Activation,
    AttentionMetadata,
    AttentionOptions,
    LogprobsTensors,
    LoraWeights,
    PoolKind,
    Rotary,
    SamplingMetadata,
    Target,
)
from baton_engine.kernels.recurrence import ConvWeights, ScanWeights, StateMetadata
from baton_engine.kernels.reference import ReferenceKernels
from baton_engine.kernels.reference.attention import PagedKV
from baton_engine.kernels.reference.experts import ExpertStack
from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.kernels.triton import (
    attention,
    elementwise,
    experts,
    graphs,
    linear,
    logprobs,
    norm,
    recurrence,
    sampling,
)
from baton_engine.kernels.triton.chip import Chip, require_launcher
from baton_engine.kernels.triton.linear_plan import choose_tile
from baton_engine.kernels.triton.lora import add_lora
from baton_engine.kernels.triton.pooling import pool
from baton_engine.kernels.triton.rotary import rotate, rotate_and_store
from baton_engine.kernels.weight import Weight


class TritonKernels(ReferenceKernels):
    """Keeps the reference's types and its layouts of weights and pool, so any operation can fall back to it.

    On a CPU that makes the activations float32, in which the interpreter's `tl.dot` is right; in bfloat16 it is not.
    """

    name = "triton"

    def __init__(self, target: Target, chip: Chip | None = None) -> None:
        super().__init__(target)
        place_triton_cache()
        self.chip = chip or Chip.of(target.device)
        self.deterministic = target.deterministic
        self._recorder = None
        if target.device.type == "cuda":
            require_launcher(self.chip, target.device)
            self._recorder = graphs.GraphRecorder(target.device)
            # By default cuBLAS may add up the parts of a product in 16 bits.
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def embed(self, out: Tensor, table: Weight, ids: Tensor, first_id: int = 0, add: bool = False) -> None:
        elementwise.embed(self.chip, out, table, ids, first_id, add)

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
        norm.norm(self.chip, out, x, weight, bias, eps, centered, residual)

    def linear(self, out: Tensor, x: Tensor, weight: Weight) -> None:
        if self.deterministic or weight.scales is not None or out.dtype != x.dtype:
            linear.linear(self.chip, out, x, weight, choose_tile(self.chip, len(x), weight, self.deterministic))
        elif weight.bias is None:
            torch.mm(x, weight.values.T, out=out)  # cuBLAS is tuned for each chip, and picks its method by the batch.
        else:
            torch.addmm(weight.bias.to(x.dtype), x, weight.values.T, out=out)

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraWeights, adapter_indices: Tensor) -> None:
        add_lora(self.chip, out, x, lora, adapter_indices)

    def route(self, routing: Routing, logits: Tensor, options: RouterOptions) -> None:
        experts.route(self.chip, routing, logits, options)

    def sort_by_expert(self, routing: Routing, first_expert: int, adapter_indices: Tensor | None) -> None:
        experts.sort_by_expert(self.chip, routing, first_expert, adapter_indices)

    def grouped_linear(self, out: Tensor, x: Tensor, weight: ExpertStack, routing: Routing, gather: bool) -> None:
        if weight.joined is None:
            raise NotImplementedError("the experts of one layer are not all stored alike")
        source_rows = routing.source_rows if gather else None
        if weight.input_orders is not None:
            places = torch.arange(len(out), dtype=torch.int32, device=self.device)
            owners = torch.searchsorted(routing.starts[1:-1], places, right=True, out_int32=True)
            x, source_rows = elementwise.gather_columns(self.chip, x, weight.input_orders, owners, source_rows), None
        tile = choose_tile(self.chip, len(out), weight.joined, self.deterministic, len(weight.experts))
        linear.linear(self.chip, out, x, weight.joined, tile, routing.starts, source_rows)

    def combine(self, out: Tensor, x: Tensor, routing: Routing, add: bool) -> None:
        experts.combine(self.chip, out, x, routing, add)

    def activate(self, out: Tensor, x: Tensor, kind: Activation, multiplier: Tensor | None = None) -> None:
        elementwise.activate(self.chip, out, x, kind, multiplier)

    def add(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        elementwise.add(self.chip, out, x, y)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        elementwise.soft_cap(self.chip, x, cap)

    def clamp(self, x: Tensor, limit: float) -> None:
        elementwise.clamp(self.chip, x, limit)

    def scale(self, x: Tensor, factor: float, row_factors: Tensor | None = None) -> None:
        elementwise.scale(self.chip, x, factor, row_factors)

    def gather_rows(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        elementwise.gather_rows(self.chip, out, x, rows)

    def pool(self, out: Tensor, x: Tensor, spans: Tensor, kind: PoolKind) -> None:
        pool(self.chip, out, x, spans, kind)

    def rotate(self, q: Tensor, head_size: int, rotary: Rotary, positions: Tensor) -> None:
        rotate(self.chip, q, head_size, rotary, positions)

    def rotate_and_store(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor | None,
        cache: PagedKV,
        cache_indices: Tensor,
        rotary: Rotary | None = None,
        positions: Tensor | None = None,
    ) -> None:
        rotate_and_store(self.chip, q, k, v, cache, cache_indices, rotary, positions)

    def attention(
        self, out: Tensor, q: Tensor, cache: PagedKV, metadata: AttentionMetadata, options: AttentionOptions
    ) -> None:
        attention.attention(self.chip, out, q, cache, metadata, options, self.deterministic)

    def causal_conv(
        self,
        out: Tensor,
        x: Tensor,
        weights: ConvWeights,
        pages: Tensor,
        metadata: StateMetadata,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        recurrence.causal_conv(self.chip, out, x, weights, pages, metadata, gates)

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
        recurrence.recurrent_scan(self.chip, out, qkv, steps, betas, weights, pages, metadata, self.deterministic)

    def sample(self, out: Tensor, logits: Tensor, rows: SamplingMetadata) -> None:
        sampling.sample(self.chip, out, logits, rows)

    def gather_logprobs(self, out: LogprobsTensors, logits: Tensor, ids: Tensor) -> None:
        logprobs.gather_logprobs(self.chip, out, logits, ids)

    def buckets(self, max_rows: int) -> list[int]:
        # The interpreter captures nothing, and pads only so that padded steps can be tested.
        return graphs.buckets(graphs.DECODE_BUCKETS, min(max_rows, 4) if self.device.type == "cpu" else max_rows)

    def token_buckets(self, max_rows: int) -> list[int]:
        return graphs.buckets(graphs.TOKEN_BUCKETS, min(max_rows, 16) if self.device.type == "cpu" else max_rows)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return self._recorder.capture(step) if self._recorder else step
