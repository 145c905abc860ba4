"""The residual addition and RMSNorm or LayerNorm, in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.triton.chip import Chip, rows_per_tile, wait_for_inputs
from baton_engine.sizes import ceil_div, power_of_two


def norm(
    chip: Chip,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    residual: Tensor | None,
) -> None:
    size = len(weight)
    columns, groups = power_of_two(size), x.shape[1] // size
    chip.launch(
        _norm, (ceil_div(len(x) * groups, rows_per_tile(columns)),),
        out, out.stride(0), x, x.stride(0), residual, 0 if residual is None else residual.stride(0),
        weight, bias, float(eps), len(x),
        CENTERED=centered, SIZE=size, GROUPS_PER_ROW=groups, GROUPS=rows_per_tile(columns), COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _norm(
    out, out_stride, inputs, input_stride, residual, residual_stride, weight, bias, eps, rows,
    CENTERED: tl.constexpr, SIZE: tl.constexpr, GROUPS_PER_ROW: tl.constexpr,
    GROUPS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    group = (tl.program_id(0) * GROUPS + tl.arange(0, GROUPS))[:, None]
    within = tl.arange(0, COLUMNS)[None, :]
    row, column = (group // GROUPS_PER_ROW).to(tl.int64), group % GROUPS_PER_ROW * SIZE + within
    live = (row < rows) & (within < SIZE)
    factors = tl.load(weight + within, within < SIZE)
    wait_for_inputs(OVERLAP)
    x = tl.load(inputs + row * input_stride + column, live, other=0).to(tl.float32)
    if residual is not None:
        stream = residual + row * residual_stride + column
        total = (x + tl.load(stream, live, other=0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(stream, total, live)
        x = total.to(tl.float32)
    if CENTERED:
        x = tl.where(live, x - tl.sum(x, 1)[:, None] / SIZE, 0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
    x *= factors
    if bias is not None:
        x += tl.load(bias + within, within < SIZE)
    tl.store(out + row * out_stride + column, x, live)
