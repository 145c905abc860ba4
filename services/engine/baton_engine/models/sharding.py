"""The shard of a model that one rank holds, and the collectives that join the shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from baton_engine.models.spec import AttentionSpec, CrossAttentionSpec, DecoderSpec, WeightSpec
from baton_engine.sizes import ceil_div
from baton_shared.errors import StartupError

Value = TypeVar("Value")

# Where any cut would do, one that keeps the kernels' tiles and an 8-bit weight's groups whole is faster.
ALIGNMENTS = (128, 16)
MIN_ALIGNED_RUNS = 8  # that each rank must get, so that one run more or less makes little difference


@dataclass(frozen=True)
class Shard:
    """A pipeline stage has a run of the layers, and each of its tensor-parallel ranks a slice of their matrices."""

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1

    @property
    def has_embedding(self) -> bool:
        return self.pp_rank == 0

    @property
    def has_head(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def has_tower(self) -> bool:
        """Only the leader, which is the last stage's first rank, runs the tower."""
        return self.has_head and self.tp_rank == 0

    def layers(self, count: int) -> range:
        """Rounded so that the last stage, which also has the head and the tower, never has the most."""
        return range(ceil_div(count * self.pp_rank, self.pp_size), ceil_div(count * (self.pp_rank + 1), self.pp_size))

    def slices(self, weight_spec: WeightSpec) -> list[slice]:
        """Each rank's part of the side that is split. With fewer heads than ranks, neighbours hold the same head."""
        size, tp_size = weight_spec.split_size, self.tp_size
        if weight_spec.split is None:
            return [slice(0, size)] * tp_size
        fitting = [each for each in ALIGNMENTS if size >= each * MIN_ALIGNED_RUNS * tp_size]
        alignment = weight_spec.alignment or max(fitting, default=1)
        starts = [size // alignment * tp_rank // tp_size * alignment for tp_rank in range(tp_size)]
        stops = [*starts[1:], size]
        return [slice(start, max(stop, start + alignment)) for start, stop in zip(starts, stops, strict=True)]

    def outputs(self, weight_spec: WeightSpec) -> slice:
        """The rows of a weight that this rank holds."""
        if weight_spec.split == "outputs":
            return self.slices(weight_spec)[self.tp_rank]
        return slice(0, weight_spec.shape[0])

    def inputs(self, weight_spec: WeightSpec) -> slice:
        """The columns of a weight that this rank holds."""
        if weight_spec.split == "inputs":
            return self.slices(weight_spec)[self.tp_rank]
        return slice(0, weight_spec.shape[1])

    def fraction(self, weight_spec: WeightSpec) -> float:
        """How much this rank holds of one of its stage's weights."""
        if weight_spec.split is None:
            return 1
        own = self.slices(weight_spec)[self.tp_rank]
        return int(own.stop - own.start) / weight_spec.split_size

    def weight_specs(self, spec: DecoderSpec) -> list[WeightSpec]:
        """The weights that this rank holds all or part of."""
        layers = self.layers(len(spec.layers))
        outer = {
            "embed": self.has_embedding or (self.has_head and spec.tied),
            "positions": self.has_embedding,
            "final_norm": self.has_head,
            "head": self.has_head,
        }
        return [
            weight_spec
            for weight_spec in spec.weight_specs()
            if (self.has_tower if weight_spec.in_tower else outer.get(weight_spec.role, weight_spec.layer in layers))
        ]

    def check(self, spec: DecoderSpec) -> None:
        """Refuse sizes that do not divide the model."""
        if self.pp_size > (count := len(spec.layers)):
            raise StartupError(f"--pipeline-parallel-size {self.pp_size} is more than the model's {count} layers.")
        sublayers = (sublayer for layer in spec.layers for sublayer in layer)
        heads = sorted({(x.heads, x.kv_heads) for x in sublayers if isinstance(x, AttentionSpec | CrossAttentionSpec)})
        sizes = [
            size
            for size in range(1, heads[0][0] + 1)
            if all(queries % size == 0 and (keys % size == 0 or size % keys == 0) for queries, keys in heads)
        ]
        if self.tp_size not in sizes:
            raise StartupError(
                f"--tensor-parallel-size {self.tp_size} does not divide this model's {heads[0][0]} attention heads and "
                f"{heads[0][1]} KV heads. These sizes do: {', '.join(map(str, sizes))}. "
                f"--pipeline-parallel-size may be anything up to {count}."
            )


class Communicator:
    """The collectives between ranks. This base class serves a single rank, which has nobody to talk to.

    Every rank that an operation concerns must call it, in the same order.
    """

    def __init__(self, shard: Shard | None = None) -> None:
        self.shard = shard or Shard()

    def all_gather_object(self, value: Value, kind: Any) -> list[Value]:
        """Every rank's value, of the type `kind`, starting with the leader's."""
        return [value]

    def all_reduce(self, x: Tensor) -> None:
        """Replace a contiguous matrix by its sum over the stage's ranks."""

    def all_gather_columns(self, x: Tensor, slices: Sequence[slice]) -> None:
        """Each rank has filled its own slice of the columns, and gets the others."""

    def receive(self, x: Tensor) -> None:
        """Fill x with what the stage before has sent."""

    def send(self, x: Tensor) -> None:
        """To the same tensor-parallel rank of the next stage."""
