"""Says what each layer keeps in the KV pool, and sorts the layers into groups that share a block table.

A sequence has one list of blocks for each group, and all groups take their blocks from one pool. Nothing here imports
torch, so the scheduler, the model and `baton check` all work from the same groups.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

from baton_engine.sizes import ceil_div
from baton_shared.prefix import BLOCK_SIZE

MAX_CROSS_KEYS = 1 << 17  # in one sequence
MAX_PADDING = 1 / 8  # the share of a group's blocks that may stay empty, so that there are fewer groups


def blocks_for(num_tokens: int) -> int:
    return ceil_div(num_tokens, BLOCK_SIZE)


@dataclass(frozen=True)
class Full:
    """The keys and values of every token. The other kinds of cache answer the same questions."""

    bidirectional: bool = False  # the tokens of a picture also attend to its later tokens
    holds_tokens: ClassVar[bool] = True  # so a full block has a prefix digest, and other sequences can reuse it

    def num_blocks(self, num_tokens: int, num_cross_keys: int) -> int:
        """The length of a sequence's block table once it has computed `num_tokens` tokens."""
        return blocks_for(num_tokens)

    def first_block(self, position: int) -> int:
        """The tokens from `position` on read no block before this one."""
        return 0

    def peak_blocks(self, num_tokens: int, num_cross_keys: int, max_chunk_tokens: int) -> int:
        """The most blocks that a sequence of `num_tokens` tokens holds at one time."""
        return blocks_for(num_tokens)

    def longest_hit(self, cached: Container[bytes], digests: Sequence[bytes], limit: int) -> int:
        """The most blocks, up to `limit`, that a sequence with these digests can skip."""
        return next((index for index in range(limit) if digests[index] not in cached), limit)


@dataclass(frozen=True)
class Window:
    """The keys and values of the last `size` tokens, the current one included."""

    size: int
    bidirectional: bool = False
    holds_tokens: ClassVar[bool] = True

    def num_blocks(self, num_tokens: int, num_cross_keys: int) -> int:
        return blocks_for(num_tokens)

    def first_block(self, position: int) -> int:
        return max(0, position + 1 - self.size) // BLOCK_SIZE

    def peak_blocks(self, num_tokens: int, num_cross_keys: int, max_chunk_tokens: int) -> int:
        # The window of a chunk's first token may start in the middle of a block, which takes one more.
        return min(blocks_for(num_tokens), blocks_for(self.size + max_chunk_tokens) + 1)

    def longest_hit(self, cached: Container[bytes], digests: Sequence[bytes], limit: int) -> int:
        """Only the window before the first computed token has to be cached."""
        hit, index = limit, limit - 1
        while index >= self.first_block(hit * BLOCK_SIZE):
            if digests[index] not in cached:
                hit = index
            index -= 1
        return hit


@dataclass(frozen=True)
class Cross:
    """The keys and values of a tower's output. Each sequence stores its own, so they never limit a prefix hit."""

    bidirectional: ClassVar[bool] = False
    holds_tokens: ClassVar[bool] = False

    def num_blocks(self, num_tokens: int, num_cross_keys: int) -> int:
        return blocks_for(num_cross_keys)

    def first_block(self, position: int) -> int:
        return 0

    def peak_blocks(self, num_tokens: int, num_cross_keys: int, max_chunk_tokens: int) -> int:
        return blocks_for(num_cross_keys)

    def longest_hit(self, cached: Container[bytes], digests: Sequence[bytes], limit: int) -> int:
        return limit


@dataclass(frozen=True)
class Transient(Full):
    """An encoder's keys and values. An input is read in one step, so a layer's are dead once it has attended.

    All layers therefore write to the same bytes, and no block is ever found in the prefix cache.
    """

    reach: int = 0  # how many tokens a row sees on each side of its own; 0 is all


CacheKind: TypeAlias = Full | Window | Cross


