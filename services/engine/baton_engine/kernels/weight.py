"""A weight matrix with all that is indexed by its rows, so that no transform can leave a scale or a bias behind."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

import torch
from torch import Tensor


@dataclass(frozen=True)
class Weight:
    """The real weight at [o, i] is values[o, i] * scales[o, i // group_size].

    Scales per tensor, per channel and per block are all held by row, which makes them one case.
    """

    values: Tensor  # [outputs, inputs]: float32, float16, bfloat16, float8_e4m3fn or int8
    bias: Tensor | None = None  # float32 [outputs]
    scales: Tensor | None = None  # float32 [outputs, ceil(inputs / group_size)], exactly when values are 8-bit
    group_size: int = 0  # at least `inputs` when a row has one scale

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    def take_rows(self, rows: Tensor | slice) -> "Weight":
        """Reorder or shard the outputs."""
        bias = None if self.bias is None else self.bias[rows]
        scales = None if self.scales is None else self.scales[rows]
        return Weight(self.values[rows], bias, scales, self.group_size)

    def take_columns(self, start: int, stop: int) -> "Weight":
        """Shard the inputs. The shards' products are added up, so only the first keeps the bias."""
        values, bias = self.values[:, start:stop], self.bias if start == 0 else None
        if self.scales is None or self.scales.shape[1] == 1:
            return Weight(values, bias, self.scales, self.group_size)
        group_size = gcd(self.group_size, start)
        return Weight(
            values, bias, self.scales[:, torch.arange(start, stop, group_size) // self.group_size], group_size
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real weight."""
        if self.scales is None:
            return self.values.to(dtype)
        scales = self.scales
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(self.group_size, dim=1)[:, : self.inputs]
        return (self.values.float() * scales).to(dtype)

    def can_join(self, other: "Weight") -> bool:
        return self.values.dtype == other.values.dtype and self.group_size == other.group_size

    @staticmethod
    def join(parts: Sequence["Weight"]) -> "Weight":
        """Stack the outputs of weights that `can_join`, so that one product serves them all."""
        if len(parts) == 1:
            return parts[0]
        bias = None
        if any(part.bias is not None for part in parts):
            bias = torch.cat([torch.zeros(part.outputs) if part.bias is None else part.bias for part in parts])
        scales = [part.scales for part in parts if part.scales is not None]
        values = torch.cat([part.values for part in parts])
        return Weight(values, bias, torch.cat(scales) if scales else None, parts[0].group_size)
