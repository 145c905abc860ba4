"""`baton serve`: starts the four services over private sockets, restarts what dies, and stops them in order."""

import json
import logging
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from baton_cli.commands import API
from baton_cli.preflight import refuse_before_download
from baton_cli.replica import Replica
from baton_engine.parallel.rank_info import find_rank_info, is_under_torchrun
from baton_shared.errors import StartupError
from baton_shared.model.folder import fetch_weights, open_model
from baton_shared.settings.declare import read, settings_of
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.links import LinkSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from baton_shared.settings.supervisor import ReplicaCounts

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
EXIT_SECONDS = 3.0  # for a process with no work left to exit by itself
MAX_SOCKET_PATH = 100  # bytes; the kernel's limit is 104 on macOS and 108 on Linux
LONGEST_SOCKET_NAME = "/baton-12345678/preprocess-63"


def run() -> None:
    links, counts, parallel = read(LinkSettings), read(ReplicaCounts), read(ParallelSettings)
    _check_group(parallel, counts)
    model = open_model(read(ModelSettings))
    refuse_before_download(model)
    fetch_weights(model)
    if model.commit:
        os.environ["BATON_REVISION"] = model.commit  # A restarted worker must load the same files, and with no network.
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup means it
            signal.signal(number, lambda received, _: signals.append(received))
    folder = _socket_folder()
    replicas = _replicas(folder, counts, links.silence_seconds)
    if parallel.node_rank:
        # Host 0 has the other services. The ranks here stand in for the API: they end when their streams have.
        replicas = [replica for replica in replicas if replica.service == "engine"]
    api, *workers = replicas
    try:
        while not signals:
            for replica in replicas:
                replica.tend()
            time.sleep(TICK_SECONDS)
        draining = signals[0] != signal.SIGINT
        log.info("Finishing the requests in flight" if draining else "Stopping")
        api.signal(signal.SIGTERM if draining else signal.SIGINT)
        # The API's last streams may still need a worker restarted. A second signal cuts the wait short.
        _wait(links.shutdown_grace * draining + EXIT_SECONDS, lambda: len(signals) > 1 or not api.is_alive, workers)
        api.kill()
        for worker in workers:
            worker.signal(signal.SIGTERM)
        _wait(EXIT_SECONDS, lambda: len(signals) > 1 or not any(worker.is_alive for worker in workers), [])
    finally:
        for replica in replicas:
            replica.kill()
        shutil.rmtree(folder, ignore_errors=True)


def _check_group(parallel: ParallelSettings, counts: ReplicaCounts) -> None:
    if parallel.world_size > 1 and is_under_torchrun():
        raise StartupError("torchrun starts a process for each rank, so give it `baton engine` and not `baton serve`.")
    if parallel.nnodes > 1 and counts.engines > 1:
        raise StartupError("--nnodes spreads one engine. For more, run `baton engine` with a --master-port for each.")
    if not is_under_torchrun():
        find_rank_info(parallel)


def _wait(seconds: float, is_over: Callable[[], bool], tended: list[Replica]) -> None:
    deadline = time.monotonic() + seconds
    while not is_over() and time.monotonic() < deadline:
        for replica in tended:
            replica.tend()
        time.sleep(TICK_SECONDS / 4)


def _socket_folder() -> Path:
    """Only this user can enter it."""
    for parent in (os.environ.get("TMPDIR"), os.environ.get("XDG_RUNTIME_DIR"), "/tmp", "/dev/shm", "/var/tmp"):
        if parent and len(os.fsencode(Path(parent).absolute())) + len(LONGEST_SOCKET_NAME) <= MAX_SOCKET_PATH:
            try:
                return Path(tempfile.mkdtemp(prefix="baton-", dir=parent)).absolute()
            except OSError:
                continue
    raise StartupError("There is no place for the services' sockets. Set TMPDIR to a short path that can be written.")


def _replicas(folder: Path, counts: ReplicaCounts, frozen_seconds: float) -> list[Replica]:
    """The API, then the workers."""
    environment = dict(os.environ)
    environment.setdefault("BATON_LOCAL_ENGINES", str(counts.engines))
    secrets = {
        name for group in API for x in settings_of(group) if x.secret for name in (x.variable, *x.other_variables)
    }
    # Workers read users' media and templates, so they are not given what only the API needs to know.
    for_workers = {name: it for name, it in environment.items() if name not in secrets and not name.startswith("OTEL_")}
    workers, addresses = [], {}
    for service, count in {
        "engine": counts.engines,
        "preprocess": counts.preprocessors,
        "detok": counts.detokenizers,
    }.items():
        own = [f"ipc://{folder}/{service}-{index}" for index in range(count)]
        addresses[f"BATON_{service.upper()}_ADDRESSES"] = json.dumps(own)
        for rank, address in enumerate(own, read(DeviceSettings).local_rank):
            identity = {"BATON_LISTEN": address, "BATON_LOCAL_RANK": str(rank)}
            workers.append(Replica(service, for_workers | identity, folder, frozen_seconds))
    return [Replica("api", environment | addresses, folder, frozen_seconds), *workers]
