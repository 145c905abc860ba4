"""How one engine spreads its model over several devices and hosts."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class ParallelSettings:
    """One model on several devices"""

    tensor_parallel_size: int = setting(
        1, "How many devices share each layer.", minimum=1, maximum=256, flags=("--num-shard", "-tp")
    )
    pipeline_parallel_size: int = setting(
        1, "How many stages the layers are dealt out to.", minimum=1, maximum=256, flags=("-pp",)
    )
    nnodes: int = setting(1, "How many hosts the engine spans, each with as many devices.", minimum=1, maximum=256)
    node_rank: int = setting(0, "This host's number among them. Host 0 takes the requests.", minimum=0)
    master_addr: str | None = setting(None, "The name or address at which the other hosts reach host 0.")
    master_port: int = setting(29501, "The port of host 0 where they join it.", minimum=1, maximum=65535)

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size
