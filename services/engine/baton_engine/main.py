"""Runs one engine replica, or one rank of it."""

import atexit
import gc
import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from baton_engine.core import EngineCore
from baton_engine.gpu_claims import claim_gpus
from baton_engine.parallel.follower import Follower
from baton_engine.parallel.leader import Leader
from baton_engine.parallel.rank_info import RankInfo, find_rank_info, shared_config
from baton_engine.server import EngineServer
from baton_shared.errors import StartupError
from baton_shared.logs import set_up_logs
from baton_shared.messages.engine import EngineInfo, ToEngine
from baton_shared.model.folder import ModelFolder, open_model
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.links import LinkSettings
from baton_shared.settings.logs import LogSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from baton_shared.worker import Worker


def run() -> None:
    rank_info, folder = find_rank_info(read(ParallelSettings)), open_model(read(ModelSettings))
    (_follow if rank_info.rank else _serve)(folder, rank_info)


def _serve(folder: ModelFolder, rank_info: RankInfo) -> None:
    worker = Worker("engine", ToEngine, folder)
    server = EngineServer(worker)
    leader = (
        Leader(rank_info, shared_config(folder), read(LinkSettings), worker.advance)
        if rank_info.world_size > 1
        else None
    )
    with leader.lifetime() if leader else nullcontext(), worker.serving(server):
        server.run(*_start(folder, rank_info, leader, worker.advance))


def _follow(folder: ModelFolder, rank_info: RankInfo) -> None:
    logs = read(LogSettings)
    set_up_logs(f"engine rank {rank_info.rank}", logs)
    if rank_info.local_rank and logs.log_level == "info":  # It would only repeat the host's first rank.
        logging.getLogger("baton_engine").setLevel(logging.WARNING)
    follower = Follower(rank_info, shared_config(folder), read(LinkSettings))
    with follower.lifetime():
        core, _ = _start(folder, rank_info, follower, follower.advance)
        follower.ready()
        follower.follow(core.executor)


def _start(
    folder: ModelFolder, rank_info: RankInfo, member: Leader | Follower | None, on_progress: Callable[[], None]
) -> tuple[EngineCore, EngineInfo]:
    settings, devices = _share_the_host(rank_info)
    if member:
        member.join()
    # torch takes seconds to import, and meanwhile the probes and the APIs already hear "loading". Collecting
    # garbage would only slow that, and later would walk all those objects in the middle of a step.
    gc.disable()
    from baton_engine.startup import connect_ranks, start_engine

    gc.freeze()
    gc.enable()
    group = connect_ranks(member, settings, devices) if member else None
    started = start_engine(folder, settings, read(AdapterSettings), on_progress, devices, group)
    gc.freeze()
    if "triton" in sys.modules:  # At exit it would report its frozen objects as leaks. Any tower imports it.
        atexit.register(gc.unfreeze)
    return started


def _share_the_host(rank_info: RankInfo) -> tuple[EngineSettings, DeviceSettings]:
    """Each rank counts as an engine when the host's cores, memory and GPUs are dealt out."""
    settings, devices = read(EngineSettings), read(DeviceSettings)
    engines, number = settings.local_engines, devices.local_rank
    if rank_info.local_world_size > 1 and ":" in devices.device:
        raise StartupError(
            f"--device {devices.device} is one device, for {rank_info.local_world_size} ranks. "
            "Choose with CUDA_VISIBLE_DEVICES."
        )
    if devices.gpu_claims:
        if rank_info.under_torchrun and rank_info.local_world_size > 1:
            raise StartupError("--gpu-claims cannot be used under torchrun. Choose GPUs with CUDA_VISIBLE_DEVICES.")
        if rank_info.local_rank == 0:  # The others inherit its claim.
            claim_gpus(Path(devices.gpu_claims), rank_info.local_world_size)
        engines, number = 1, 0  # What it now sees is all its own.
    return (
        replace(settings, local_engines=engines * rank_info.local_world_size),
        replace(devices, local_rank=number * rank_info.local_world_size + rank_info.local_rank),
    )
