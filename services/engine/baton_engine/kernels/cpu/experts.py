"""The CPU's layout of a group of experts, and the operations that its grouped product is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton_engine.kernels.cpu.compiler import Kernel, address_of
from baton_engine.kernels.cpu.language.extension import word_offsets
from baton_engine.kernels.cpu.operations import experts
from baton_engine.kernels.cpu.thread_pool import ARGUMENTS, encode_operation
from baton_engine.kernels.routing import Routing

SHARES_PER_THREAD = 64  # so that the thread that finishes last is not far behind the others


class Operation(NamedTuple):
    kernel: Kernel
    items: int
    arguments: Any
    stored: str = ""


@dataclass(frozen=True)
class PackedExperts:
    weights: Sequence[Any]  # as `pack` made them; the templates point into their memory
    product: Operation  # the first expert's, for the most rows that one product takes
    templates: Tensor  # int64: every expert's product, encoded
    input_orders: Tensor | None  # int32 [experts, width], if any expert has one

    @staticmethod
    def of(weights: Sequence[Any], products: Sequence[Operation], input_orders: Tensor | None) -> "PackedExperts":
        encoded = (encode_operation(address_of(x.kernel, x.stored), x.items, x.arguments) for x in products)
        templates = torch.frombuffer(bytearray().join(encoded), dtype=torch.int64)
        return PackedExperts(weights, products[0], templates, input_orders)


def grouped_product(
    out: Tensor, x: Tensor, step_stride: int, packed: PackedExperts, routing: Routing, threads: int
) -> list[Operation]:
    """x is in the sorted order, and in the form that the product reads. Only rounded inputs have a `step_stride`."""
    held, pairs, product = len(packed.weights), len(out), packed.product
    length, max_rows = len(packed.templates) // held, product.arguments.rows
    most_products = min(held, pairs) + pairs // max_rows
    plan = torch.empty(1 + most_products * length, dtype=torch.int64)
    words = word_offsets(product.arguments.__class__)
    planning = experts.PlanArgs(
        plan=plan,
        templates=packed.templates,
        starts=routing.starts,
        out=out,
        x=x,
        held=held,
        max_rows=max_rows,
        length=length,
        out_word=ARGUMENTS + words["out"],
        x_word=ARGUMENTS + words["x"],
        rows_word=ARGUMENTS + words["rows"],
        step_stride_word=ARGUMENTS + words["step_stride"] if step_stride else 0,
        step_stride=step_stride,
    )
    shares = min(most_products * product.items, SHARES_PER_THREAD * threads)
    return [
        Operation(experts.plan_products, 1, planning),
        Operation(experts.run_plan, shares, experts.RunPlanArgs(plan, length, product.items, shares)),
    ]
