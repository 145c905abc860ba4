"""Packs each weight for the kernel that suits it, and encodes the operations that read packed weights.

Encoded and int8 weights are multiplied as integers. All others are widened to float32 as they are read, unless
bfloat16 weights are to be multiplied as they are.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from baton_engine.kernels.cpu.compiler import address_of
from baton_engine.kernels.cpu.experts import Operation, PackedExperts, grouped_product
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import pad_to_lanes
from baton_engine.kernels.cpu.memory import Arena, Workspace
from baton_engine.kernels.cpu.operations import integer_linear, integer_weights, linear, rowwise, weights
from baton_engine.kernels.cpu.operations.integer_weights import IntegerWeight
from baton_engine.kernels.cpu.operations.weights import TILE_COLUMNS, PanelWeight
from baton_engine.kernels.cpu.thread_pool import ThreadPool
from baton_engine.kernels.routing import Routing
from baton_engine.kernels.weight import Encoding, Weight
from baton_engine.sizes import ceil_div
from baton_shared.errors import StartupError

CpuWeight: TypeAlias = PanelWeight | IntegerWeight


def element_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Products:
    def __init__(self, threads: ThreadPool, run: Callable[..., None], in_bfloat16: bool = False) -> None:
        """`run` takes the fields of an `Operation`, and runs or records it."""
        self._threads, self._run, self._arena = threads, run, Arena()
        self._in_bfloat16 = in_bfloat16
        self._inputs = Workspace()

    def pack(self, weight: Weight) -> CpuWeight:
        if weight.values.dtype == torch.int8 and weight.encoding is None:
            assert weight.scales is not None
            weight = Weight.from_codes(weight.values, Encoding(8), weight.scales, weight.group_size, bias=weight.bias)
        if weight.encoding:
            packed = integer_weights.pack_integers(weight, self._arena, self._run)
            address_of(integer_linear.round_to_int8, "")
            address_of(integer_linear.integer_linear, packed.element)
            self._threads.reserve_scratch(weight.width)
            return packed
        element, outputs, inputs = element_name(weight.values.dtype), weight.outputs, weight.inputs
        groups = 1 if weight.scales is None else weight.scales.shape[1]
        if rounds_inputs := self._in_bfloat16 and element == "bfloat16":
            address_of(linear.round_to_bfloat16, "")
        address_of(linear.bfloat16_linear if rounds_inputs else linear.linear, element)
        address_of(weights.embed, element)
        self._threads.reserve_scratch(linear.scratch_floats(inputs))
        bias = self._arena.take(ceil_div(outputs, TILE_COLUMNS) * TILE_COLUMNS, torch.float32)
        if weight.bias is not None:
            bias[:outputs] = weight.bias
        return PanelWeight(
            values=self._to_panels(weight.values),
            scales=None if weight.scales is None else self._to_panels(weight.scales.float()),
            bias=bias,
            element=element,
            outputs=outputs,
            inputs=inputs,
            group_size=inputs if groups == 1 else weight.group_size,
            groups=groups,
            rounds_inputs=rounds_inputs,
        )

    def _to_panels(self, matrix: Tensor) -> Tensor:
        outputs, inputs = matrix.shape
        depth = inputs + inputs % 2 if matrix.dtype == torch.bfloat16 else inputs
        panels = self._arena.take(ceil_div(outputs, TILE_COLUMNS) * TILE_COLUMNS * depth, matrix.dtype)
        arguments = weights.PackArgs(panels, matrix, matrix.stride(0), matrix.stride(1), outputs, inputs)
        self._run(weights.pack, ceil_div(outputs, LANES), arguments, element_name(matrix.dtype))
        return panels

    def embed(self, out: Tensor, table: CpuWeight, ids: Tensor, first_id: int, add: bool) -> None:
        if isinstance(table, IntegerWeight):
            look_up = integer_weights.EmbedIntegersArgs(
                out=out,
                ids=ids,
                first_id=first_id,
                add=add,
                input_order=table.input_order,
                has_order=table.input_order is not None,
                inputs=table.inputs,
                zero_point=table.zero_point,
                **table.panel_fields(),
            )
            self._run(integer_weights.embed_integers, out.shape[0], look_up, table.element)
            return
        arguments = weights.EmbedArgs(
            out=out,
            ids=ids,
            values=table.values,
            scales=table.scales,
            has_scales=table.scales is not None,
            outputs=table.outputs,
            inputs=table.inputs,
            group_size=table.group_size,
            groups=table.groups,
            first_id=first_id,
            add=add,
        )
        self._run(weights.embed, out.shape[0], arguments, table.element)

    def linear(self, out: Tensor, x: Tensor, weight: CpuWeight) -> None:
        rows, inputs = x.shape
        if (rows, weight.outputs, inputs) != (*out.shape, weight.inputs):
            raise ValueError(f"cannot multiply {x.shape} by [{weight.outputs}, {weight.inputs}].T into {out.shape}")
        step_stride = 0
        if isinstance(weight, IntegerWeight):
            x, step_stride = self._round(x, weight, orders=weight.input_order)
        elif weight.rounds_inputs:
            x = self._round_to_bfloat16(x)
        self._run(*_product(out, x, step_stride, weight, rows))

    def group_experts(self, experts: Sequence[CpuWeight]) -> PackedExperts:
        forms = {
            (each.layout.step, each.width, each.zero_point) if isinstance(each, IntegerWeight) else None
            for each in experts
        }
        if len(forms) > 1:
            raise StartupError(
                "The experts of a layer are quantized in different ways, which the cpu back end cannot multiply "
                "together. Pass --backend reference, or fetch a checkpoint whose experts are all alike."
            )
        first, orders = experts[0], None
        if isinstance(first, IntegerWeight):
            max_rows = integer_linear.rows_per_item(1 << 16, first)
            own = [each.input_order for each in experts if isinstance(each, IntegerWeight)]
            if any(order is not None for order in own):
                in_order = torch.arange(first.width, dtype=torch.int32)
                orders = torch.stack([in_order if order is None else order for order in own])
        else:
            max_rows = linear.rows_per_item(1 << 16, first.inputs)
        return PackedExperts.of(experts, [_product(None, None, 0, each, max_rows) for each in experts], orders)

    def grouped_linear(self, out: Tensor, x: Tensor, packed: PackedExperts, routing: Routing, gather: bool) -> None:
        first, step_stride = packed.weights[0], 0
        if isinstance(first, IntegerWeight):
            source_rows = routing.source_rows if gather else None
            x, step_stride = self._round(x, first, packed.input_orders, source_rows, routing.starts)
        elif first.rounds_inputs:
            x = self._round_to_bfloat16(x, routing.source_rows if gather else None)
        elif gather:
            rows, x = x, self._buffer(len(out) * x.shape[1]).view(len(out), x.shape[1])
            copying = rowwise.CopyArgs(x, rows, width=x.shape[1], rows=routing.source_rows, has_rows=True)
            self._run(rowwise.copy, len(x), copying)
        for operation in grouped_product(out, x, step_stride, packed, routing, self._threads.threads):
            self._run(*operation)

    def _round(
        self,
        x: Tensor,
        weight: IntegerWeight,
        orders: Tensor | None,
        source_rows: Tensor | None = None,
        starts: Tensor | None = None,
    ) -> tuple[Tensor, int]:
        """Each row's first record, and the words from one of a row's records to its next."""
        rows, words = (x if source_rows is None else source_rows).shape[0], weight.layout.record_words
        # A tile may read one row too many. An odd count also spreads a row's records over the sets of the cache.
        step_stride = ((rows + 1) | 1) * words
        out = self._buffer(weight.width // weight.layout.step * step_stride).view(-1, words)
        arguments = integer_linear.RoundArgs(
            out=out,
            step_stride=step_stride,
            x=x,
            rows=rows,
            source_rows=source_rows,
            has_source_rows=source_rows is not None,
            input_orders=orders,
            num_orders=0 if orders is None else orders.numel() // weight.width,
            order_starts=starts,
            inputs=weight.inputs,
            width=weight.width,
            step=weight.layout.step,
            zero_point=weight.zero_point,
        )
        self._run(integer_linear.round_to_int8, ceil_div(rows, integer_linear.ROUNDED_ROWS_PER_ITEM), arguments)
        return out, step_stride

    def _round_to_bfloat16(self, x: Tensor, source_rows: Tensor | None = None) -> Tensor:
        rows, words = (x if source_rows is None else source_rows).shape[0], pad_to_lanes(x.shape[1]) // 2
        out = self._buffer(rows * words).view(rows, words)
        arguments = linear.RoundToBFloat16Args(out, x, x.shape[1], source_rows, source_rows is not None)
        self._run(linear.round_to_bfloat16, rows, arguments)
        return out

    def _buffer(self, floats: int) -> Tensor:
        """It is valid until the next product."""
        return self._inputs.floats(floats)[:floats]


def _product(out: Tensor | None, x: Tensor | None, step_stride: int, weight: CpuWeight, rows: int) -> Operation:
    panels = ceil_div(weight.outputs, TILE_COLUMNS)
    if isinstance(weight, IntegerWeight):
        item_rows = integer_linear.rows_per_item(max(1, rows), weight)
        integers = integer_linear.IntegerLinearArgs(
            out=out,
            x=x,
            step_stride=step_stride,
            rows=rows,
            item_rows=item_rows,
            bias=weight.bias,
            **weight.panel_fields(),
        )
        return Operation(integer_linear.integer_linear, ceil_div(rows, item_rows) * panels, integers, weight.element)
    item_rows = linear.rows_per_item(max(1, rows), weight.inputs)
    arguments = linear.LinearArgs(
        out=out,
        x=x,
        values=weight.values,
        scales=weight.scales,
        bias=weight.bias,
        rows=rows,
        outputs=weight.outputs,
        inputs=weight.inputs,
        group_size=weight.group_size,
        groups=weight.groups,
        item_rows=item_rows,
    )
    kernel = linear.bfloat16_linear if weight.rounds_inputs else linear.linear
    return Operation(kernel, ceil_div(rows, item_rows) * panels, arguments, weight.element)
