"""Runs one engine replica, or one rank of it."""

import atexit
import gc
import logging
import os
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
from baton_shared.engine_orders import CHECK_VARIABLE
from baton_shared.errors import StartupError
from baton_shared.logs import set_up_logs
from baton_shared.messages.engine import EngineInfo, ToEngine
from baton_shared.messages.session import Profile, WeightsVersion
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
    if rank_info.rank == 0:
        _serve(folder, rank_info)
    else:
        _follow(folder, rank_info)


def _serve(folder: ModelFolder, rank_info: RankInfo) -> None:
    """Rank 0 has the scheduler and the links to the APIs."""
    worker = Worker("engine", ToEngine, folder)
    server = EngineServer(worker)
    leader = None
    if rank_info.world_size > 1:
        leader = Leader(rank_info, shared_config(folder), read(LinkSettings), worker.note_progress)
    with leader.lifetime() if leader else nullcontext(), worker.serving(server):
        core, info = _start(folder, rank_info, leader, worker.note_progress)
        worker.add_description(WeightsVersion([folder.fingerprint, *folder.fingerprint_aliases]))
        worker.add_description(_profile(rank_info, info))
        server.run(core, info, _output_interval(info))


def _output_interval(info: EngineInfo) -> float:
    milliseconds = read(EngineSettings).output_interval_ms
    if milliseconds is None:
        milliseconds = 40 if info.backend == "cpu" else 0
    return milliseconds / 1000


def _profile(rank_info: RankInfo, info: EngineInfo) -> Profile:
    """The settings that change how the logits are rounded."""
    settings, devices = read(EngineSettings), read(DeviceSettings)
    return Profile.of(
        backend=info.backend,
        dtype="bfloat16 with BF16 dot products" if info.bfloat16_products else settings.dtype,
        quantization=settings.quantization,
        kv_cache_dtype=devices.kv_cache_dtype,
        deterministic=devices.deterministic,
        tensor_parallel_size=rank_info.tp_size,
        enable_expert_parallel=rank_info.expert_parallel or None,
    )


def _follow(folder: ModelFolder, rank_info: RankInfo) -> None:
    """Every other rank runs the steps that rank 0 sends it."""
    logs = read(LogSettings)
    set_up_logs(f"engine rank {rank_info.rank}", logs)
    if rank_info.local_rank and logs.log_level == "info":  # Its lines would repeat those of the host's first rank.
        logging.getLogger("baton_engine").setLevel(logging.WARNING)
    follower = Follower(rank_info, shared_config(folder), read(LinkSettings))
    with follower.lifetime():
        core, _ = _start(folder, rank_info, follower, follower.note_progress)
        follower.ready()
        follower.follow(core.executor)


def _start(
    folder: ModelFolder, rank_info: RankInfo, member: Leader | Follower | None, on_progress: Callable[[], None]
) -> tuple[EngineCore, EngineInfo]:
    settings, devices = _share_the_host(rank_info)
    if member:
        member.join()
    # After each operation torch's threads would spin for milliseconds, on the cores that the CPU kernels need to pack
    # the weights. OpenMP reads this when torch is imported.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # torch takes seconds to import, so that waits until the probes and the APIs can be told "loading". The garbage
    # collector would slow the import, and would later walk all its objects in the middle of a step, so they are frozen.
    gc.disable()
    from baton_engine.loading.files import TensorFiles
    from baton_engine.startup import connect_ranks, start_engine

    gc.freeze()
    gc.enable()
    group = connect_ranks(member, settings, devices) if member else None
    started = start_engine(folder, settings, read(AdapterSettings), on_progress, devices, group)
    if os.environ.get(CHECK_VARIABLE) and rank_info.rank == 0:
        TensorFiles(folder.path / name for name in folder.weight_files).check_all_finite(on_progress)
    gc.freeze()
    if "triton" in sys.modules:  # It would report its frozen objects as leaks at exit.
        atexit.register(gc.unfreeze)
    return started


def _share_the_host(rank_info: RankInfo) -> tuple[EngineSettings, DeviceSettings]:
    """Each rank counts as an engine when the host's cores, memory and GPUs are dealt out."""
    settings, devices = read(EngineSettings), read(DeviceSettings)
    engines, engine_index = settings.local_engines, devices.local_rank
    if rank_info.local_world_size > 1 and ":" in devices.device:
        raise StartupError(
            f"--device {devices.device} is one device, for {rank_info.local_world_size} ranks. "
            "Choose with CUDA_VISIBLE_DEVICES."
        )
    if devices.gpu_claims:
        if rank_info.under_torchrun and rank_info.local_world_size > 1:
            raise StartupError("--gpu-claims cannot be used under torchrun. Choose GPUs with CUDA_VISIBLE_DEVICES.")
        if rank_info.local_rank == 0:  # The host's other ranks inherit its claim.
            claim_gpus(Path(devices.gpu_claims), rank_info.local_world_size)
        engines, engine_index = 1, 0  # It sees only the GPUs that it has claimed.
    return (
        replace(settings, local_engines=engines * rank_info.local_world_size),
        replace(devices, local_rank=engine_index * rank_info.local_world_size + rank_info.local_rank),
    )
