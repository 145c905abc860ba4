"""Holds one rank's part of the KV pool, and says where in a block each layer keeps its keys and values."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import torch

from baton_engine.cache_groups import CacheGroup, CacheSpec, Transient
from baton_engine.kernels.interface import Kernels, KVCache


@dataclass
class LayerCache:
    """One layer's part of the pool."""

    group: int  # the index of its block table and its keys in a `Batch`
    shape: tuple[int, int, int]  # this rank's KV heads, the head size and the latent size
    span: range  # its bytes in each block
    pool: KVCache = None


def lay_out(
    groups: Sequence[CacheGroup], layers: Container[int], tp_size: int, layer_bytes: Callable[[int, int, int], int]
) -> dict[tuple[int, CacheSpec], LayerCache]:
    """The caches of a rank's `layers`, by layer and spec. `layer_bytes` is as `Kernels.block_bytes`.

    A block belongs to one group at a time, so every group's layers start at the block's first byte.
    """
    caches = {}
    for index, group in enumerate(groups):
        shape = max(1, group.spec.kv_heads // tp_size), group.spec.head_size, group.spec.latent_size
        size = layer_bytes(*shape)
        for nth, layer in enumerate(layer for layer in group.layers if layer in layers):
            start = 0 if isinstance(group.spec.kind, Transient) else nth * size
            caches[layer, group.spec] = LayerCache(index, shape, range(start, start + size))
    return caches


def bytes_of_block(caches: Iterable[LayerCache]) -> int:
    """A pipeline stage of a hybrid model may have no attention layer. Its blocks count as a byte each."""
    return max((cache.span.stop for cache in caches), default=1)


class KVPool:
    """`groups` were made for `context` from the whole model's layers, of which this rank has `layers`."""

    def __init__(
        self, kernels: Kernels, groups: Sequence[CacheGroup], context: int, layers: Container[int], tp_size: int
    ) -> None:
        self._kernels = kernels
        self._context = context
        self._caches = lay_out(groups, layers, tp_size, kernels.block_bytes)
        self.groups = tuple(group.spec.kind for group in groups)
        self.block_bytes = bytes_of_block(self._caches.values())

    def layer_cache(self, layer: int, spec: CacheSpec) -> LayerCache:
        """Its `pool` is there once `allocate` has been called."""
        return self._caches[layer, spec.within(self._context)]

    def allocate(self, num_blocks: int) -> None:
        """Reserve the pool, in place of any earlier one."""
        caches, kernels = self._caches.values(), self._kernels
        for cache in caches:
            cache.pool = None  # The old pool goes first, so that both need not fit.
        shapes = {cache.shape for cache in caches}
        if len(shapes) == 1:
            # The nth layers of all groups share a tensor, in the layout that the back end reads fastest.
            tensors = {span: kernels.new_cache(num_blocks, *min(shapes)) for span in {cache.span for cache in caches}}
            for cache in caches:
                cache.pool = tensors[cache.span]
            return
        memory = torch.empty(num_blocks, self.block_bytes, dtype=torch.uint8, device=kernels.device)
        for cache in caches:
            cache.pool = kernels.view_cache(memory[:, cache.span.start : cache.span.stop], *cache.shape)
