"""The one decoder: an embedding, the pre-norm blocks that its spec lists, and a head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels
from baton_engine.models.blocks import BLOCKS, CrossAttention
from baton_engine.models.buffers import Buffers, Rows
from baton_engine.models.interface import Batch
from baton_engine.models.parts import AdapterSource, Parts, WeightSource
from baton_engine.models.sharding import Ranks
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import Tower
from baton_engine.sizes import spell_bytes
from baton_shared.errors import RequestError

TEXT_ONLY = "This model reads only text. Serve a vision or audio model to send it images or sound."


class Decoder:
    """Implements `Model`, or one rank's share of it. No position may reach `context`."""

    def __init__(
        self,
        spec: DecoderSpec,
        kernels: Kernels,
        source: WeightSource,
        adapters: AdapterSource,
        context: int,
        tower: Tower | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.vocab_size, self.hidden_size, self.max_positions = spec.vocab_size, spec.hidden_size, spec.max_positions
        self._spec, self._kernels, self._adapters = spec, kernels, adapters
        self._ranks = ranks or Ranks()
        self._share = share = self._ranks.share
        # The largest weights go first, while there is still room for a second copy of one.
        outer, held, head = spec.outer_modules(), share.modules(spec), "embed" if spec.tied else "head"
        tables = {x.role: kernels.pack(source.matrix(x)) for x in outer.values() if len(x.shape) == 2 and x in held}
        self._embedding, self._head, self._positions = map(tables.get, ("embed", head, "positions"))
        self._first_id, self._head_spans = share.outputs(outer["embed"]).start, share.spans(outer[head])

        rotary = spec.rotary.build(context, kernels.device) if spec.rotary else None
        parts = Parts(kernels, source, spec.norm, rotary, self._ranks)
        self._layers = [
            [BLOCKS[type(block)](block, spec.block_modules(block, index), parts) for block in spec.layers[index]]
            for index in share.layers(len(spec.layers))
        ]
        self._final_norm = parts.norm(outer["final_norm"]) if share.has_head else None
        self._blocks = [block for layer in self._layers for block in layer]
        self._linears, self._caches = parts.linears, list(parts.caches.values())
        self.block_bytes = sum(cache.block_bytes for cache in self._caches)
        self.adapter_bytes = sum(linear.adapter_bytes(adapters.slots, adapters.max_rank) for linear in self._linears)
        self.cross_keys = 0 if tower is None else tower.cross_keys
        self.tower = tower if share.has_tower else None
        if self.tower is not None:
            self.tower.load(source, kernels.device, kernels.activation_dtype)

    def allocate_buffers(self, max_rows: int) -> None:
        projected = max(sum(block.projected_widths) for block in self._blocks)
        mixed = max(sum(block.mixed_widths) for block in self._blocks)
        self._buffers = Buffers(self._kernels, max_rows, self.hidden_size, projected, mixed)
        self._max_rows = max_rows

    def allocate_cache(self, num_blocks: int) -> None:
        for cache in self._caches:
            cache.allocate(num_blocks)

    def forward(self, batch: Batch, advance: Callable[[], None]) -> Tensor:
        rows = self._buffers.cut(batch.token_ids.shape[0])
        if self._share.embeds:
            self._embed(batch, rows)
        else:
            self._ranks.receive(rows.residual)
        x, residual = self._run_layers(batch, rows, advance)
        if self._final_norm:
            self._final_norm.run(rows.normed, x, residual)
        else:
            self._ranks.send(x if residual is None else residual.add_(x))
        return rows.normed

    def _embed(self, batch: Batch, rows: Rows) -> None:
        self._kernels.embed(rows.residual, self._embedding, batch.token_ids, self._first_id)
        if self._share.shards > 1:
            self._ranks.add_up(rows.residual)
        for first, states in batch.embeddings:
            rows.residual[first : first + len(states)] = states
        if self._positions is not None:
            self._kernels.embed(rows.residual, self._positions, batch.positions[0], add=True)

    def _run_layers(self, batch: Batch, rows: Rows, advance: Callable[[], None]) -> tuple[Tensor, Tensor | None]:
        """Starts from `rows.residual`. The stream is then the sum of the two results, or the first if no block ran."""
        x, residual = rows.residual, None
        for layer in self._layers:
            for block in layer:
                if block.reads_media and batch.cross_keys is None:
                    continue
                block.norm.run(rows.normed, x, residual)
                block.run(batch, rows)
                x, residual = rows.update.whole, rows.residual
            advance()
        return x, residual

    def logits(self, out: Tensor, hidden: Tensor) -> None:
        if not self._share.has_head:
            return
        if self._share.shards == 1:
            self._kernels.linear(out, hidden, self._head)
        else:
            self._kernels.linear(out[:, self._head_spans[self._share.shard]], hidden, self._head)
            self._ranks.join_columns(out, self._head_spans)
        if self._spec.logit_scale != 1:
            self._kernels.scale(out, self._spec.logit_scale)

    def encode(self, tensors: dict[str, Tensor], options: dict[str, Any], advance: Callable[[], None]) -> Tensor:
        if self.tower is None:
            raise RequestError(TEXT_ONLY)
        return self.tower.encode(tensors, options, advance).to(self._kernels.activation_dtype).contiguous()

    def store_cross(
        self, states: Tensor, cache_indices: Tensor, adapter_slot: int, advance: Callable[[], None]
    ) -> None:
        blocks = [block for block in self._blocks if isinstance(block, CrossAttention)]
        for some, places in zip(states.split(self._max_rows), cache_indices.split(self._max_rows), strict=True):
            slots = torch.full_like(places, adapter_slot) if adapter_slot >= 0 else None
            for block in blocks:
                block.store(some, places, slots, self._buffers.cut(len(some)))
                advance()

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
