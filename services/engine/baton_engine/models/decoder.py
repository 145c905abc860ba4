"""The one decoder: an embedding, the pre-norm sublayers that its spec lists, and a head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels
from baton_engine.models.buffers import Activations, Buffers
from baton_engine.models.builder import AdapterSource, LayerBuilder, WeightSource
from baton_engine.models.interface import Batch
from baton_engine.models.sharding import Communicator
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayers import SUBLAYERS, CrossAttention
from baton_engine.models.towers.tower import Tower
from baton_engine.sizes import spell_bytes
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
        self._spec, self._kernels, self._adapters = spec, kernels, adapters
        self._comm = comm or Communicator()
        self._shard = shard = self._comm.shard
        # The largest weights go first, while there is still room for a second copy of one.
        outer, held, head = spec.outer_weights(), shard.weight_specs(spec), "embed" if spec.tied else "head"
        tables = {x.role: kernels.pack(source.matrix(x)) for x in outer.values() if len(x.shape) == 2 and x in held}
        self._embedding, self._head, self._positions = map(tables.get, ("embed", head, "positions"))
        self._first_id, self._head_slices = shard.outputs(outer["embed"]).start, shard.slices(outer[head])

        rotary = spec.rotary.build(context, kernels.device) if spec.rotary else None
        builder = LayerBuilder(kernels, source, spec.norm, rotary, self._comm)
        self._layers = [
            [
                SUBLAYERS[type(sublayer)](sublayer, spec.sublayer_weights(sublayer, index), builder)
                for sublayer in spec.layers[index]
            ]
            for index in shard.layers(len(spec.layers))
        ]
        self._final_norm = builder.norm(outer["final_norm"]) if shard.has_head else None
        self._sublayers = [sublayer for layer in self._layers for sublayer in layer]
        self._linears, self._caches = builder.linears, list(builder.caches.values())
        self.block_bytes = sum(cache.block_bytes for cache in self._caches)
        self.adapter_bytes = sum(linear.adapter_bytes(adapters.slots, adapters.max_rank) for linear in self._linears)
        self.cross_keys = 0 if tower is None else tower.cross_keys
        self.tower = tower if shard.has_tower else None
        if self.tower is not None:
            self.tower.load(source, kernels.device, kernels.activation_dtype)

    def allocate_buffers(self, max_rows: int) -> None:
        projected = max(sum(sublayer.projected_widths) for sublayer in self._sublayers)
        mixed = max(sum(sublayer.mixed_widths) for sublayer in self._sublayers)
        self._buffers = Buffers(self._kernels, max_rows, self.hidden_size, projected, mixed)
        self._max_rows = max_rows

    def allocate_cache(self, num_blocks: int) -> None:
        for cache in self._caches:
            cache.allocate(num_blocks)

    def forward(self, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        buffers = self._buffers.view(batch.token_ids.shape[0])
        if self._shard.has_embedding:
            self._embed(batch, buffers)
        else:
            self._comm.receive(buffers.residual)
        x, residual = self._run_layers(batch, buffers, on_progress)
        if self._final_norm:
            self._final_norm.run(buffers.normed, x, residual)
        else:
            self._comm.send(x if residual is None else residual.add_(x))
        return buffers.normed

    def _embed(self, batch: Batch, buffers: Activations) -> None:
        self._kernels.embed(buffers.residual, self._embedding, batch.token_ids, self._first_id)
        if self._shard.tp_size > 1:
            self._comm.all_reduce(buffers.residual)
        for first, states in batch.embeddings:
            buffers.residual[first : first + len(states)] = states
        if self._positions is not None:
            self._kernels.embed(buffers.residual, self._positions, batch.positions[0], add=True)

    def _run_layers(
        self, batch: Batch, buffers: Activations, on_progress: Callable[[], None]
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the last sublayer's update, and the residual stream that it has yet to be added to.

        If no sublayer ran, the first result is the whole stream and the second is None.
        """
        x, residual = buffers.residual, None
        for layer in self._layers:
            for sublayer in layer:
                if sublayer.reads_media and batch.cross_keys is None:
                    continue
                sublayer.norm.run(buffers.normed, x, residual)
                sublayer.run(batch, buffers)
                x, residual = buffers.update.whole, buffers.residual
            on_progress()
        return x, residual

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

    def encode(self, tensors: dict[str, Tensor], options: dict[str, Any], on_progress: Callable[[], None]) -> Tensor:
        if self.tower is None:
            raise RequestError(TEXT_ONLY)
        return self.tower.encode(tensors, options, on_progress).to(self._kernels.activation_dtype).contiguous()

    def store_cross(
        self, states: Tensor, cache_indices: Tensor, adapter_slot: int, on_progress: Callable[[], None]
    ) -> None:
        sublayers = [sublayer for sublayer in self._sublayers if isinstance(sublayer, CrossAttention)]
        for some, places in zip(states.split(self._max_rows), cache_indices.split(self._max_rows), strict=True):
            slots = torch.full_like(places, adapter_slot) if adapter_slot >= 0 else None
            for sublayer in sublayers:
                sublayer.store(some, places, slots, self._buffers.view(len(some)))
                on_progress()

    def check_adapter(self, path: str) -> None:
        self._adapters.check(path)

    def load_adapter(self, slot: int, path: str) -> None:
        """An adapter that is refused leaves the slot as it was."""
        changes = self._adapters.read(path)
        try:
            for linear in self._linears:
                linear.reserve_adapters(self._adapters.slots, self._adapters.max_rank)
        except torch.OutOfMemoryError:
            raise RequestError(
                f"Adapters need {spell_bytes(self.adapter_bytes)} of device memory, which is not free. "
                "Start the server with a lower --max-loras, --max-lora-rank or --kv-cache-tokens."
            ) from None
        for linear in self._linears:
            linear.set_adapter(slot, changes)
