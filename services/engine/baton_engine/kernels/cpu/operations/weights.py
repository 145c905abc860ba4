"""The layout of a packed weight, the kernel that writes it, and the kernel that looks rows up in it."""

from dataclasses import dataclass
from typing import NamedTuple

from numba import types
from torch import Tensor

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, Ints, Stored, primitive
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.twins import TWINS
from baton_engine.kernels.cpu.language.values import F32, Address, Value
from baton_engine.kernels.cpu.language.vectors import lane, load, slot

PAIR = 2 * LANES  # a tile covers two panels, so outputs are padded with zeros to a multiple of this


@dataclass(frozen=True)
class Panels:
    """A weight in panels of LANES outputs, each of which a product reads from start to end."""

    values: Tensor  # [panels, inputs, LANES], or [panels, inputs / 2, LANES] of twins
    scales: Tensor | None  # float32 [panels, groups, LANES]
    bias: Tensor  # float32 [panels * LANES]
    element: str
    outputs: int
    inputs: int
    group_size: int
    groups: int


class Pack(NamedTuple):
    panels: Stored
    source: Stored
    output_stride: int
    input_stride: int
    outputs: int
    inputs: int


def pack(op: Pack, panel: int, scratch: Floats) -> None:
    target = op.panels + panel * op.inputs * LANES
    start = 0
    while start < op.inputs:  # in pieces that stay in the first cache
        stop = min(start + 256, op.inputs)
        for index in range(min(LANES, op.outputs - panel * LANES)):
            row, column = op.source + (panel * LANES + index) * op.output_stride, target + slot(target, index)
            for k in range(start, stop):
                column[k * LANES] = row[k * op.input_stride]
        start = stop


class Embed(NamedTuple):
    out: FloatMatrix
    ids: Ints
    values: Stored
    scales: Floats
    scaled: bool
    outputs: int
    inputs: int
    group_size: int
    groups: int
    first_id: int
    add: bool


@primitive(types.float32)
def _weight_at(panels: Address, place: Value, index: Value) -> Value:
    """`place` is panel * inputs + input, and `index` is the output within that panel."""
    if panels.element == TWINS:
        twin = Address(panels.builder, (panels + (place >> 1) * LANES + index).raw, "int8")
        return (twin + (place & 1)).read().convert("sitofp", F32)
    weight: Value = lane(load(panels + place * LANES), index)
    return weight


def embed(op: Embed, row: int, scratch: Floats) -> None:
    out, token = op.out[row], op.ids[row] - op.first_id
    if not op.add:
        for k in range(op.inputs):
            out[k] = 0.0
    if 0 <= token < op.outputs:
        panel, index = token // LANES, token % LANES
        for group in range(op.groups):
            scale = op.scales[(panel * op.groups + group) * LANES + index] if op.scaled else 1.0
            for k in range(group * op.group_size, min((group + 1) * op.group_size, op.inputs)):
                out[k] += _weight_at(op.values, panel * op.inputs + k, index) * scale
