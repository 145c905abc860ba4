"""Packs an encoded weight into the panels of `integer_tile`, and looks rows up in them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton_engine.kernels.cpu.compiler import Kernel
from baton_engine.kernels.cpu.language.byte_products import as_lanes, signed_weight_bias
from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, IntMatrix, Ints, Stored, inline, subroutine
from baton_engine.kernels.cpu.language.integer_tile import CHUNK_INPUTS, PANEL_OUTPUTS, CodeLayout, Panel
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES
from baton_engine.kernels.cpu.language.values import F32, I8, I32, Pointer, Value, loop
from baton_engine.kernels.cpu.language.vectors import extract_lane
from baton_engine.kernels.cpu.memory import Arena
from baton_engine.kernels.weight import BY_GROUP, BY_SUBGROUP, Weight
from baton_engine.sizes import ceil_div


@dataclass(frozen=True)
class IntegerWeight:
    values: Tensor  # uint8 [panels, the bytes of a panel]
    layout: CodeLayout
    element: str  # the layout's name
    multipliers_at: int
    codes_at: int
    group_shift: int
    subgroup_shift: int
    table: Tensor  # int32 [4]: the 16 levels as they are multiplied
    zero_point: int  # what each code or level is too large by, as it is multiplied
    row_scales: Tensor  # float32 [panels * PANEL_OUTPUTS]
    bias: Tensor  # the same
    input_order: Tensor | None
    outputs: int
    inputs: int
    width: int

    def panel_fields(self) -> dict[str, Any]:
        """The arguments by which a kernel finds its way in a panel."""
        names = ("values", "multipliers_at", "codes_at", "group_shift", "subgroup_shift", "table", "row_scales")
        sizes = {"panel_bytes": self.values.shape[1], "chunks": self.width // CHUNK_INPUTS, "outputs": self.outputs}
        return {name: getattr(self, name) for name in names} | sizes


def pack_integers(weight: Weight, arena: Arena, run: Callable[[Kernel, int, Any], None]) -> IntegerWeight:
    """`run` runs a kernel on the back end's threads."""
    assert weight.encoding is not None
    encoding, panels = weight.encoding, ceil_div(weight.outputs, PANEL_OUTPUTS)
    step = CHUNK_INPUTS if weight.subgroup_size % CHUNK_INPUTS == 0 else CHUNK_INPUTS // 2
    floats = list(weight.tensors(BY_GROUP).values())
    if floats[0].dtype != floats[-1].dtype:
        floats = [tensor.float() for tensor in floats]
    floats, group_shift = _in_powers_of_two(floats, weight.group_size // step, weight.width // step)
    integers = list(weight.tensors(BY_SUBGROUP).values())
    integers, subgroup_shift = _in_powers_of_two(integers, weight.subgroup_size // step, weight.width // step)
    bias = signed_weight_bias() if encoding.bits == 8 or encoding.levels else 0
    zero_point = bias + (0 if encoding.levels else encoding.zero_point)
    layout = CodeLayout(
        bits=encoding.bits,
        step=step,
        has_table=encoding.levels is not None,
        has_zero_point=zero_point != 0,
        has_multipliers=weight.multipliers is not None,
        has_offsets=weight.offsets is not None,
        has_offset_multipliers=weight.offset_multipliers is not None,
        scale_element=str(floats[0].dtype).removeprefix("torch."),
    )

    multipliers_at = _bytes_in_panel(floats)
    codes_at = multipliers_at + _bytes_in_panel(integers)
    panel_bytes = codes_at + PANEL_OUTPUTS * weight.width * encoding.bits // 8
    values = arena.take(panels * panel_bytes, torch.uint8).view(panels, panel_bytes)
    words, first = values[:, codes_at:].view(torch.int32), 0
    for plane in weight.tensors(("values", "high_bits")).values():
        bits, source = 8 * plane.shape[1] // weight.width, plane.contiguous().view(torch.int32)
        sizes = {"outputs": weight.outputs, "chunks": weight.width // CHUNK_INPUTS, "chunk_words": encoding.bits}
        run(pack_codes, panels, PackCodesArgs(words[:, first * PANEL_OUTPUTS :], source, _moves(bits), bits, **sizes))
        first += bits
    # These come after the codes, so that all the threads have shared the cost of touching fresh memory.
    _interleave(values, floats)
    _interleave(values[:, multipliers_at:], integers)

    row_scales, biases = arena.take(2 * panels * PANEL_OUTPUTS, torch.float32).view(2, -1)
    row_scales[: weight.outputs] = 1 if weight.row_scales is None else weight.row_scales
    biases[: weight.outputs] = 0 if weight.bias is None else weight.bias
    return IntegerWeight(
        values=values,
        layout=layout,
        element=layout.name,
        multipliers_at=multipliers_at,
        codes_at=codes_at,
        group_shift=group_shift,
        subgroup_shift=subgroup_shift,
        table=(torch.tensor(encoding.levels or [0] * 16) + bias).to(torch.uint8).view(torch.int32),
        zero_point=zero_point,
        row_scales=row_scales,
        bias=biases,
        input_order=None if weight.input_order is None else weight.input_order.clone(),
        outputs=weight.outputs,
        inputs=weight.inputs,
        width=weight.width,
    )


def _in_powers_of_two(tensors: list[Tensor], group_steps: int, steps: int) -> tuple[list[Tensor], int]:
    """Split groups until a shift turns a step's number into its group's, and give that shift too."""
    if group_steps >= steps:
        return tensors, steps.bit_length()
    power = group_steps & -group_steps
    if power < group_steps:
        tensors = [tensor[:, torch.arange(0, steps, power) // group_steps] for tensor in tensors]
    return tensors, power.bit_length() - 1


def _bytes_in_panel(tensors: list[Tensor]) -> int:
    size = PANEL_OUTPUTS * sum(tensor.shape[1] * tensor.itemsize for tensor in tensors)
    return size + -size % CACHE_LINE


def _interleave(panels: Tensor, tensors: list[Tensor]) -> None:
    """Write tensors of [outputs, groups] at the start of each panel, as [groups, tensors, PANEL_OUTPUTS]."""
    for index, tensor in enumerate(tensors):
        bits = tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
        if padding := -len(bits) % PANEL_OUTPUTS:
            bits = functional.pad(bits, (0, 0, 0, padding))
        target = panels.view(bits.dtype)[:, : bits.shape[1] * len(tensors) * PANEL_OUTPUTS]
        target = target.unflatten(1, (-1, len(tensors), PANEL_OUTPUTS))[:, :, index]
        target.copy_(bits.unflatten(0, (-1, PANEL_OUTPUTS)).transpose(1, 2))


@cache
def _moves(bits: int) -> Tensor:
    """int32 [4, 256]: where each value of each byte of a word goes, so that field i lands in byte i % 4."""
    fields, values = 8 // bits, torch.arange(256) ^ (signed_weight_bias() if bits == 8 else 0)
    moved = torch.zeros(4, 256, dtype=torch.int64)
    for field in range(4 * fields):
        byte, place = divmod(field, fields)
        moved[byte] |= ((values >> (place * bits)) & (2**bits - 1)) << (field % 4 * 8 + field // 4 * bits)
    return moved.to(torch.int32)


class PackCodesArgs(NamedTuple):
    panels: IntMatrix  # from the first word that this plane of bits has in a panel
    source: IntMatrix
    moves: IntMatrix
    words: int  # that the plane has for each output in a chunk
    outputs: int
    chunks: int
    chunk_words: int  # that all planes have


@inline
def _moved(args: PackCodesArgs, word: int) -> int:
    low = args.moves[0][word & 255] | args.moves[1][(word >> 8) & 255]
    return low | args.moves[2][(word >> 16) & 255] | args.moves[3][(word >> 24) & 255]  # type: ignore[no-any-return]


def pack_codes(args: PackCodesArgs, panel: int, scratch: Floats) -> None:
    first = 0
    while first < args.chunks:  # in pieces that stay in the L1 cache
        last = min(first + 16, args.chunks)
        for index in range(min(PANEL_OUTPUTS, args.outputs - panel * PANEL_OUTPUTS)):
            source, target = args.source[panel * PANEL_OUTPUTS + index], args.panels[panel] + index
            for word in range(args.words):
                for chunk in range(first, last):
                    moved = _moved(args, source[chunk * args.words + word])
                    target[(chunk * args.chunk_words + word) * PANEL_OUTPUTS] = moved
        first = last


class EmbedIntegersArgs(NamedTuple):
    out: FloatMatrix
    ids: Ints
    first_id: int
    add: bool
    input_order: Ints
    has_order: bool
    inputs: int
    zero_point: int
    values: Stored
    panel_bytes: int
    multipliers_at: int
    codes_at: int
    group_shift: int
    subgroup_shift: int
    table: Ints
    row_scales: Floats
    chunks: int
    outputs: int


@subroutine
def _dequantize_row(
    out: Pointer,
    values: Pointer,
    panel_at: Value,
    multipliers_at: Value,
    codes_at: Value,
    group_shift: Value,
    subgroup_shift: Value,
    table: Pointer,
    chunks: Value,
    output: Value,
    zero_point: Value,
) -> None:
    panel = Panel(values.plus_bytes(panel_at), multipliers_at, codes_at, group_shift, subgroup_shift, table)
    column, lane = output // LANES, output & (LANES - 1)
    extend = "sext" if panel.layout.is_signed and not signed_weight_bias() else "zext"
    with loop(chunks.integer(0), chunks) as chunk:
        for step, sets in panel.steps(chunk):
            scales, offsets = panel.factors(step, column)
            scale, offset = extract_lane(scales, lane), None if offsets is None else extract_lane(offsets, lane)
            for index in sets:
                four = as_lanes(extract_lane(panel.codes(chunk, column, index), lane).splat(), I8).shuffle(range(LANES))
                real = (four.convert(extend, I32) - zero_point.convert("trunc", I32)).convert("sitofp", F32) * scale
                (out + chunk * CHUNK_INPUTS + 4 * index).write((real - offset if offset else real).shuffle(range(4)))


def embed_integers(args: EmbedIntegersArgs, row: int, scratch: Floats) -> None:
    out, token = args.out[row], args.ids[row] - args.first_id
    if not args.add:
        for k in range(args.inputs):
            out[k] = 0.0
    if 0 <= token < args.outputs:
        _dequantize_row(
            out=scratch,
            values=args.values,
            panel_at=token // PANEL_OUTPUTS * args.panel_bytes,
            multipliers_at=args.multipliers_at,
            codes_at=args.codes_at,
            group_shift=args.group_shift,
            subgroup_shift=args.subgroup_shift,
            table=args.table,
            chunks=args.chunks,
            output=token % PANEL_OUTPUTS,
            zero_point=args.zero_point,
        )
        for column in range(args.chunks * CHUNK_INPUTS):
            k = args.input_order[column] if args.has_order else column
            if 0 <= k < args.inputs:
                out[k] += scratch[column] * args.row_scales[token]
