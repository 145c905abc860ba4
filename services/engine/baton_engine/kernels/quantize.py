"""Rounds a weight to integers at load, for `--quantization int8` and `int4`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from baton_engine.kernels.weight import Encoding, Weight
from baton_engine.sizes import ceil_div

GROUP_SIZE = 256  # for int8, 64 is barely more exact, and whole rows double the error
SUBGROUP_SIZE = 32
CHUNK = 1 << 20  # elements that are held as float32 at once
BYTES_PER_WEIGHT = {"int8": 1 + 4 / GROUP_SIZE, "int4": 1 / 2 + 2 / SUBGROUP_SIZE + 4 / GROUP_SIZE}
TINY = torch.finfo(torch.float32).tiny


def quantize_int8(weight: Weight) -> Weight:
    """Give each run of GROUP_SIZE inputs a symmetric scale. A weight that is already quantized is returned as it is."""
    if weight.scales is not None:
        return weight
    values = torch.empty(weight.values.shape, dtype=torch.int8)
    scales = torch.empty(weight.outputs, ceil_div(weight.inputs, GROUP_SIZE), dtype=torch.float32)
    for rows, grouped in _grouped_chunks(weight):
        scales[rows] = (grouped.abs().amax(2) / 127).clamp_(min=TINY)
        values[rows] = (grouped / scales[rows, :, None]).round_().flatten(1)[:, : weight.inputs]
    return Weight(values, weight.bias, scales, GROUP_SIZE)


def quantize_int4(weight: Weight) -> Weight:
    """Spread 16 levels over the range of each run of SUBGROUP_SIZE inputs, in the layout that GGUF's Q4_K has too."""
    if weight.scales is not None:
        return weight
    codes, groups = torch.empty(weight.values.shape, dtype=torch.uint8), ceil_div(weight.inputs, GROUP_SIZE)
    scales, offsets = torch.empty(2, weight.outputs, groups, dtype=torch.bfloat16)
    multipliers = torch.empty(2, weight.outputs, groups, GROUP_SIZE // SUBGROUP_SIZE, dtype=torch.int8)
    for rows, grouped in _grouped_chunks(weight):
        runs = grouped.unflatten(2, (-1, SUBGROUP_SIZE))
        offset = _round_up(-runs.amin(3), offsets[rows], multipliers[1, rows])
        runs = runs + offset[..., None]
        step = _round_up(runs.amax(3) / 15, scales[rows], multipliers[0, rows])
        codes[rows] = runs.div_(step.clamp_(min=TINY)[..., None]).round_().flatten(1)[:, : weight.inputs]
    multipliers = multipliers.flatten(2)[..., : ceil_div(weight.inputs, SUBGROUP_SIZE)]
    return Weight.from_codes(
        codes,
        Encoding(4),
        scales,
        GROUP_SIZE,
        offsets=offsets,
        subgroup_size=SUBGROUP_SIZE,
        multipliers=multipliers[0],
        offset_multipliers=multipliers[1],
        bias=weight.bias,
    )


def _grouped_chunks(weight: Weight) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, as float32 [rows, groups, GROUP_SIZE] with zeros for padding."""
    step = max(1, CHUNK // weight.inputs)
    for rows in (slice(start, start + step) for start in range(0, weight.outputs, step)):
        padded = functional.pad(weight.values[rows].float(), (0, -weight.inputs % GROUP_SIZE))
        yield rows, padded.unflatten(1, (-1, GROUP_SIZE))


def _round_up(numbers: Tensor, factors: Tensor, multipliers: Tensor) -> Tensor:
    """Write a factor for each group and a multiplier for each number, and give their products."""
    factors.copy_((numbers.abs().amax(2) / 126).clamp_(min=TINY))  # 127 could overflow once the factor is rounded.
    multipliers.copy_((numbers / factors[..., None]).ceil_())
    return multipliers * factors[..., None].float()


QUANTIZERS = {"int8": quantize_int8, "int4": quantize_int4}
