"""Works out where a process stands in its group, from the flags or from what torchrun says."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass

from baton_shared.errors import StartupError
from baton_shared.settings.parallel import ParallelSettings

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
LOCAL_INDEX = "BATON_GROUP_INDEX"  # set for the ranks that a host's first one starts


@dataclass(frozen=True)
class Place:
    shards: int
    stages: int
    rank: int
    local_ranks: int  # on this host
    local_index: int
    master: str  # rank 0's host
    port: int
    under_torchrun: bool = False

    @property
    def size(self) -> int:
        return self.shards * self.stages

    @property
    def spans_hosts(self) -> bool:
        return self.local_ranks < self.size

    @property
    def starts_others(self) -> bool:
        return self.local_index == 0 and not self.under_torchrun

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    @property
    def stage(self) -> int:
        """The stages run from the highest ranks down, so that tokens are drawn where the scheduler is."""
        return self.stages - 1 - self.rank // self.shards


def is_under_torchrun(environment: Mapping[str, str] = os.environ) -> bool:
    return "TORCHELASTIC_RUN_ID" in environment


def find_place(settings: ParallelSettings, environment: Mapping[str, str] = os.environ) -> Place:
    shards, stages, size = settings.tensor_parallel_size, settings.pipeline_parallel_size, settings.world_size
    sizes = f"--tensor-parallel-size {shards} times --pipeline-parallel-size {stages} makes {size}"
    master, torchrun = settings.master_addr, is_under_torchrun(environment)
    if torchrun:
        names = "WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"
        started, rank, local_ranks, index = (int(environment[name]) for name in names)
        if started != size:
            raise StartupError(f"torchrun started {started} processes, but {sizes}. The two must be equal.")
        if settings.nnodes > 1 or settings.node_rank:
            raise StartupError("Under torchrun, give --nnodes and --node-rank to torchrun and not to Baton.")
        master = master or environment["MASTER_ADDR"]
    else:
        if size % settings.nnodes:
            raise StartupError(f"{sizes}, which cannot be dealt out evenly to --nnodes {settings.nnodes}.")
        if settings.node_rank >= settings.nnodes:
            raise StartupError(f"--node-rank counts from 0, so it must be below --nnodes {settings.nnodes}.")
        local_ranks, index = size // settings.nnodes, int(environment.get(LOCAL_INDEX, 0))
        rank = settings.node_rank * local_ranks + index
    if local_ranks == size:
        if settings.master_addr and not rank:
            log.warning("--master-addr has no effect on one host, where the ranks listen only on loopback")
        master = LOOPBACK
    if not master:
        raise StartupError(f"--nnodes {settings.nnodes} needs --master-addr, the address of the host of --node-rank 0.")
    return Place(shards, stages, rank, local_ranks, index, master, settings.master_port, torchrun)
