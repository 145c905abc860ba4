"""Reduces each input's rows to one. A work item is a few vectors of one input's columns, summed in order."""

import math
from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, IntMatrix
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import clamp_min, load, multiply_add, splat, store

POOL_KINDS = ("mean", "mean_sqrt_len_tokens", "weightedmean", "max")
MEAN, MEAN_SQRT_LEN, WEIGHTED_MEAN, MAX = range(len(POOL_KINDS))
ITEM_COLUMNS = 8 * LANES


class PoolArgs(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    spans: IntMatrix
    width: int
    kind: int


def pool(args: PoolArgs, item: int, scratch: Floats) -> None:
    index, part = divmod(item, (args.width + ITEM_COLUMNS - 1) // ITEM_COLUMNS)
    span, width = args.spans[index], args.width
    origin, start, stop = span[0], span[1], span[2]
    for at in range(part * ITEM_COLUMNS, min((part + 1) * ITEM_COLUMNS, width), LANES):
        total, highest, weights = splat(0.0), splat(-math.inf), 0.0
        for row in range(start, stop):
            x, weight = load(args.x[row] + at, width - at), row - origin + 1.0 if args.kind == WEIGHTED_MEAN else 1.0
            total, highest, weights = multiply_add(x, splat(weight), total), clamp_min(highest, x), weights + weight
        result = total / (math.sqrt(weights) if args.kind == MEAN_SQRT_LEN else weights)
        if args.kind == MAX:
            result = highest + total * 0.0  # The sum carries any NaN, which the maximum has dropped.
        store(args.out[index] + at, result, width - at)
