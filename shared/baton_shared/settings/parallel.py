"""How one engine spreads its model over several devices and hosts."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class ParallelSettings:
    """One model on several devices"""

    tensor_parallel_size: int = setting(
        1,
        "How many devices each layer's weights are split across.",
        minimum=1,
        maximum=256,
        flags=("--num-shard", "-tp"),
    )
    pipeline_parallel_size: int = setting(
        1, "How many pipeline stages the layers are divided into.", minimum=1, maximum=256, flags=("-pp",)
    )
    nnodes: int = setting(
        1, "How many hosts one engine spans. Each must have the same number of devices.", minimum=1, maximum=256
    )
    node_rank: int = setting(0, "This host's index among the --nnodes hosts. Host 0 takes the requests.", minimum=0)
    master_addr: str | None = setting(None, "With --nnodes, the name or address at which the other hosts reach host 0.")
    master_port: int = setting(
        29501, "With --nnodes, the port at which the other hosts reach host 0.", minimum=1, maximum=65535
    )
    enable_expert_parallel: bool = setting(
        False, "Give each tensor-parallel rank some of a layer's experts whole, in place of a slice of every expert."
    )

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size
