"""What the runner hands a model, and what it may ask of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from baton_engine.cache_groups import CacheKind
from baton_engine.kernels.interface import AttentionMetadata
from baton_engine.kernels.recurrence import StateMetadata
from baton_engine.models.adapters import AdapterWeights
from baton_engine.models.pooler import Pooler
from baton_engine.models.towers.tower import Tower


@dataclass(frozen=True)
class Batch:
    """One step's rows, on the device. A padding row has a valid token and position, and no keys or cache index."""

    token_ids: Tensor  # [rows]; where `embeddings` applies, the id may lie outside the vocabulary
    positions: Tensor  # [3, rows]; the three are equal except in M-RoPE
    # These two are indexed by cache group.
    cache_indices: Sequence[Tensor]  # [rows]: where in the pool each row's key and value are written
    attn_metadata: Sequence[AttentionMetadata]
    state_metadata: StateMetadata | None = None  # a model with recurrent layers needs it
    token_types: Tensor | None = None  # [rows]: 1 in a pair's second text; an encoder with token types needs it
    # float32 [rows]: 1 for a row in a media unit's span, else 0. None if no row has cross-attention keys.
    cross_rows: Tensor | None = None
    adapter_indices: Tensor | None = None  # [rows], -1 for the base model; None if no row has an adapter
    embeddings: Sequence[tuple[int, Tensor]] = ()  # (first row, [n, media width]): tower output in place of tokens


class Model(Protocol):
    """In `Decoder`, `forward` and `logits` call only kernels, on buffers that never move, so that a step can be
    captured. The fallback computes with torch too, and is never captured.

    A rank's shard of a model also calls collectives, which only a GPU can capture. Before the last stage of a
    pipeline, what the two give means nothing.
    """

    vocab_size: int
    hidden_size: int
    max_positions: int  # the longest context that the checkpoint supports
    cache_groups: tuple[CacheKind, ...]  # the same on every rank
    block_bytes: int  # what one block of the KV pool takes on this rank
    page_bytes: int  # and one state page; 0 if this rank has no recurrent layer
    adapter_bytes: int  # what the first `load_adapter` reserves for all adapters
    cross_keys: int  # the keys that one media unit gives cross-attention; 0 if no layer has any
    media_width: int  # of the tower's output, on every rank
    tower: Tower | None  # in a group, only the leader has it
    pools: bool = False  # It embeds or classifies, and has no `logits`.
    pooler: Pooler | None = None  # the head of such a model; in a group, only the leader has it

    def allocate_buffers(self, max_rows: int) -> None:
        """Reserve the activations of the largest step."""

    def allocate_cache(self, num_blocks: int, num_state_pages: int = 0) -> None:
        """Reserve the KV pool and any state pages, in place of earlier ones."""

    def forward(self, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        """The normalised hidden state, [rows, hidden], valid until the next call. Reports progress after each layer."""

    def logits(self, out: Tensor, hidden: Tensor) -> None:
        """out is float32 [rows, vocabulary], and has no more rows than the largest step."""

    def encode(self, tensors: dict[str, Tensor], options: dict[str, Any], on_progress: Callable[[], None]) -> Tensor:
        """Run the tower on one `MediaUnit`: [rows, media width] in the activation type. May raise `RequestError`."""

    def store_cross(
        self, states: Tensor, cache_indices: Tensor, adapter_index: int, on_progress: Callable[[], None]
    ) -> None:
        """Write the cross-attention keys and values of a tower's output. `cache_indices` is [groups, rows]."""

    def read_adapter(self, path: str) -> AdapterWeights:
        """It changes nothing, and is safe on another thread. Raises `RequestError` for one that does not fit."""

    def load_adapter(self, adapter_index: int, weights: AdapterWeights) -> bool:
        """Replace the adapter at this index. Raises `RequestError` if the adapter does not fit.

        Returns whether the adapters' memory has moved, which makes the captured steps that use it invalid.
        """

    def load_random_adapter(self) -> None:
        """Reserve the adapters' memory and put a made-up one at index 0, for start-up to check and capture with."""

    def check_adapter(self, path: str) -> None:
        """Raise what `read_adapter` would. It changes nothing, and is safe on another thread."""
