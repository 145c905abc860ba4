"""Which part of a model one rank holds, and the operations that join the parts. One rank alone holds all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from baton_engine.models.spec import AttentionSpec, CrossAttentionSpec, DecoderSpec, Module
from baton_engine.sizes import ceil_div
from baton_shared.errors import StartupError

Value = TypeVar("Value")

# Where any cut would do, one that keeps the kernels' tiles and an 8-bit weight's groups whole is faster.
GRAINS = (128, 16, 1)
MIN_GRAINS = 8  # for each shard, so that one more or less makes little difference


@dataclass(frozen=True)
class Share:
    """Each stage has a run of the layers, and each of its shards a slice of their matrices."""

    shard: int = 0
    shards: int = 1
    stage: int = 0
    stages: int = 1

    @property
    def embeds(self) -> bool:
        return self.stage == 0

    @property
    def has_head(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def has_tower(self) -> bool:
        """The leader runs it for all."""
        return self.has_head and self.shard == 0

    def layers(self, count: int) -> range:
        """Rounded so that the last stage, which also has the head and the tower, never has the most."""
        return range(ceil_div(count * self.stage, self.stages), ceil_div(count * (self.stage + 1), self.stages))

    def spans(self, module: Module) -> list[slice]:
        """Each shard's part of the side that is split. With fewer heads than shards, neighbours hold the same head."""
        size, shards = module.shape[module.split == "inputs"], self.shards
        if module.split is None:
            return [slice(0, size)] * shards
        grain = module.grain or next(each for each in GRAINS if each == 1 or size >= each * MIN_GRAINS * shards)
        starts = [size // grain * shard // shards * grain for shard in range(shards)]
        return [slice(start, max(stop, start + grain)) for start, stop in zip(starts, [*starts[1:], size], strict=True)]

    def outputs(self, module: Module) -> slice:
        return self.spans(module)[self.shard] if module.split == "outputs" else slice(0, module.shape[0])

    def inputs(self, module: Module) -> slice:
        return self.spans(module)[self.shard] if module.split == "inputs" else slice(0, module.shape[1])

    def fraction(self, module: Module) -> float:
        """How much of a module of this stage."""
        if module.split is None:
            return 1
        own = self.spans(module)[self.shard]
        return int(own.stop - own.start) / module.shape[module.split == "inputs"]

    def modules(self, spec: DecoderSpec) -> list[Module]:
        """Those that it holds all or part of."""
        layers = self.layers(len(spec.layers))
        outer = {
            "embed": self.embeds or (self.has_head and spec.tied),
            "positions": self.embeds,
            "final_norm": self.has_head,
            "head": self.has_head,
        }
        return [
            module
            for module in spec.modules()
            if (self.has_tower if module.in_tower else outer.get(module.role, module.layer in layers))
        ]

    def check(self, spec: DecoderSpec) -> None:
        """Refuse sizes that do not divide the model."""
        if self.stages > (count := len(spec.layers)):
            raise StartupError(f"--pipeline-parallel-size {self.stages} is more than the model's {count} layers.")
        blocks = (block for layer in spec.layers for block in layer)
        heads = sorted({(x.heads, x.kv_heads) for x in blocks if isinstance(x, AttentionSpec | CrossAttentionSpec)})
        sizes = [
            size
            for size in range(1, heads[0][0] + 1)
            if all(queries % size == 0 and (keys % size == 0 or size % keys == 0) for queries, keys in heads)
        ]
        if self.shards not in sizes:
            raise StartupError(
                f"--tensor-parallel-size {self.shards} does not divide this model's {heads[0][0]} attention heads and "
                f"{heads[0][1]} KV heads. These sizes do: {', '.join(map(str, sizes))}. "
                f"--pipeline-parallel-size may be anything up to {count}."
            )


class Ranks:
    """All the ranks, as one of them sees them. This is the case of a single rank, which has nobody to talk to.

    Every rank that an operation concerns must call it, in the same order.
    """

    def __init__(self, share: Share | None = None) -> None:
        self.share = share or Share()

    def exchange(self, value: Value, kind: Any) -> list[Value]:
        """Every rank's value, of the type `kind`, starting with the leader's."""
        return [value]

    def add_up(self, x: Tensor) -> None:
        """Replace a contiguous matrix by its sum over the stage's shards."""

    def join_columns(self, x: Tensor, spans: Sequence[slice]) -> None:
        """Each shard has filled its own span of the columns, and gets the others."""

    def receive(self, x: Tensor) -> None:
        """Fill x with what the stage before has sent."""

    def send(self, x: Tensor) -> None:
        """To the same shard of the next stage."""
