"""Works out a process's rank, from the flags or from what torchrun says, and what all ranks must agree on."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version

from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read, settings_of
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.parallel import ParallelSettings

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
LOCAL_RANK = "BATON_GROUP_INDEX"  # set for the ranks that a host's first one starts

# The settings that ranks need not agree on: they describe one host, or concern only the API.
MAY_DIFFER = {
    *("node_rank", "master_addr", "threads", "local_engines", "local_rank"),
    *("device", "gpu_memory_utilization", "gpu_claims", "lora_modules", "allow_runtime_lora", "lora_registry"),
}


@dataclass(frozen=True)
class RankInfo:
    tp_size: int
    pp_size: int
    rank: int
    local_world_size: int  # on this host
    local_rank: int
    master: str  # rank 0's host
    port: int
    under_torchrun: bool = False
    expert_parallel: bool = False

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def spans_hosts(self) -> bool:
        return self.local_world_size < self.world_size

    @property
    def starts_others(self) -> bool:
        return self.local_rank == 0 and not self.under_torchrun

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        """The stages run from the highest ranks down, so that tokens are drawn where the scheduler is."""
        return self.pp_size - 1 - self.rank // self.tp_size


def is_under_torchrun(environment: Mapping[str, str] = os.environ) -> bool:
    return "TORCHELASTIC_RUN_ID" in environment


def find_rank_info(settings: ParallelSettings, environment: Mapping[str, str] = os.environ) -> RankInfo:
    tp_size, pp_size, world_size = settings.tensor_parallel_size, settings.pipeline_parallel_size, settings.world_size
    sizes = f"--tensor-parallel-size {tp_size} times --pipeline-parallel-size {pp_size} makes {world_size}"
    master, torchrun = settings.master_addr, is_under_torchrun(environment)
    if torchrun:
        names = "WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"
        started, rank, local_world_size, local_rank = (int(environment[name]) for name in names)
        if started != world_size:
            raise StartupError(f"torchrun started {started} processes, but {sizes}. The two must be equal.")
        if settings.nnodes > 1 or settings.node_rank:
            raise StartupError("Under torchrun, give --nnodes and --node-rank to torchrun and not to Baton.")
        master = master or environment["MASTER_ADDR"]
    else:
        if world_size % settings.nnodes:
            raise StartupError(f"{sizes}, which cannot be dealt out evenly to --nnodes {settings.nnodes}.")
        if settings.node_rank >= settings.nnodes:
            raise StartupError(f"--node-rank counts from 0, so it must be below --nnodes {settings.nnodes}.")
        local_world_size, local_rank = world_size // settings.nnodes, int(environment.get(LOCAL_RANK, 0))
        rank = settings.node_rank * local_world_size + local_rank
    if local_world_size == world_size:
        if settings.master_addr and not rank:
            log.warning("--master-addr has no effect on one host, where the ranks listen only on loopback")
        master = LOOPBACK
    if settings.enable_expert_parallel and tp_size == 1 and not rank:
        log.warning("--enable-expert-parallel has no effect without --tensor-parallel-size")
    if not master:
        raise StartupError(f"--nnodes {settings.nnodes} needs --master-addr, the address of the host of --node-rank 0.")
    return RankInfo(
        tp_size=tp_size,
        pp_size=pp_size,
        rank=rank,
        local_world_size=local_world_size,
        local_rank=local_rank,
        master=master,
        port=settings.master_port,
        under_torchrun=torchrun,
        expert_parallel=settings.enable_expert_parallel and tp_size > 1,
    )


def shared_config(folder: ModelFolder) -> dict[str, str]:
    """The values that must be the same on every rank, by the names that a user knows them by."""
    config = {"the version of Baton": version("baton-llm"), "the model fingerprint": folder.fingerprint}
    config["--speculative-model"] = "set" if folder.settings.speculative_model else "unset"  # Its path may differ.
    groups: tuple[type, ...] = ParallelSettings, EngineSettings, DeviceSettings, AdapterSettings
    for group in groups:
        values = vars(read(group))
        for setting in settings_of(group):
            if setting.name not in MAY_DIFFER:
                config[setting.flag] = "unset" if values[setting.name] is None else str(values[setting.name])
    return config
