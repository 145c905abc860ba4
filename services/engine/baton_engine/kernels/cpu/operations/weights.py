"""The layout of a packed weight of a float type, the kernel that writes it, and the kernel that looks rows up in it."""

from dataclasses import dataclass
from typing import NamedTuple

from numba import types
from torch import Tensor

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, Ints, Stored, primitive
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.tile import panel_row
from baton_engine.kernels.cpu.language.values import Pointer, Value
from baton_engine.kernels.cpu.language.vectors import extract_lane

TILE_COLUMNS = 2 * LANES  # a tile covers two panels, so outputs are padded with zeros to a multiple of this


@dataclass(frozen=True)
class PanelWeight:
    """A weight in panels of LANES outputs, each of which a product reads from start to end."""

    values: Tensor  # [panels, inputs, LANES], or in pairs as `tile.Panels` says
    scales: Tensor | None  # float32 [panels, groups, LANES]
    bias: Tensor  # float32 [panels * LANES]
    element: str
    outputs: int
    inputs: int
    group_size: int
    groups: int
    rounds_inputs: bool  # to bfloat16, for the processor's dot products


@primitive(types.int64)
def panel_depth(panel: Pointer, inputs: Value) -> Value:
    """Inputs of bfloat16 are padded with zeros to whole pairs."""
    return inputs + (inputs & 1) if panel.element == "bfloat16" else inputs


class PackArgs(NamedTuple):
    panels: Stored
    source: Stored
    output_stride: int
    input_stride: int
    outputs: int
    inputs: int


@primitive(types.int64)
def _offset_in_panel(panel: Pointer, k: Value, lane: Value) -> Value:
    return (k & -2) * LANES + lane * 2 + (k & 1) if panel.element == "bfloat16" else k * LANES + lane


def pack(args: PackArgs, panel: int, scratch: Floats) -> None:
    target = args.panels + panel * panel_depth(args.panels, args.inputs) * LANES
    start = 0
    while start < args.inputs:  # in pieces that stay in the L1 cache
        stop = min(start + 256, args.inputs)
        for index in range(min(LANES, args.outputs - panel * LANES)):
            row = args.source + (panel * LANES + index) * args.output_stride
            for k in range(start, stop):
                target[_offset_in_panel(target, k, index)] = row[k * args.input_stride]
        start = stop


class EmbedArgs(NamedTuple):
    out: FloatMatrix
    ids: Ints
    values: Stored
    scales: Floats
    has_scales: bool
    outputs: int
    inputs: int
    group_size: int
    groups: int
    first_id: int
    add: bool


@primitive(types.float32)
def _weight_at(panels: Pointer, offset: Value, index: Value) -> Value:
    """`offset` is panel * `panel_depth` + input, and `index` is the output within that panel."""
    weight: Value = extract_lane(panel_row(panels, offset & -2, offset & 1), index)
    return weight


def embed(args: EmbedArgs, row: int, scratch: Floats) -> None:
    out, token = args.out[row], args.ids[row] - args.first_id
    if not args.add:
        for k in range(args.inputs):
            out[k] = 0.0
    if 0 <= token < args.outputs:
        panel, index = token // LANES, token % LANES
        for group in range(args.groups):
            scale = args.scales[(panel * args.groups + group) * LANES + index] if args.has_scales else 1.0
            for k in range(group * args.group_size, min((group + 1) * args.group_size, args.inputs)):
                out[k] += _weight_at(args.values, panel * panel_depth(args.values, args.inputs) + k, index) * scale
