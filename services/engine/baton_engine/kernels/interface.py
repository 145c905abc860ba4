"""The operations that a back end provides. Models and the runner know nothing else about it.

Every operation writes into buffers that its caller owns. A matrix is [rows, columns] with adjacent columns and any
row stride, so a range of columns is a valid argument. Activations have the back end's `activation_dtype`, logits
are float32 and indices are int32. Any width and head count is allowed, and any head size up to MAX_HEAD_SIZE.

A *latent* cache has one KV head and stores no values: a key's last `latent_size` columns are also its value. Those may
number MAX_HEAD_SIZE, and the columns before them MAX_LATENT_ROTARY.

A back end that promises batch invariance has one fixed order of summation for each output, whatever the other rows,
the number of rows and the number of threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from baton_engine.kernels.recurrence import ConvWeights, ScanWeights, StateMetadata
from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.kernels.weight import Weight
from baton_shared.prefix import BLOCK_SIZE

MAX_HEAD_SIZE = 512
DISTANCE_MARGIN = BLOCK_SIZE  # A kernel may read so far beyond the distances that occur in `distance_bias`.
MAX_LATENT_ROTARY = 64
# gpt-oss's "clamped_swiglu" is g * sigmoid(ALPHA * g) with g = min(x, LIMIT). Its multiplier m counts as
# 1 + clamp(m, -LIMIT, LIMIT).
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "softplus", "clamped_swiglu"]
PoolKind: TypeAlias = Literal["mean", "mean_sqrt_len_tokens", "weightedmean", "max"]
PackedWeight: TypeAlias = Any  # a `Weight` in the layout of the back end that packed it
GroupedWeight: TypeAlias = Any  # one projection of several experts, in the layout of the back end that grouped them
KVCache: TypeAlias = Any  # one layer's part of the paged KV cache, in the layout of the back end that made it


@dataclass(frozen=True)
class Target:
    """Where and how a back end runs."""

    device: torch.device
    dtype: torch.dtype  # of the weights that are not quantized
    threads: int = 1
    kv_dtype: torch.dtype | None = None  # None leaves it to the back end
    deterministic: bool = False
    bfloat16_products: bool = False  # a CPU may round a product's inputs to bfloat16, where that is faster


def storage_dtypes(backend: str, target: Target) -> tuple[torch.dtype, torch.dtype]:
    """The types in which a back end keeps its weights, unless they are 8-bit, and its KV cache.

    It is no method of `Kernels`, since `baton check` asks too, and making a back end would compile it.
    """
    if backend == "cpu":
        return target.dtype, target.kv_dtype or (torch.float32 if target.dtype == torch.float32 else torch.float16)
    # Most processors have no 16-bit arithmetic, so there float32 is faster as well as more exact.
    dtype = torch.float32 if target.device.type == "cpu" else target.dtype
    return dtype, target.kv_dtype or dtype


def block_elements(kv_heads: int, head_size: int, latent_size: int) -> int:
    """The numbers that one layer keeps in a block of the KV pool."""
    return (1 if latent_size else 2) * BLOCK_SIZE * kv_heads * head_size


@dataclass(frozen=True)
class AttentionMetadata:
    """Which keys each row attends to. Self-attention, a sliding window and cross-attention differ only in this.

    Key j of sequence s lies in block `block_table[table_rows[s], j // BLOCK_SIZE]`. The cache outside a row's range
    may hold anything, NaN included, and table entries past a sequence's keys are valid but meaningless.
    """

    query_starts: Tensor  # [sequences + 1]: sequence s owns the rows from query_starts[s] to query_starts[s + 1]
    table_rows: Tensor  # [sequences]
    block_table: Tensor  # [slots, blocks]
    key_starts: Tensor  # [rows]
    key_ends: Tensor  # [rows], exclusive; a row with an empty range, such as padding, gets zeros
    max_rows: int  # no sequence has more rows than this
    max_keys: int  # no key end is above this


@dataclass(frozen=True)
class AttentionOptions:
    """How a product of a query and a key becomes a score: it is scaled, then capped, and then biased."""

    scale: float
    slopes: Tensor | None = None  # float32 [heads]: ALiBi adds slope * (j - the row's last key) to the score of key j
    soft_cap: float = 0.0  # unless this is 0, a score s becomes soft_cap * tanh(s / soft_cap)
    sinks: Tensor | None = None  # float32 [heads]: each joins the softmax as one more score, whose value is zero
    # Contiguous float32 [heads, 2n]: column n + j - i is added to the score of key j for row i of its sequence.
    distance_bias: Tensor | None = None


@dataclass(frozen=True)
class Rotary:
    """Rotates columns i and i + size / 2 of each head, where `size` is the table's width and at most the head size."""

    table: Tensor  # float32 [positions, size]: the cosines, then the sines
    axes: Tensor  # [size / 2]: the row of `positions` that each frequency reads; all 0 except in M-RoPE


