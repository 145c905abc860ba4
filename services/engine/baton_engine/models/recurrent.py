"""The sublayers that carry a state from token to token. recurrent_spec.py says what each computes."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.recurrence import ConvWeights, ScanWeights, StateMetadata
from baton_engine.models.buffers import Activations
from baton_engine.models.builder import LayerBuilder, Norm, ShardedNorm
from baton_engine.models.interface import Batch
from baton_engine.models.recurrent_spec import DeltaNetSpec, MambaSpec, RecurrentSpec, ScanSpec, ShortConvSpec
from baton_engine.models.sublayers import Sublayer, Weights
from baton_engine.models.weight_spec import NormSpec

UNIT_LENGTH_EPS = 1e-6  # added to a sum of squares


class Recurrent(Sublayer):
    """The projections in and out, and this rank's channels of the convolution."""

    def __init__(self, spec: RecurrentSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        self._kernels, self._state = builder.kernels, builder.state_pool.layers[layer]
        self._roles = list(spec.projections(weights["state_out"].shape[0]))
        self._projections = builder.linear(*(weights[role] for role in self._roles))
        self._out = builder.linear(weights["state_out"])
        self._widths = dict(zip(self._roles, self._projections.widths, strict=True))
        self.projected_width = sum(self._projections.widths)

        taps, bias = builder.on_host(weights["conv"])
        by_part = torch.arange(len(taps)).split([weights[role].shape[0] for role in spec.convolved])
        own = [builder.comm.shard.outputs(weights[role]) for role in spec.convolved]
        channels = torch.cat([part[rows] for part, rows in zip(by_part, own, strict=True)])
        self._conv = ConvWeights(
            taps=taps[channels, 0].T.contiguous().to(self._kernels.device),
            bias=(torch.zeros(len(channels)) if bias is None else bias[channels]).to(self._kernels.device),
            silu=isinstance(spec, ScanSpec),
        )

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        assert batch.state_metadata is not None
        projected = buffers.projected[self._projections.widths]
        self._projections.run(projected, x, batch.adapter_indices)
        parts = dict(zip(self._roles, projected.parts, strict=True))
        self._out.run(buffers.update, self._mix(parts, batch.state_metadata, buffers), batch.adapter_indices)

    @abstractmethod
    def _mix(self, parts: dict[str, Tensor], metadata: StateMetadata, buffers: Activations) -> Tensor:
        """The input of the output projection, from the projected parts."""


class ShortConv(Recurrent):
    def __init__(self, spec: ShortConvSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        super().__init__(spec, layer, weights, builder)
        self.intermediate_width = self._widths["state_v"]

    def _mix(self, parts: dict[str, Tensor], metadata: StateMetadata, buffers: Activations) -> Tensor:
        out = buffers.intermediate[(self.intermediate_width,)].whole
        gates = parts["state_input_gate"], parts["state_gate"]
        self._kernels.causal_conv(out, parts["state_v"], self._conv, self._state.conv_pages, metadata, gates)
        return out


class Scan(Recurrent):
    """What a gated delta net and Mamba2 share."""

    def __init__(self, spec: ScanSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        super().__init__(spec, layer, weights, builder)
        self._convolved = spec.convolved
        self._conv_widths = [self._widths[role] for role in spec.convolved]
        first = sum(self._projections.widths[: self._roles.index(spec.convolved[0])])
        self._conv_columns = slice(first, first + sum(self._conv_widths))
        self._intermediate_widths = sum(self._conv_widths), self._widths["state_v"]  # the two kernels' outputs
        self.intermediate_width = sum(self._intermediate_widths)

        def by_head(role: str) -> Tensor:
            values = builder.on_host(weights[role])[0] if role in weights else torch.zeros(spec.heads)
            return values[builder.comm.shard.outputs(weights["state_step"])].to(self._kernels.device, copy=True)

        self._scan = ScanWeights(spec.key_size, by_head("log_decay").exp(), by_head("step_bias"), by_head("skip"))

    def _mix(self, parts: dict[str, Tensor], metadata: StateMetadata, buffers: Activations) -> Tensor:
        kernels, state = self._kernels, self._state
        convolved, out = buffers.intermediate[self._intermediate_widths].parts
        inputs = buffers.projected[self._projections.widths].whole[:, self._conv_columns]
        kernels.causal_conv(convolved, inputs, self._conv, state.conv_pages, metadata)
        self._before_scan(convolved)
        named = dict(zip(self._convolved, convolved.split(self._conv_widths, dim=1), strict=True))
        qkv = named["state_q"], named["state_k"], named["state_v"]
        kernels.recurrent_scan(
            out, qkv, parts["state_step"], parts.get("state_beta"), self._scan, state.scan_pages, metadata
        )
        self._gate_and_normalize(out, parts["state_gate"], buffers)
        return out

    def _before_scan(self, convolved: Tensor) -> None:
        """Change the convolution's output in place."""

    @abstractmethod
    def _gate_and_normalize(self, out: Tensor, gate: Tensor, buffers: Activations) -> None:
        """In place."""


class DeltaNet(Scan):
    def __init__(self, spec: DeltaNetSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        super().__init__(spec, layer, weights, builder)
        size = spec.key_size
        self._scan = replace(self._scan, scale=size**-0.5)
        self._norm = builder.norm(weights["state_norm"])
        # An RMSNorm divides by the root of the mean square, and this weight makes that the root of the sum.
        weight = torch.full((size,), size**-0.5, device=self._kernels.device)
        self._to_unit_length = Norm(self._kernels, NormSpec(UNIT_LENGTH_EPS / size), weight, None)

    def _before_scan(self, convolved: Tensor) -> None:
        q_and_k = convolved[:, : 2 * self._widths["state_k"]]
        self._to_unit_length.run(q_and_k, q_and_k)

    def _gate_and_normalize(self, out: Tensor, gate: Tensor, buffers: Activations) -> None:
        self._norm.run(out, out)
        self._kernels.activate(out, gate, "silu", out)


class Mamba(Scan):
    def __init__(self, spec: MambaSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        super().__init__(spec, layer, weights, builder)
        self._scan = replace(self._scan, step_limits=spec.step_limits)
        norm, shard = builder.norm(weights["state_norm"]), builder.comm.shard
        self._group_norms: list[Norm] = []
        self._sharded_norm = None
        if spec.key_heads < shard.tp_size:
            self._sharded_norm = ShardedNorm(norm, builder.comm, shard.slices(weights["state_v"]))
            self.projected_width = max(self.projected_width, len(norm.weight))
        else:
            own = norm.weight[shard.outputs(weights["state_v"])]
            self._group_norms = [replace(norm, weight=part) for part in own.chunk(spec.key_heads // shard.tp_size)]

    def _gate_and_normalize(self, out: Tensor, gate: Tensor, buffers: Activations) -> None:
        self._kernels.activate(out, gate, "silu", out)
        if self._sharded_norm:
            self._sharded_norm.run(out, buffers.projected)
            return
        for norm, group in zip(self._group_norms, out.chunk(len(self._group_norms), dim=1), strict=True):
            norm.run(group, group)


RECURRENT_SUBLAYERS: dict[type, Callable[[Any, int, Weights, LayerBuilder], Sublayer]] = {
    ShortConvSpec: ShortConv,
    DeltaNetSpec: DeltaNet,
    MambaSpec: Mamba,
}
