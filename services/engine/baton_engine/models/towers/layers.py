"""Puts Baton's kernels in place of the layers of a tower, whose structure stays transformers' own.

The cpu back end takes over products, convolutions, attention, LayerNorms and activations. On a GPU torch's own are the
tuned ones, so there, as on the reference back end, only a quantized matrix is taken over.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from baton_engine.cache_groups import blocks_for
from baton_engine.kernels.interface import Activation, AttentionMetadata, AttentionOptions, Kernels, KVCache
from baton_engine.kernels.weight import Weight

SLICE_SCORES = 1 << 24  # for each head: about a second of work for two cores
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# By the names of transformers' classes, since an engine imports that library only if it has a tower.
ACTIVATIONS: dict[str, Activation] = {"GELUActivation": "gelu", "GELUTanh": "gelu_tanh", "SiLUActivation": "silu"}

# transformers hands its attention function nothing of the tower's, so that finds the layers here.
RUNNING_LAYERS: ContextVar["TowerLayers"] = ContextVar("running_layers")


class TowerLayers:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.takes_floats = kernels.name == "cpu"
        # The kernels read keys in the KV pool's type, and a tower's should not be rounded to 8 bits.
        self._attends = self.takes_floats and kernels.kv_dtype.itemsize > 1
        self._caches: dict[tuple[int, int, int], KVCache] = {}  # by blocks, heads and head size
        self._on_progress: Callable[[], None] = lambda: None

    def take_product(self, module: nn.Module, weight: Weight) -> None:
        """`module` is a linear layer, or a convolution whose weight has been flattened to a matrix."""
        product = partial(self._multiply, self._kernels.pack(weight), weight.outputs)
        module.forward = partial(_convolve, module, product) if isinstance(module, CONVOLUTIONS) else product

    def take_the_rest(self, tower: nn.Module) -> None:
        """Once the tower has its weights."""
        for module in tower.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(lambda *_: self._on_progress())
            elif self.takes_floats and type(module) is nn.LayerNorm and module.elementwise_affine:
                module.forward = partial(self._normalize, module)  # type: ignore[method-assign]
            elif self.takes_floats and (kind := ACTIVATIONS.get(type(module).__name__)):
                module.forward = partial(self._activate, kind)

    @contextmanager
    def running(self, on_progress: Callable[[], None]) -> Iterator[None]:
        RUNNING_LAYERS.set(self)
        self._on_progress, threads = on_progress, torch.get_num_threads()
        if self._attends:
            torch.set_num_threads(1)  # torch's threads would spin on the cores that the kernels' threads need.
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            self._caches.clear()

    def _multiply(self, packed: Any, outputs: int, x: Tensor) -> Tensor:
        rows = _as_rows(x.to(self._kernels.activation_dtype))
        out = rows.new_empty(len(rows), outputs)
        self._kernels.linear(out, rows, packed)
        return out.view(*x.shape[:-1], outputs).to(x.dtype)

    def _normalize(self, norm: nn.LayerNorm, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        self._kernels.norm(_as_rows(out), _as_rows(x), norm.weight, norm.bias, norm.eps, centered=True)
        return out

    def _activate(self, kind: Activation, x: Tensor) -> Tensor:
        """In place, since no tower reads an activation's input again."""
        rows = _as_rows(x)
        self._kernels.activate(rows, rows, kind)
        return rows.view(x.shape)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, scaling: float, **_: Any
    ) -> Tensor:
        """Takes [1, heads, rows, head size], and gives [1, rows, heads, head size].

        Off a GPU one call could take minutes, so the queries go in slices.
        """
        rows = q.shape[2]
        size = rows if q.is_cuda else max(1, SLICE_SCORES // k.shape[2])
        prepare = self._paged_attention if self._attends else _torch_attention
        attend_slice, slices = prepare(q, k, v, attention_mask, scaling), []
        for start in range(0, rows, size):
            slices.append(attend_slice(slice(start, start + size)))
            self._on_progress()
        return torch.cat(slices, dim=1) if len(slices) > 1 else slices[0].contiguous()

    def _paged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Callable[[slice], Tensor]:
        """Stores the keys and values in a cache of their own, and gives the function that attends to them."""
        kernels, (_, kv_heads, num_keys, head_size) = self._kernels, k.shape
        queries, keys, values = (_as_rows(x.squeeze(0).transpose(0, 1).flatten(1)) for x in (q, k, v))
        places, key_ends = torch.arange(num_keys), torch.full((len(queries),), num_keys)
        if mask is not None:
            # The one mask in any tower keeps Llama 3.2 Vision's padding from seeing padding, so that is stored last.
            is_padding = mask[0, 0].diagonal() != 0
            places = is_padding.argsort(stable=True).argsort()
            key_ends[is_padding] = num_keys - int(is_padding.sum())
        shape = blocks_for(num_keys), kv_heads, head_size
        if shape not in self._caches:
            self._caches[shape] = kernels.new_cache(*shape)
        kernels.rotate_and_store(None, keys, values, self._caches[shape], places.int())

        def attend_slice(rows: slice) -> Tensor:
            ends = key_ends[rows].int()
            metadata = AttentionMetadata(
                query_starts=ends.new_tensor([0, len(ends)]),
                table_rows=ends.new_zeros(1),
                block_table=torch.arange(shape[0], dtype=torch.int32)[None],
                key_starts=torch.zeros_like(ends),
                key_ends=ends,
                max_rows=len(ends),
                max_keys=num_keys,
            )
            out = queries.new_empty(len(ends), queries.shape[1])
            kernels.attention(out, queries[rows], self._caches[shape], metadata, AttentionOptions(scale))
            return out.view(1, len(ends), -1, head_size)

        return attend_slice


def _torch_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Callable[[slice], Tensor]:
    def attend_slice(rows: slice) -> Tensor:
        own_mask, grouped = None if mask is None else mask[:, :, rows], q.shape[1] > k.shape[1]
        out = functional.scaled_dot_product_attention(q[:, :, rows], k, v, own_mask, scale=scale, enable_gqa=grouped)
        return out.transpose(1, 2)

    return attend_slice


def _convolve(conv: Any, product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A convolution is a product with the windows of its input, which is [batch, channels, *sides]."""
    sides = len(conv.kernel_size)
    if conv.padding != "valid" and any(conv.padding):
        x = functional.pad(x, [each for size in reversed(conv.padding) for each in (size, size)])
    for side, (size, stride) in enumerate(zip(conv.kernel_size, conv.stride, strict=True)):
        x = x.unfold(2 + side, size, stride)
    return product(x.movedim(1, 1 + sides).flatten(1 + sides)).movedim(-1, 1)


def _as_rows(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()