@dataclass(frozen=True)
class LoraWeights:
    """The adapters of one projection. Rows past an adapter's rank are never read.

    With several `heads`, the inputs and the outputs are that many equal runs, and each run is a projection of its own.
    A matrix that is only one run wide then serves them all.
    """

    a: Tensor  # activation dtype [adapters, max rank, inputs]
    b: Tensor  # activation dtype [adapters, max rank, outputs], with the adapter's scaling folded in
    ranks: Tensor  # [adapters]; 0 where the adapter leaves this projection alone
    heads: int = 1


@dataclass(frozen=True)
class SamplingMetadata:
    """How to draw one token from each row of logits.

    The order is: edits, mask, temperature, top_k, top_p, min_p, typical_p, then the largest sum of scaled logit and
    `reference.sampling.gumbel_noise`. Tokens that tie at a filter's threshold all stay. In a draw the lowest id wins
    a tie.
    """

    temperature: Tensor  # float32 [rows]: 0 is greedy, and any other value is at least 1e-5
    top_k: Tensor  # [rows]: 0 keeps all
    top_p: Tensor  # float32 [rows]: a token stays if the better ones hold less than this; the best always stays
    min_p: Tensor  # float32 [rows]
    typical_p: Tensor  # float32 [rows]
    noise_keys: Tensor  # [rows, 2]: 64 bits made from the seed, the choice and the position
    edit_starts: Tensor  # [rows + 1]: row r owns the edits from edit_starts[r] to edit_starts[r + 1]
    edit_ids: Tensor  # [edits], distinct within a row
    edit_penalties: Tensor  # float32 [edits]: divides a positive logit and multiplies a negative one
    edit_offsets: Tensor  # float32 [edits]: is added after that; -inf bans the token
    mask_rows: Tensor  # [rows]: the row of `masks` that applies, or -1
    masks: Tensor  # [any, ceil(vocabulary / 32)]: token t is allowed if bit t % 32 of word t // 32 is set


@dataclass(frozen=True)
class LogprobsTensors:
    """Where `Kernels.gather_logprobs` writes."""

    logprobs: Tensor  # float32 [rows], of the given tokens
    ranks: Tensor  # [rows]: 1 + the number of better tokens
    top_ids: Tensor  # [rows, k], best first and the lowest id first in a tie; k may be 0
    top_logprobs: Tensor  # float32 [rows, k]


