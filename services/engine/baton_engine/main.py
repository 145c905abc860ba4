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
from baton_engine.parallel.place import Place, find_place
from baton_engine.parallel.terms import common_terms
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
    place, folder = find_place(read(ParallelSettings)), open_model(read(ModelSettings))
    (_follow if place.rank else _serve)(folder, place)


def _serve(folder: ModelFolder, place: Place) -> None:
    worker = Worker("engine", ToEngine, folder)
    server = EngineServer(worker)
    leader = Leader(place, common_terms(folder), read(LinkSettings), worker.advance) if place.size > 1 else None
    with leader.lifetime() if leader else nullcontext(), worker.serving(server):
        server.run(*_start(folder, place, leader, worker.advance))


def _follow(folder: ModelFolder, place: Place) -> None:
    logs = read(LogSettings)
    set_up_logs(f"engine rank {place.rank}", logs)
    if place.local_index and logs.log_level == "info":  # It would only repeat the host's first rank.
        logging.getLogger("baton_engine").setLevel(logging.WARNING)
    follower = Follower(place, common_terms(folder), read(LinkSettings))
    with follower.lifetime():
        core, _ = _start(folder, place, follower, follower.advance)
        follower.ready()
        follower.follow(core.executor)


def _start(
    folder: ModelFolder, place: Place, member: Leader | Follower | None, on_progress: Callable[[], None]
) -> tuple[EngineCore, EngineInfo]:
    settings, devices = _share_the_host(place)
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


def _share_the_host(place: Place) -> tuple[EngineSettings, DeviceSettings]:
    """Each rank counts as an engine when the host's cores, memory and GPUs are dealt out."""
    settings, devices = read(EngineSettings), read(DeviceSettings)
    engines, number = settings.local_engines, devices.local_rank
    if place.local_ranks > 1 and ":" in devices.device:
        raise StartupError(
            f"--device {devices.device} is one device, for {place.local_ranks} ranks. Choose with CUDA_VISIBLE_DEVICES."
        )
    if devices.gpu_claims:
        if place.under_torchrun and place.local_ranks > 1:
            raise StartupError("--gpu-claims cannot be used under torchrun. Choose GPUs with CUDA_VISIBLE_DEVICES.")
        if place.local_index == 0:  # The others inherit its claim.
            claim_gpus(Path(devices.gpu_claims), place.local_ranks)
        engines, number = 1, 0  # What it now sees is all its own.
    return (
        replace(settings, local_engines=engines * place.local_ranks),
        replace(devices, local_rank=number * place.local_ranks + place.local_index),
    )
