"""The shard of a model that one rank holds, and the collectives that join the shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from baton_engine.models.recurrent_spec import RecurrentSpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec, CrossAttentionSpec, LatentAttentionSpec
from baton_engine.models.weight_spec import WeightSpec
from baton_engine.sizes import ceil_div
from baton_shared.errors import StartupError

Value = TypeVar("Value")
AnyAttention = AttentionSpec | CrossAttentionSpec | LatentAttentionSpec

# Where any cut would do, one that keeps the kernels' tiles and a quantized weight's groups whole is faster.
ALIGNMENTS = (128, 16)
MIN_ALIGNED_RUNS = 8  # that each rank must get, so that one run more or less makes little difference


@dataclass(frozen=True)
class Shard:
    """A pipeline stage has a run of the layers, and each of its tensor-parallel ranks a slice of their matrices."""

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    expert_parallel: bool = False  # the tensor-parallel ranks hold some experts whole, in place of a slice of each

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

    def experts(self, count: int) -> range:
        """The experts that this rank holds all or part of."""
        if not self.expert_parallel:
            return range(count)
        return range(count * self.tp_rank // self.tp_size, count * (self.tp_rank + 1) // self.tp_size)

    def slices(self, weight_spec: WeightSpec) -> list[slice]:
        """Each rank's part of the side that is split. With fewer heads than ranks, neighbours hold the same head."""
        size, tp_size = weight_spec.split_size, self.tp_size
        if weight_spec.split is None or (weight_spec.experts and self.expert_parallel):
            return [slice(0, size)] * tp_size
        fitting = [each for each in ALIGNMENTS if size >= each * MIN_ALIGNED_RUNS * tp_size]
        alignment = weight_spec.head_size or max(fitting, default=1)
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
        if weight_spec.experts and self.expert_parallel:
            return len(self.experts(weight_spec.experts)) / weight_spec.experts
        own = self.slices(weight_spec)[self.tp_rank]
        return int(own.stop - own.start) / weight_spec.split_size

    def weight_specs(self, spec: DecoderSpec) -> list[WeightSpec]:
        """The weights that this rank holds all or part of."""
        return [weight_spec for weight_spec in spec.weight_specs() if self._holds(weight_spec, spec)]

    def _holds(self, weight_spec: WeightSpec, spec: DecoderSpec) -> bool:
        if weight_spec.in_tower or weight_spec.in_pooling_head:
            return self.has_tower
        if weight_spec.layer is not None:
            return weight_spec.layer in self.layers(len(spec.layers))
        if weight_spec.role in ("final_norm", "head"):
            return self.has_head
        is_also_the_head = weight_spec.role == "embed" and spec.tied
        return self.has_embedding or (is_also_the_head and self.has_head)

    def check(self, spec: DecoderSpec) -> None:
        """Refuse sizes that do not divide the model."""
        sublayers = [sublayer for layer in spec.layers for sublayer in layer]
        shares_kv = any(isinstance(each, AttentionSpec) and each.kv_source is not None for each in sublayers)
        can_be_piped, layer_count = not (shares_kv or spec.per_layer_input), len(spec.layers)
        if self.pp_size > 1 and not can_be_piped:
            raise StartupError(
                "--pipeline-parallel-size cannot cut this model, whose layers read earlier layers' KV or an "
                "embedding of their own. Use --tensor-parallel-size."
            )
        if self.pp_size > layer_count:
            raise StartupError(
                f"--pipeline-parallel-size {self.pp_size} is more than the model's {layer_count} layers."
            )
        fewest_experts = min((each.experts for each in spec.weight_specs() if each.experts), default=self.tp_size)
        if self.expert_parallel and fewest_experts < self.tp_size:
            raise StartupError(
                f"--enable-expert-parallel cannot deal this model's {fewest_experts} experts out to "
                f"--tensor-parallel-size {self.tp_size} ranks. Leave it out."
            )
        attentions = [each for each in sublayers if isinstance(each, AnyAttention)]
        heads, kv_heads = attentions[0].heads, attentions[0].kv_heads
        sizes = [size for size in range(1, heads + 1) if all(_divides(size, each) for each in attentions)]
        recurrent = {each for each in sublayers if isinstance(each, RecurrentSpec)}
        sizes = [size for size in sizes if all(each.divides(size) for each in recurrent)]
        if self.tp_size not in sizes:
            also = ", or its recurrent layers' heads" if recurrent else ""
            advice = f" --pipeline-parallel-size may be anything up to {layer_count}." if can_be_piped else ""
            raise StartupError(
                f"--tensor-parallel-size {self.tp_size} does not divide this model's {heads} attention heads and "
                f"{kv_heads} KV heads{also}. These sizes do: {', '.join(map(str, sizes))}.{advice}"
            )


def _divides(tp_size: int, attention: AnyAttention) -> bool:
    """KV heads are either dealt out like the query heads, or each is copied to several ranks."""
    return attention.heads % tp_size == 0 and (attention.kv_heads % tp_size == 0 or tp_size % attention.kv_heads == 0)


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