class Kernels(ABC):
    """A back end."""

    name: str
    activation_dtype: torch.dtype
    kv_dtype: torch.dtype
    bfloat16_products = False  # whether it does what `Target.bfloat16_products` allows

    def __init__(self, target: Target) -> None:
        self.device = target.device
        self.fallbacks: list[str] = []  # the fast paths that this back end had to give up

    @abstractmethod
    def pack(self, weight: Weight) -> PackedWeight:
        """Copy a weight from host memory to the device, in the layout that `linear` and `embed` read.

        A quantized weight stays quantized, and the result holds no reference to `weight`.
        """

    @abstractmethod
    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int, latent_size: int = 0) -> KVCache:
        """Reserve one layer's keys and values. In host memory a block is not touched before it is used."""

    @abstractmethod
    def view_cache(self, memory: Tensor, kv_heads: int, head_size: int, latent_size: int = 0) -> KVCache:
        """A cache in the caller's memory: uint8 [blocks, `block_bytes`], with any row stride.

        Layers of different shapes can so take turns with the same bytes, block by block.
        """

    def block_bytes(self, kv_heads: int, head_size: int, latent_size: int = 0) -> int:
        """What one block of `new_cache` takes, padding included."""
        return block_elements(kv_heads, head_size, latent_size) * self.kv_dtype.itemsize

    @abstractmethod
    def embed(self, out: Tensor, table: PackedWeight, ids: Tensor, first_id: int = 0, add: bool = False) -> None:
        """out[r] = table[ids[r] - first_id], or += with `add`. An id outside the table gives zeros."""

    @abstractmethod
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
        """RMSNorm, or LayerNorm if `centered`, over each group of `len(weight)` columns. `out` may be `x`.

        With `residual`, first add x to it in place and then normalise that. `weight` and `bias` are float32.
        """

    @abstractmethod
    def linear(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        """out = x @ weight.T + bias, summed in float32. `out` may be float32 whatever the activations are."""

    @abstractmethod
    def add_lora(self, out: Tensor, x: Tensor, lora: LoraWeights, adapter_indices: Tensor) -> None:
        """out[r] += x[r] @ a[i].T @ b[i] with i = adapter_indices[r]. A row whose index is -1 keeps its bits."""

    @abstractmethod
    def group_experts(self, experts: Sequence[PackedWeight], top_k: int) -> GroupedWeight:
        """Take over packed weights of one shape, for `grouped_linear`. A row uses at most `top_k` of them."""

    @abstractmethod
    def route(self, routing: Routing, logits: Tensor, options: RouterOptions) -> None:
        """Choose and weigh each row's experts from float32 [rows, experts]. The ids are valid even for NaN logits."""

    @abstractmethod
    def sort_by_expert(self, routing: Routing, first_expert: int, adapter_indices: Tensor | None) -> None:
        """Sort the pairs of the experts that this rank holds, which are a run that starts at `first_expert`."""

    @abstractmethod
    def grouped_linear(self, out: Tensor, x: Tensor, weight: GroupedWeight, routing: Routing, gather: bool) -> None:
        """At each place p of the sorted order, out[p] is `linear` of x[p] with the weight of that place's expert.

        With `gather` it reads x[source_rows[p]] in place of x[p]. The places that are left over are not written.
        """

    @abstractmethod
    def combine(self, out: Tensor, x: Tensor, routing: Routing, add: bool) -> None:
        """out[r] = the sum of weights[r, j] * x[places[r, j]] over the pairs that have a place, or += with `add`.

        The terms are added in float32, in the order of j.
        """

    @abstractmethod
    def activate(self, out: Tensor, x: Tensor, kind: Activation, multiplier: Tensor | None = None) -> None:
        """out = f(x), or f(x) * multiplier, element by element. `out` may be either of the two."""

    @abstractmethod
    def add(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        """out = x + y. `out` may be either of the two."""

    @abstractmethod
    def clamp(self, x: Tensor, limit: float) -> None:
        """Clamp x to +-limit, in place."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap), in place. x may be float32 whatever the activations are."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float, row_factors: Tensor | None = None) -> None:
        """x[r] *= factor * row_factors[r], in place. `row_factors` is float32."""

    @abstractmethod
    def gather_rows(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        """out[r] = x[rows[r]]."""

    @abstractmethod
    def pool(self, out: Tensor, x: Tensor, spans: Tensor, kind: PoolKind) -> None:
        """Float32 out[r] reduces x[start:stop], where the contiguous spans[r] is (origin, start, stop).

        "weightedmean" gives row i the weight i - origin + 1. "mean_sqrt_len_tokens" divides the sum by the root of
        the number of rows.
        """

    @abstractmethod
    def rotate(self, q: Tensor, head_size: int, rotary: Rotary, positions: Tensor) -> None:
        """Rotate q in place, for a layer that reads another layer's keys. `positions` is [3, rows]."""

    @abstractmethod
    def rotate_and_store(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor | None,
        cache: KVCache,
        cache_indices: Tensor,
        rotary: Rotary | None = None,
        positions: Tensor | None = None,
    ) -> None:
        """Rotate q in place, and write rotated k and plain v to the cache. k is left undefined.

        v is None exactly if the cache is latent. `positions` is [3, rows].
        `cache_indices[r]` is block * BLOCK_SIZE + offset, or -1 to write nothing.
        A value too large for the cache's type is stored as its largest finite one; NaN stays NaN.
        """

    @abstractmethod
    def attention(
        self, out: Tensor, q: Tensor, cache: KVCache, metadata: AttentionMetadata, options: AttentionOptions
    ) -> None:
        """Softmax attention of q, [rows, heads * head size], over keys that are all read from the cache.

        Adjacent query heads share a KV head. `out` is [rows, heads * the size of a value].
        """

    def new_state_pages(self, num_pages: int, floats: int) -> Tensor:
        """Reserve the recurrent layers' states. In host memory a page is not touched before it is used."""
        return torch.empty(num_pages, floats, dtype=torch.float32, device=self.device)

    @abstractmethod
    def causal_conv(
        self,
        out: Tensor,
        x: Tensor,
        weights: ConvWeights,
        pages: Tensor,
        metadata: StateMetadata,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """out = conv(x), or gates[1] * conv(gates[0] * x). `pages` has `conv_state_floats` columns; out is not x."""

    @abstractmethod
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
        """A gated delta net's recurrence, or without `betas` Mamba2's. `steps` and `betas` are [rows, heads].

        `pages` has `scan_state_floats` columns.
        """

    @abstractmethod
    def sample(self, out: Tensor, logits: Tensor, rows: SamplingMetadata) -> None:
        """Draw a token id for each row, leaving `logits` as it is.

        A row gets -1 if its logits hold NaN or +inf, or if no token is left to draw.
        """

    @abstractmethod
    def gather_logprobs(self, out: LogprobsTensors, logits: Tensor, ids: Tensor) -> None:
        """The log-softmax of each row at `ids[r]`, and its best tokens. An id of -1 counts as 0."""

    def buckets(self, max_rows: int) -> list[int]:
        """The rising row counts at which a decode step is worth capturing; a step is padded to the next one."""
        return []

    def token_buckets(self, max_rows: int) -> list[int]:
        """The same for any other step, such as one with a short prompt or drafts, whatever its sequences."""
        return []

    def pooling_buckets(self, max_rows: int) -> list[int]:
        """`token_buckets` for a model that embeds or classifies, which is often small and has only such steps."""
        return self.token_buckets(max_rows)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Return a faster way to call `step` again, on the same buffers with new contents.

        `step` calls only this back end's operations, and a replay may leave out any other. It may or may not run now,
        and may run more than once.
        """
        return step