@dataclass(frozen=True)
class CacheSpec:
    """What one layer keeps, over all tensor-parallel ranks."""

    kind: CacheKind
    kv_heads: int
    head_size: int
    latent_size: int = 0  # unless this is 0 no values are stored, since they are that many columns of the keys

    @property
    def width(self) -> int:
        """The numbers that it keeps for each token."""
        return (1 if self.latent_size else 2) * self.kv_heads * self.head_size

    def within(self, context: int) -> "CacheSpec":
        """A window that no sequence can outgrow is full attention, and joins that group."""
        if isinstance(self.kind, Window) and self.kind.size >= context:
            return replace(self, kind=Full(self.kind.bidirectional))
        return self


@dataclass(frozen=True)
class CacheGroup:
    """One of its blocks holds BLOCK_SIZE keys and values for each of its layers."""

    spec: CacheSpec
    layers: tuple[int, ...]


def group_layers(caches: Iterable[tuple[int, CacheSpec]], context: int) -> list[CacheGroup]:
    """Cut the layers of each spec into groups of about equal bytes, since a block of the pool must fit any group.

    `caches` pairs a layer's index with its spec. Every rank of a pipeline passes those of the whole model.
    """
    layers_of: defaultdict[CacheSpec, list[int]] = defaultdict(list)
    for layer, spec in caches:
        layers_of[spec.within(context)].append(layer)
    if all(isinstance(spec.kind, Transient) for spec in layers_of):
        return [CacheGroup(spec, tuple(layers)) for spec, layers in layers_of.items()]
    block_width = _block_width({spec: len(layers) for spec, layers in layers_of.items()})
    groups = []
    for spec, layers in layers_of.items():
        count = ceil_div(len(layers), block_width // spec.width)
        # The layers are dealt out in turn, so that each stage of a pipeline has an even part of every group.
        groups += [CacheGroup(spec, tuple(layers[first::count])) for first in range(count)]
    return groups


def _block_width(num_layers: dict[CacheSpec, int]) -> int:
    """The largest sum of layers' widths that every spec's groups fill well. Each group costs a step some time."""

    def padding(block_width: int) -> float:
        groups = {spec: ceil_div(count, block_width // spec.width) for spec, count in num_layers.items()}
        return max(1 - num_layers[spec] * spec.width / (count * block_width) for spec, count in groups.items())

    widest = max(spec.width for spec in num_layers)
    sums = {spec.width * count for spec, most in num_layers.items() for count in range(1, most + 1)}
    candidates = sorted((width for width in sums if width >= widest), reverse=True)
    return min(candidates, key=lambda width: max(padding(width), MAX_PADDING))


def blocks_to_hold(groups: Iterable[CacheKind], num_tokens: int, num_cross_keys: int = 0) -> int:
    """The blocks that hold so many tokens in every layer, as if no window freed any."""
    return sum(group.num_blocks(num_tokens, num_cross_keys) for group in groups)


def blocks_to_run(groups: Iterable[CacheKind], num_tokens: int, num_cross_keys: int, max_chunk_tokens: int) -> int:
    """The blocks that one sequence needs to reach so many tokens."""
    return sum(group.peak_blocks(num_tokens, num_cross_keys, max_chunk_tokens) for group in groups)


def tokens_held(groups: Iterable[CacheKind], num_blocks: int) -> int:
    """The size of a pool as --kv-cache-tokens counts it."""
    return num_blocks // blocks_to_hold(groups, BLOCK_SIZE) * BLOCK_SIZE


def longest_sequence(
    groups: Sequence[CacheKind], num_blocks: int, limit: int, num_cross_keys: int, max_chunk_tokens: int
) -> int:
    """The most tokens, up to `limit`, that a sequence can reach with a pool to itself."""
    lengths = range(1, limit + 1)
    return bisect_right(lengths, num_blocks, key=lambda n: blocks_to_run(groups, n, num_cross_keys, max_chunk_tokens))
