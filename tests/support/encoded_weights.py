"""Random weights in each in-memory layout, with the real weights that they stand for worked out separately."""

from dataclasses import dataclass

import torch

from baton_engine.kernels.weight import Encoding, Weight

NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Form:
    encoding: Encoding
    group_size: int
    subgroup_size: int = 0
    scale_dtype: torch.dtype = torch.float16
    offsets: bool = False
    row_scales: bool = False
    shuffled: bool = False


FORMS = {  # named for a format that each holds
    "q4_0": Form(Encoding(4, zero_point=8), 32),
    "q4_k": Form(Encoding(4), 256, 32, offsets=True),
    "q5_0": Form(Encoding(5, zero_point=16), 32),
    "q5_k": Form(Encoding(5), 256, 32, offsets=True),
    "q6_k": Form(Encoding(6, zero_point=32), 256, 16),
    "q2_k": Form(Encoding(4), 256, 16, offsets=True),
    "q8_0": Form(Encoding(8), 32),
    "w8a8": Form(Encoding(8), 4096, scale_dtype=torch.float32),
    "iq4_xs": Form(Encoding(4, levels=NONLINEAR), 256, 32),
    "mxfp4": Form(Encoding(4, levels=TWICE_FP4), 32, scale_dtype=torch.bfloat16),
    "nvfp4": Form(Encoding(4, levels=TWICE_FP4), 16, scale_dtype=torch.float8_e4m3fn, row_scales=True),
    "awq": Form(Encoding(4), 128, offsets=True),
    "gptq-act-order": Form(Encoding(4), 64, offsets=True, shuffled=True),
    "gptq-8-odd-groups": Form(Encoding(8), 24, scale_dtype=torch.float32, offsets=True),
}


def encoded_weight(name, outputs, inputs, generator, bias=None):
    """A weight whose products with unit inputs are near 1, and its float32 matrix."""
    form = FORMS[name]
    encoding, subgroup_size = form.encoding, form.subgroup_size or form.group_size
    place = torch.randperm(inputs, generator=generator) if form.shuffled else torch.arange(inputs)
    groups, subgroups = place // form.group_size, place // subgroup_size

    def integers(low, high, columns, dtype=torch.int8):
        return torch.randint(low, high, (outputs, columns), generator=generator).to(dtype)

    def floats(size):
        return (torch.rand(outputs, int(groups.max()) + 1, generator=generator) + 0.5).mul(size).to(form.scale_dtype)

    codes = integers(-128, 128, inputs) if encoding.bits == 8 else integers(0, 2**encoding.bits, inputs, torch.uint8)
    levels = torch.tensor(encoding.levels)[codes.long()] if encoding.levels else codes.long() - encoding.zero_point
    size = inputs**-0.5 / max(1, int(levels.abs().max())) / (32 if form.subgroup_size else 1)
    given = {"scales": floats(1 if form.row_scales else size), "subgroup_size": form.subgroup_size}
    real = given["scales"].float()[:, groups]
    if form.subgroup_size:
        given["multipliers"] = integers(-64, 64, int(subgroups.max()) + 1)
        real = real * given["multipliers"][:, subgroups]
    real = real * levels
    if form.offsets:
        given["offsets"] = floats(size)
        given["offset_multipliers"] = integers(0, 16, int(subgroups.max()) + 1)
        real = real - given["offsets"].float()[:, groups] * given["offset_multipliers"][:, subgroups]
    if form.row_scales:
        given["row_scales"] = (torch.rand(outputs, generator=generator) + 0.5) * size
        real = real * given["row_scales"][:, None]
    order = groups if form.shuffled else None
    return Weight.from_codes(
        codes, encoding, group_size=form.group_size, group_of_input=order, bias=bias, **given
    ), real
