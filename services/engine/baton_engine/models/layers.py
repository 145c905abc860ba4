"""What the residual stream passes through: the embedding that starts it, and the layers that add to it."""

from typing import NamedTuple

from torch import Tensor

from baton_engine.kernels.interface import Kernels, PackedWeight
from baton_engine.models.buffers import Activations, Columns
from baton_engine.models.builder import LayerBuilder, Norm
from baton_engine.models.experts import EXPERT_SUBLAYERS
from baton_engine.models.interface import Batch
from baton_engine.models.latent import LATENT_SUBLAYERS
from baton_engine.models.recurrent import RECURRENT_SUBLAYERS
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayers import SUBLAYERS, Sublayer
from baton_engine.models.weight_spec import WeightSpec

ALL_SUBLAYERS = SUBLAYERS | EXPERT_SUBLAYERS | RECURRENT_SUBLAYERS | LATENT_SUBLAYERS


class ResidualStream:
    """The hidden state of one step. An update waits for the next norm, which adds it in the same pass over memory."""

    def __init__(self, kernels: Kernels, buffers: Activations) -> None:
        self._kernels, self._buffers = kernels, buffers
        self.has_pending_update = False  # `buffers.update` has yet to be added to `buffers.residual`

    def value(self) -> Tensor:
        residual = self._buffers.residual
        if self.has_pending_update:
            self._kernels.add(residual, residual, self._buffers.update.whole)
            self.has_pending_update = False
        return residual

    def normalized(self, norm: Norm) -> Tensor:
        buffers = self._buffers
        if self.has_pending_update:
            norm.run(buffers.normed, buffers.update.whole, buffers.residual)
            self.has_pending_update = False
        else:
            norm.run(buffers.normed, buffers.residual)
        return buffers.normed

    def normalized_before_update(self, norm: Norm) -> Tensor:
        """The norm of the stream as it was before the last sublayer's update, which is then added."""
        norm.run(self._buffers.normed, self._buffers.residual)
        self.value()
        return self._buffers.normed


class VocabParallelEmbedding:
    """A table of which each tensor-parallel rank holds some rows."""

    def __init__(self, weight_spec: WeightSpec, scale: float, builder: LayerBuilder) -> None:
        self._kernels, self._comm, self._scale = builder.kernels, builder.comm, scale
        self._first_id = builder.comm.shard.outputs(weight_spec).start
        self.table: PackedWeight = builder.table(weight_spec)

    def run(self, out: Tensor, token_ids: Tensor) -> None:
        self._kernels.embed(out, self.table, token_ids, self._first_id)
        if self._comm.shard.tp_size > 1:
            self._comm.all_reduce(out)
        if self._scale != 1:
            self._kernels.scale(out, self._scale)


class PerLayerEmbedding:
    """Fills `Activations.per_layer_inputs` from a table of its own and a projection of the ordinary embedding."""

    def __init__(self, spec: DecoderSpec, builder: LayerBuilder) -> None:
        assert spec.per_layer_input is not None
        weights, self._kernels = spec.outer_weights(), builder.kernels
        self._tokens = VocabParallelEmbedding(weights["per_layer_embed"], spec.per_layer_input.size**0.5, builder)
        self._projection = builder.linear(weights["per_layer_embed_projection"])
        self._norm = builder.norm(weights["per_layer_embed_norm"])
        self._media_token_id = spec.per_layer_input.media_token_id

    def run(self, embedded: Tensor, batch: Batch, buffers: Activations) -> None:
        kernels, out, token_ids = self._kernels, buffers.per_layer_inputs, batch.token_ids
        if batch.embeddings:  # Such a step is never captured, so it may use torch.
            token_ids = token_ids.clone()
            for first, states in batch.embeddings:
                token_ids[first : first + len(states)] = self._media_token_id
        looked_up = buffers.projected[self._projection.widths].whole
        self._tokens.run(looked_up, token_ids)
        self._projection.run(Columns.undivided(out), embedded, batch.adapter_indices)
        kernels.scale(out, embedded.shape[1] ** -0.5)
        self._norm.run(out, out)
        kernels.add(out, out, looked_up)
        kernels.scale(out, 2**-0.5)


class InputEmbedding:
    """Starts the residual stream from a step's tokens, the towers' outputs and any learned positions."""

    def __init__(self, spec: DecoderSpec, builder: LayerBuilder) -> None:
        weights, self._kernels = spec.outer_weights(), builder.kernels
        self._per_layer = PerLayerEmbedding(spec, builder) if spec.per_layer_input else None
        self.tokens = VocabParallelEmbedding(weights["embed"], spec.embedding_scale, builder)
        self._norm = builder.weightless_norm(spec.hidden_size) if spec.embedding_norm else None
        self._positions = builder.table(weights["positions"]) if spec.learned_positions else None
        self._first_position = -spec.encoder.position_offset if spec.encoder else 0
        self._token_types = builder.table(weights["token_types"]) if "token_types" in weights else None
        self._last_norm = builder.norm(weights["embed_norm"]) if spec.encoder else None

    def run(self, batch: Batch, buffers: Activations) -> None:
        out = buffers.residual
        self.tokens.run(out, batch.token_ids)
        if self._norm:
            self._norm.run(out, out)
        for first, states in batch.embeddings:
            out[first : first + len(states)] = states[:, : out.shape[1]]
        if self._positions is not None:
            self._kernels.embed(out, self._positions, batch.positions[0], self._first_position, add=True)
        if self._token_types is not None:
            assert batch.token_types is not None
            self._kernels.embed(out, self._token_types, batch.token_types, add=True)
        if self._last_norm:
            self._last_norm.run(out, out)
        if self._per_layer:
            self._per_layer.run(out, batch, buffers)


class NormedSublayer(NamedTuple):
    pre_norm: Norm | None
    sublayer: Sublayer
    post_norm: Norm | None


class DecoderLayer:
    def __init__(self, spec: DecoderSpec, index: int, builder: LayerBuilder) -> None:
        self._spec, self._kernels = spec, builder.kernels
        weights = spec.layer_weights(index)

        def norm(role: str) -> Norm | None:
            return builder.norm(weights[role]) if role in weights else None

        self._normed_sublayers = [
            NormedSublayer(
                norm(f"{sublayer.name}_norm"),
                ALL_SUBLAYERS[type(sublayer)](sublayer, index, weights, builder),
                norm(f"{sublayer.name}_post_norm"),
            )
            for sublayer in spec.layers[index]
        ]
        self.sublayers = [each.sublayer for each in self._normed_sublayers]
        self._scalar = builder.scalar(weights["layer_scalar"]) if spec.layer_scalars else 1.0

    def run(self, stream: ResidualStream, batch: Batch, buffers: Activations) -> None:
        update = buffers.update.whole
        for index, (pre_norm, sublayer, post_norm) in enumerate(self._normed_sublayers):
            if sublayer.reads_media and batch.cross_rows is None:
                continue
            if pre_norm is None:
                x = stream.value()
            elif self._spec.parallel_sublayers and index > 0:
                x = stream.normalized_before_update(pre_norm)
            else:
                x = stream.normalized(pre_norm)
            sublayer.run(x, batch, buffers)
            if post_norm and self._spec.norms_the_sum:
                post_norm.run(x, x, update)  # The sum is made in `update`, and its norm replaces the stream.
                continue
            if post_norm:
                post_norm.run(update, update)
            if self._spec.update_scale != 1:
                self._kernels.scale(update, self._spec.update_scale)
            stream.has_pending_update = True
        if self._scalar != 1:
            self._kernels.scale(stream.value(), self._scalar)
