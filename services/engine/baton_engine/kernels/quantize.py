"""Rounds a weight to int8 at load, for `--quantization int8`."""

import torch
from torch.nn import functional

from baton_engine.kernels.weight import Weight
from baton_engine.sizes import ceil_div

GROUP_SIZE = 256  # 64 is barely more exact and costs a tenth of the speed; whole rows double the error
CHUNK = 1 << 20  # elements that are held as float32 at once


def quantize_int8(weight: Weight) -> Weight:
    """Give each run of GROUP_SIZE inputs a symmetric scale. A weight that is already 8-bit is returned as it is."""
    if weight.scales is not None:
        return weight
    groups = ceil_div(weight.inputs, GROUP_SIZE)
    values = torch.empty(weight.values.shape, dtype=torch.int8)
    scales = torch.empty(weight.outputs, groups, dtype=torch.float32)
    step = max(1, CHUNK // weight.inputs)
    for start in range(0, weight.outputs, step):
        rows = slice(start, start + step)
        padded = functional.pad(weight.values[rows].float(), (0, -weight.inputs % GROUP_SIZE))
        grouped = padded.unflatten(1, (groups, GROUP_SIZE))
        scales[rows] = (grouped.abs().amax(2) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        values[rows] = (grouped / scales[rows, :, None]).round_().flatten(1)[:, : weight.inputs]
    return Weight(values, weight.bias, scales, GROUP_SIZE)
