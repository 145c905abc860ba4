"""Holds one rank's part of the state pages, and says where in a page each recurrent layer keeps its state."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels
from baton_engine.kernels.recurrence import conv_state_floats, scan_state_floats
from baton_engine.models.recurrent_spec import RecurrentSpec, ScanSpec
from baton_engine.models.sharding import Shard
from baton_engine.models.spec import DecoderSpec
from baton_engine.sizes import ceil_div

LINE_FLOATS = 16  # every state starts on a cache line


@dataclass
class LayerState:
    """One layer's columns of the pages. They are empty until the pool is allocated."""

    conv_floats: int
    scan_floats: int
    conv_pages: Tensor = field(default_factory=lambda: torch.empty(0))
    scan_pages: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def floats(self) -> int:
        return self.scan_floats + ceil_div(self.conv_floats, LINE_FLOATS) * LINE_FLOATS


def lay_out_states(spec: DecoderSpec, shard: Shard) -> dict[int, LayerState]:
    """The states of a rank's recurrent layers, by layer."""
    states = {}
    for layer in shard.layers(len(spec.layers)):
        for sublayer in [each for each in spec.layers[layer] if isinstance(each, RecurrentSpec)]:
            weights, scan_floats = spec.layer_weights(layer), 0
            rows = {role: shard.outputs(weights[role]) for role in sublayer.convolved}
            widths = {role: own.stop - own.start for role, own in rows.items()}
            if isinstance(sublayer, ScanSpec):
                heads = widths["state_v"] // sublayer.value_size
                scan_floats = scan_state_floats(heads, sublayer.key_size, sublayer.value_size)
            states[layer] = LayerState(conv_state_floats(sublayer.conv_size, sum(widths.values())), scan_floats)
    return states


def page_bytes(spec: DecoderSpec, shard: Shard) -> int:
    """What one state page takes on this rank. It is 0 without recurrent layers."""
    return sum(state.floats for state in lay_out_states(spec, shard).values()) * torch.float32.itemsize


class StatePool:
    def __init__(self, kernels: Kernels, spec: DecoderSpec, shard: Shard) -> None:
        self._kernels = kernels
        self.layers = lay_out_states(spec, shard)

    def allocate(self, num_pages: int) -> None:
        """Reserve the pages, in place of any earlier ones."""
        if not self.layers:
            return
        states = self.layers.values()
        for state in states:
            state.conv_pages = state.scan_pages = torch.empty(0)  # The old pool goes first, so that both need not fit.
        sizes = [state.floats for state in states]
        pages = self._kernels.new_state_pages(num_pages, sum(sizes))
        for state, own in zip(states, pages.split(sizes, dim=1), strict=True):
            state.scan_pages = own[:, : state.scan_floats]
            state.conv_pages = own[:, state.scan_floats : state.scan_floats + state.conv_floats]
