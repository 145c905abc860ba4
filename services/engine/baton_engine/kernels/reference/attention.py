"""Rotary positions, the paged KV cache and attention over it, in plain torch."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from baton_engine.kernels.interface import AttentionMetadata, AttentionOptions, Rotary
from baton_engine.sizes import ceil_div
from baton_shared.prefix import BLOCK_SIZE

MAX_GATHERED = 1 << 24  # scores, or key elements, that are held at once


@dataclass(frozen=True)
class PagedKV:
    keys: Tensor  # [blocks, BLOCK_SIZE, KV heads, head size], with any stride between blocks
    values: Tensor | None  # None if the cache is latent
    latent_size: int = 0

    @property
    def head_size(self) -> int:
        return self.keys.shape[3]

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    def gather(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values in [sequences, n] blocks, as float32 [sequences, n * BLOCK_SIZE, KV heads, size]."""
        keys = self.keys[blocks].flatten(1, 2).float()
        if self.values is None:
            return keys, keys[..., -self.latent_size :]
        return keys, self.values[blocks].flatten(1, 2).float()

    def store(self, k: Tensor, v: Tensor | None, cache_indices: Tensor) -> None:
        live = cache_indices >= 0
        indices, largest = cache_indices[live].long(), torch.finfo(self.keys.dtype).max
        for stored, rows in ((self.keys, k), (self.values, v)):
            if stored is not None and rows is not None:
                rounded = rows[live].float().clamp(-largest, largest).to(stored.dtype)
                stored.flatten(2)[indices // BLOCK_SIZE, indices % BLOCK_SIZE] = rounded


def rotate(x: Tensor, head_size: int, rotary: Rotary, positions: Tensor) -> Tensor:
    half = len(rotary.axes)
    at = positions.long()[rotary.axes.long()].T  # [rows, half]
    cos, sin = (part.gather(0, at)[:, None] for part in rotary.table.split(half, dim=1))
    left, right, rest = x.float().unflatten(1, (-1, head_size)).tensor_split([half, 2 * half], dim=2)
    return torch.cat([left * cos - right * sin, right * cos + left * sin, rest], dim=2).flatten(1)


def paged_attention(
    out: Tensor, q: Tensor, cache: PagedKV, metadata: AttentionMetadata, options: AttentionOptions
) -> None:
    key_starts, key_ends = metadata.key_starts.long(), metadata.key_ends.long()
    heads, key_width, ends = q.shape[1] // cache.head_size, cache.keys[0, 0].numel(), key_ends.tolist()
    for sequences, rows in _batches(metadata.query_starts.tolist(), ends, heads, key_width):
        index = torch.tensor(rows, device=q.device)
        num_blocks = ceil_div(max(1, *(ends[row] for own in rows for row in own)), BLOCK_SIZE)
        blocks = metadata.block_table[metadata.table_rows[sequences].long(), :num_blocks].long()
        keys, values = cache.gather(blocks)
        places = index - metadata.query_starts[sequences][:, None]
        attended = _attend(q[index].float(), keys, values, key_starts[index], key_ends[index], places, options)
        out[index] = attended.to(out.dtype)


def _batches(
    query_starts: list[int], key_ends: list[int], heads: int, key_width: int
) -> list[tuple[list[int], list[list[int]]]]:
    """Split a step into batches of (sequences, the rows of each), whose sequences all have equally many rows.

    Decodes of similar length share a batch, and a long chunk of a prompt is cut into several.
    """
    batches, decodes = [], []
    for sequence, (start, stop) in enumerate(pairwise(query_starts)):
        if stop - start == 1:
            decodes.append(sequence)
        elif stop > start:
            size = max(1, MAX_GATHERED // (heads * max(1, *key_ends[start:stop])))
            batches += [([sequence], [list(range(at, min(at + size, stop)))]) for at in range(start, stop, size)]
    decodes.sort(key=lambda sequence: key_ends[query_starts[sequence]])
    while decodes:
        size = max(1, MAX_GATHERED // (key_width * max(1, key_ends[query_starts[decodes[-1]]])))
        decodes, longest = decodes[:-size], decodes[-size:]
        batches.append((longest, [[query_starts[sequence]] for sequence in longest]))
    return batches


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, starts: Tensor, ends: Tensor, places: Tensor, options: AttentionOptions
) -> Tensor:
    """q is [sequences, rows, width], and `starts`, `ends` and `places` in the sequence are [sequences, rows].

    Keys and values are [sequences, keys, KV heads, size].
    """
    _, num_keys, kv_heads, head_size = keys.shape
    j = torch.arange(num_keys, device=q.device)
    visible = (j >= starts[..., None]) & (j < ends[..., None])  # [sequences, rows, keys]
    scores = torch.einsum("srhgd,skhd->shgrk", (q * options.scale).unflatten(2, (kv_heads, -1, head_size)), keys)
    if options.soft_cap:
        scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
    if options.slopes is not None:
        scores += options.slopes.view(kv_heads, -1, 1, 1) * (j - ends[..., None] + 1)[:, None, None]
    if (bias := options.distance_bias) is not None:
        columns = (bias.shape[1] // 2 + j - places[..., None]).clamp(0, bias.shape[1] - 1)
        scores += bias[:, columns].transpose(0, 1).unflatten(1, (kv_heads, -1))
    hidden = ~visible[:, None, None]
    scores = scores.masked_fill(hidden, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.view(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1)[..., :num_keys].masked_fill(hidden, 0)
    # Unwritten parts of a block may hold NaN, which a weight of zero would not cancel.
    values = values.masked_fill(~visible.any(1)[..., None, None], 0)
    return torch.einsum("shgrk,skhd->srhgd", weights, values).flatten(2)
