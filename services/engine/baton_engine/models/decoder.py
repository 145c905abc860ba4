"""The one decoder: an embedding, the layers that its spec lists, and a head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels
from baton_engine.models.adapters import Adapters, AdapterSource, AdapterWeights
from baton_engine.models.buffers import Buffers
from baton_engine.models.builder import LayerBuilder, WeightSource
from baton_engine.models.interface import Batch
from baton_engine.models.layers import DecoderLayer, InputEmbedding, ResidualStream
from baton_engine.models.pooler import Pooler
from baton_engine.models.sharding import Communicator
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.state_pool import page_bytes
from baton_engine.models.sublayers import CrossAttention
from baton_engine.models.towers.tower import Tower
from baton_shared.errors import RequestError

TEXT_ONLY = "This model reads only text. Serve a vision or audio model to send it images or sound."


class Decoder:
    """Implements `Model`, or one rank's shard of it. No position may reach `context`."""

    def __init__(
        self,
        spec: DecoderSpec,
        kernels: Kernels,
        source: WeightSource,
        adapters: AdapterSource,
        context: int,
        tower: Tower | None = None,
        comm: Communicator | None = None,
    ) -> None:
        self.vocab_size, self.hidden_size, self.max_positions = spec.vocab_size, spec.hidden_size, spec.max_positions
        self._spec, self._kernels = spec, kernels
        self._comm = comm or Communicator()
        self._shard = shard = self._comm.shard
        builder, outer = LayerBuilder(kernels, source, spec, context, self._comm), spec.outer_weights()
        # The tables are the largest weights, so they go first, while there is still room for a second copy of one.
        self._embedding = InputEmbedding(spec, builder) if shard.has_embedding else None
        self.pools = spec.pooling is not None
        self.pooler: Pooler | None = None  # The loader adds it, since its weights may be in other files.
        if shard.has_head and not self.pools:
            head = outer["embed" if spec.tied else "head"]
            self._head = self._embedding.tokens.table if spec.tied and self._embedding else builder.table(head)
            self._head_slices = shard.slices(head)
        self._final_norm = builder.norm(outer["final_norm"]) if shard.has_head and "final_norm" in outer else None
        self._layers = [DecoderLayer(spec, index, builder) for index in shard.layers(len(spec.layers))]
        self._sublayers = [sublayer for layer in self._layers for sublayer in layer.sublayers]
        self._kv_pool = builder.kv_pool
        self.cache_groups, self.block_bytes = self._kv_pool.groups, self._kv_pool.block_bytes
        self._state_pool, self.page_bytes = builder.state_pool, page_bytes(spec, shard)
        self._adapters = Adapters(adapters, builder.linears, builder.expert_linears)
        self.adapter_bytes = self._adapters.bytes
        self.cross_keys = 0 if tower is None else tower.cross_keys
        self.media_width = spec.hidden_size if tower is None else tower.output_width
        self.tower = tower if shard.has_tower else None
        if self.tower is not None:
            self.tower.load(source, kernels)

    def allocate_buffers(self, max_rows: int) -> None:
        spec = self._spec
        per_layer_inputs = len(spec.layers) * spec.per_layer_input.size if spec.per_layer_input else 0
        self._buffers = Buffers(
            self._kernels,
            max_rows,
            hidden=self.hidden_size,
            projected=max(per_layer_inputs, *(sublayer.projected_width for sublayer in self._sublayers)),
            intermediate=max(sublayer.intermediate_width for sublayer in self._sublayers),
            per_layer_inputs=per_layer_inputs,
            routed_heads=max(sublayer.routed_heads for sublayer in self._sublayers),
        )
        self._max_rows = max_rows

    def allocate_cache(self, num_blocks: int, num_state_pages: int = 0) -> None:
        self._kv_pool.allocate(num_blocks)
        self._state_pool.allocate(num_state_pages)

    def forward(self, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        buffers = self._buffers.view(batch.token_ids.shape[0])
        if self._embedding:
            self._embedding.run(batch, buffers)
        else:
            self._comm.receive(buffers.residual)
        if buffers.by_head:
            self._kernels.sort_by_expert(buffers.by_head, 0, None)
        stream = ResidualStream(self._kernels, buffers)
        for index, layer in zip(self._shard.layers(len(self._spec.layers)), self._layers, strict=True):
            layer.run(stream, batch, buffers)
            if batch.embeddings:
                self._add_deepstack(index, batch, buffers.residual)
            on_progress()
        if self._shard.has_head:
            return stream.normalized(self._final_norm) if self._final_norm else stream.value()
        self._comm.send(stream.value())
        return buffers.normed

    def _add_deepstack(self, layer: int, batch: Batch, residual: Tensor) -> None:
        """Add the tower's output for this layer, if it has one, to the rows of pictures.

        The layer's last update stays pending, so that the step's other rows round as they do without a picture.
        """
        start = (layer + 1) * self.hidden_size
        if start < self.media_width:
            for first, states in batch.embeddings:
                residual[first : first + len(states)] += states[:, start : start + self.hidden_size]

    def logits(self, out: Tensor, hidden: Tensor) -> None:
        if not self._shard.has_head:
            return
        if self._shard.tp_size == 1:
            self._kernels.linear(out, hidden, self._head)
        else:
            self._kernels.linear(out[:, self._head_slices[self._shard.tp_rank]], hidden, self._head)
            self._comm.all_gather_columns(out, self._head_slices)
        if self._spec.logit_scale != 1:
            self._kernels.scale(out, self._spec.logit_scale)
        if self._spec.logit_soft_cap:
            self._kernels.soft_cap(out, self._spec.logit_soft_cap)

    def encode(self, tensors: dict[str, Tensor], options: dict[str, Any], on_progress: Callable[[], None]) -> Tensor:
        if self.tower is None:
            raise RequestError(TEXT_ONLY)
        return self.tower.encode(tensors, options, on_progress).to(self._kernels.activation_dtype).contiguous()

    def store_cross(
        self, states: Tensor, cache_indices: Tensor, adapter_index: int, on_progress: Callable[[], None]
    ) -> None:
        sublayers = [sublayer for sublayer in self._sublayers if isinstance(sublayer, CrossAttention)]
        for chunk, indices in zip(
            states.split(self._max_rows), cache_indices.split(self._max_rows, dim=1), strict=True
        ):
            adapters = torch.full_like(indices[0], adapter_index) if adapter_index >= 0 else None
            for sublayer in sublayers:
                sublayer.store(chunk, indices, adapters, self._buffers.view(len(chunk)))
                on_progress()

    def load_random_adapter(self) -> None:
        self._adapters.load_random()

    def check_adapter(self, path: str) -> None:
        self._adapters.check(path)

    def read_adapter(self, path: str) -> AdapterWeights:
        return self._adapters.read(path)

    def load_adapter(self, adapter_index: int, weights: AdapterWeights) -> bool:
        return self._adapters.load(adapter_index, weights)
