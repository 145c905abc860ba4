"""A weight matrix with all that is indexed by its rows, so that no transform can leave a scale or a bias behind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor
from torch.nn import functional

from baton_engine.kernels.bits import pack_bits, unpack_bits
from baton_engine.sizes import ceil_div

WIDTH_ALIGNMENT = 32  # an encoded weight stores a multiple of this many columns
GROUP_ALIGNMENT = 16  # and its groups and subgroups are multiples of this
BY_GROUP = ("scales", "offsets")
BY_SUBGROUP = ("multipliers", "offset_multipliers")
BY_ROW = ("values", "high_bits", "bias", "row_scales", *BY_GROUP, *BY_SUBGROUP)


@dataclass(frozen=True)
class Encoding:
    """How an integer code becomes a level: it is `levels[code]` if there is a table, and else `code - zero_point`."""

    bits: int  # 4, 5 or 6 for unsigned codes, or 8 for signed ones
    zero_point: int = 0
    levels: tuple[int, ...] | None = None  # 16 numbers in the range of an int8, for 4-bit codes


# MXFP4's and NVFP4's sixteen values are halves of these, so the scales that go with them are halved.
FP4 = Encoding(4, levels=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


@dataclass(frozen=True)
class Weight:
    """Without an encoding, the real weight at [o, i] is values[o, i] * scales[o, i // group_size].

    Scales per tensor, per channel and per block are all held by row, which makes them one case.

    With an encoding, the real weight in row o and stored column c, with g = c // group_size and s = c // subgroup_size,
    is as follows. A missing factor is 1, and missing offsets are 0.

        row_scales[o] * (scales[o, g] * multipliers[o, s] * level[o, c] - offsets[o, g] * offset_multipliers[o, s])

    Column c multiplies input `input_order[c]`, or input c if there is no order. Where that is -1 or not below `inputs`,
    the column is padding: it holds finite numbers and multiplies zero. `from_codes` makes such a weight.
    """

    # [outputs, width]: float32, float16, bfloat16, float8_e4m3fn or int8. For codes of 4 to 6 bits it is uint8
    # [outputs, width / 2]: the low four bits of each code, with the even column in the low half of a byte.
    values: Tensor
    bias: Tensor | None = None  # float32 [outputs]
    # [outputs, ceil(width / group_size)], exactly when the weight is quantized. They are float32, or with an encoding
    # also float16, bfloat16 or float8_e4m3fn.
    scales: Tensor | None = None
    group_size: int = 0  # at least `width` when a row has one scale
    encoding: Encoding | None = None
    high_bits: Tensor | None = None  # uint8 [outputs, width * (bits - 4) / 8]: the rest of 5-bit and 6-bit codes
    offsets: Tensor | None = None  # floats, shaped as `scales`
    subgroup_size: int = 0  # divides `group_size`, and equals it if there are no multipliers
    multipliers: Tensor | None = None  # int8 [outputs, ceil(width / subgroup_size)]
    offset_multipliers: Tensor | None = None  # int8, shaped as `multipliers`
    row_scales: Tensor | None = None  # float32 [outputs]
    input_order: Tensor | None = None  # int32 [width]
    encoded_inputs: int = 0  # `inputs`, which the shape of an encoded weight's tensors does not show

    @staticmethod
    def from_codes(
        codes: Tensor,
        encoding: Encoding,
        scales: Tensor,
        group_size: int,
        *,
        offsets: Tensor | None = None,
        subgroup_size: int = 0,
        multipliers: Tensor | None = None,
        offset_multipliers: Tensor | None = None,
        row_scales: Tensor | None = None,
        group_of_input: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> "Weight":
        """Pack codes, [outputs, inputs] in the order of the inputs: uint8, or int8 if they have 8 bits.

        Groups may have any size. With `group_of_input`, which is GPTQ's `g_idx`, a group's inputs need not be adjacent,
        and the weight has an input order even if they are.
        """
        inputs = codes.shape[1]
        if scales.shape[1] == 1 and not subgroup_size:
            group_size = ceil_div(inputs, WIDTH_ALIGNMENT) * WIDTH_ALIGNMENT
        subgroup_size = subgroup_size or group_size
        weight = Weight(
            values=codes,
            bias=bias,
            scales=scales,
            group_size=group_size,
            encoding=encoding,
            offsets=offsets,
            subgroup_size=subgroup_size,
            multipliers=multipliers,
            offset_multipliers=offset_multipliers,
            row_scales=row_scales,
            encoded_inputs=inputs,
        )
        if group_of_input is None and subgroup_size % GROUP_ALIGNMENT == 0:
            return weight._with_codes(codes)
        subgroups = torch.arange(inputs) // subgroup_size if group_of_input is None else group_of_input.long()
        return weight._regrouped(codes, subgroups, torch.arange(inputs))

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.encoded_inputs if self.encoding else self.width

    @property
    def width(self) -> int:
        """The stored columns, padding included."""
        return self.values.shape[1] * (2 if self.encoding and self.encoding.bits < 8 else 1)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self, names: Sequence[str] = (*BY_ROW, "input_order")) -> dict[str, Tensor]:
        """Those of the named fields that this weight has."""
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor], names: Sequence[str] = (*BY_ROW, "input_order")) -> "Weight":
        """The same weight with each of the named tensors changed, as by a move to a device."""
        changed = {name: change(tensor) for name, tensor in self.tensors(names).items()}
        return replace(self, **changed)  # type: ignore[arg-type]

    def take_rows(self, rows: Tensor | slice) -> "Weight":
        """Reorder or shard the outputs."""
        return self.map(lambda tensor: tensor[rows], BY_ROW)

    def take_columns(self, start: int, stop: int, *, same_width: bool = False) -> "Weight":
        """Shard the inputs. The shards' products are added up, so only the first keeps the bias.

        With `same_width` the padding does not depend on the input order, so the experts of a layer stay alike.
        """
        stop = min(stop, self.inputs)
        if (start, stop) == (0, self.inputs):
            return self
        shard = replace(self, bias=self.bias if start == 0 else None)
        if self.encoding is None:
            return replace(shard._take_groups(start, stop), values=self.values[:, start:stop])
        shard = replace(shard, encoded_inputs=stop - start)
        if self.input_order is not None or start % WIDTH_ALIGNMENT:
            order = torch.arange(self.width) if self.input_order is None else self.input_order.long()
            columns = ((order >= start) & (order < stop)).nonzero()[:, 0]
            codes, subgroups = _columns(self.codes(), columns), columns // self.subgroup_size
            same_width = same_width and self.input_order is not None
            return shard._regrouped(codes, subgroups, order[columns] - start, same_width=same_width)
        stop, width = stop + -stop % WIDTH_ALIGNMENT, self.width
        return shard._take_groups(start, stop).map(
            lambda plane: plane[:, start * plane.shape[1] // width : stop * plane.shape[1] // width],
            ("values", "high_bits"),
        )

    def _take_groups(self, start: int, stop: int) -> "Weight":
        """The scales and multipliers of a range of columns. Where it starts inside a group, groups become smaller."""
        shard = self
        for names, field in ((BY_GROUP, "group_size"), (BY_SUBGROUP, "subgroup_size")):
            if 0 < (size := getattr(self, field)) < self.width:
                firsts = torch.arange(start, stop, gcd(size, start)) // size
                changed = {name: tensor[:, firsts] for name, tensor in self.tensors(names).items()}
                shard = replace(shard, **changed, **{field: gcd(size, start)})  # type: ignore[arg-type]
        return shard

    def _with_codes(self, codes: Tensor) -> "Weight":
        """Pack the codes of the stored columns, with the padding and the groups that complete the last 32."""
        assert self.encoding is not None
        padded, high_bits = self, None
        if padding := -codes.shape[1] % WIDTH_ALIGNMENT:
            codes = functional.pad(codes, (0, padding))
            for names, size in ((BY_GROUP, self.group_size), (BY_SUBGROUP, self.subgroup_size)):
                if size < codes.shape[1]:
                    groups = (torch.arange(0, codes.shape[1], size)).clamp(max=codes.shape[1] - padding - 1) // size
                    padded = padded.map(lambda tensor: tensor[:, groups], names)  # noqa: B023 (it is called at once)
        if self.encoding.bits in (5, 6):
            codes, high_bits = codes & 15, pack_bits(codes >> 4, self.encoding.bits - 4)
        return replace(padded, values=codes if self.encoding.bits == 8 else pack_bits(codes, 4), high_bits=high_bits)

    def _regrouped(self, codes: Tensor, subgroups: Tensor, inputs: Tensor, *, same_width: bool = False) -> "Weight":
        """Sort columns by their subgroups, and pad each subgroup so that it fills whole groups of the result.

        Column c of `codes` multiplies input `inputs[c]`, and is in this weight's subgroup `subgroups[c]`.
        """
        counts = torch.bincount(subgroups)
        size = WIDTH_ALIGNMENT if int(counts.max()) > GROUP_ALIGNMENT else GROUP_ALIGNMENT
        if not (counts % self.subgroup_size).any() and self.subgroup_size % size == 0:
            size = self.subgroup_size
        if same_width:
            size = min(WIDTH_ALIGNMENT, self.subgroup_size)
        pieces = (counts + size - 1) // size
        if same_width:  # The last subgroup is padded up to the most pieces that any order could need.
            most = (len(inputs) + (size - 1) * ceil_div(self.width, self.subgroup_size)) // size
            pieces[-1] += most - pieces.sum()
        padding = pieces * size - counts
        columns = subgroups.argsort(stable=True)
        places = torch.arange(len(columns)) + (padding.cumsum(0) - padding)[subgroups[columns]]
        sources = torch.zeros(int(pieces.sum()) * size, dtype=torch.int64).index_copy_(0, places, columns)
        order = torch.full((len(sources) + -len(sources) % WIDTH_ALIGNMENT,), -1, dtype=torch.int32)
        order[places] = inputs[columns].int()
        old = torch.repeat_interleave(pieces)  # the subgroup that each new group is a part of
        weight = self.map(lambda tensor: tensor[:, old * self.subgroup_size // self.group_size], BY_GROUP)
        weight = weight.map(lambda tensor: tensor[:, old], BY_SUBGROUP)
        weight = replace(weight, group_size=size, subgroup_size=size, input_order=order)
        return weight._with_codes(_columns(codes, sources))

    def codes(self) -> Tensor:
        """An encoded weight's codes, [outputs, width]."""
        assert self.encoding is not None
        if self.encoding.bits == 8:
            return self.values
        low = unpack_bits(self.values, 4)
        return low if self.high_bits is None else low | (unpack_bits(self.high_bits, self.encoding.bits - 4) << 4)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real weight, [outputs, inputs]."""
        if self.scales is None:
            return self.values.to(dtype)
        if self.encoding is None:
            return (self.values.float() * self._by_column(self.scales, None)).to(dtype)
        if self.encoding.levels:
            real = torch.tensor(self.encoding.levels, dtype=torch.float32).to(self.values.device)[self.codes().int()]
        else:
            real = self.codes().float().sub_(self.encoding.zero_point)
        real *= self._by_column(self.scales, self.multipliers)
        if self.offsets is not None:
            real -= self._by_column(self.offsets, self.offset_multipliers)
        if self.row_scales is not None:
            real *= self.row_scales[:, None]
        if self.input_order is not None:  # Padding is -1, so it sorts first.
            real = real[:, self.input_order.argsort()[self.width - self.inputs :]]
        return real[:, : self.inputs].to(dtype)

    def _by_column(self, factors: Tensor, multipliers: Tensor | None) -> Tensor:
        def spread(tensor: Tensor, size: int) -> Tensor:
            return tensor if tensor.shape[1] == 1 else tensor.repeat_interleave(size, dim=1)[:, : self.width]

        factors = spread(factors.float(), self.group_size)
        return factors if multipliers is None else factors * spread(multipliers, self.subgroup_size)

    def can_join(self, other: "Weight") -> bool:
        def form(weight: Weight) -> object:
            shapes = {name: (t.dtype, t.shape[1:]) for name, t in weight.tensors().items() if name != "bias"}
            order = None if weight.input_order is None else weight.input_order.tolist()
            return shapes, order, weight.encoding, weight.inputs, weight.group_size, weight.subgroup_size

        return form(self) == form(other)

    @staticmethod
    def join(parts: Sequence["Weight"]) -> "Weight":
        """Stack the outputs of weights that `can_join`, so that one product serves them all."""
        if len(parts) == 1:
            return parts[0]
        if any(part.bias is not None for part in parts):
            parts = [replace(part, bias=torch.zeros(part.outputs)) if part.bias is None else part for part in parts]
        stacked = {name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0].tensors(BY_ROW)}
        return replace(parts[0], **stacked)  # type: ignore[arg-type]


def _columns(codes: Tensor, columns: Tensor) -> Tensor:
    """codes[:, columns], which torch computes several times faster as a gather."""
    return codes.gather(1, columns.expand(len(codes), -1))
