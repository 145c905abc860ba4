"""Starts a model's four services over private sockets, restarts what dies, and stops them in order."""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from baton_cli.commands import API, COMMANDS
from baton_cli.prefetch import prefetch
from baton_cli.replica import Replica
from baton_engine.parallel.rank_info import find_rank_info, is_under_torchrun
from baton_shared import lifeline
from baton_shared.errors import StartupError
from baton_shared.settings.api import WorkerAddresses
from baton_shared.settings.declare import read, settings_of, write
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.links import LinkSettings, WorkerSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from baton_shared.settings.supervisor import ReplicaCounts

Group = TypeVar("Group")

EXIT_SECONDS = 3.0  # for a process with no work left to exit by itself
MAX_SOCKET_PATH = 100  # bytes; the kernel's limit is 104 on macOS and 108 on Linux
LONGEST_SOCKET_NAME = "/baton-12345678/preprocess-63"


class ServerSettings:
    """All the settings of `baton serve`, by group. A group that is not given has its defaults."""

    def __init__(self, *groups: Any) -> None:
        self._groups = {group: group() for group in COMMANDS["serve"].groups} | {type(each): each for each in groups}

    @classmethod
    def read(cls, environment: Mapping[str, str] = os.environ) -> Self:
        return cls(*(read(group, environment) for group in COMMANDS["serve"].groups))

    def __getitem__(self, group: type[Group]) -> Group:
        values: Group = self._groups[group]
        return values

    def replace(self, *groups: Any) -> Self:
        return type(self)(*self._groups.values(), *groups)

    def to_environment(self) -> dict[str, str]:
        """This process's environment, changed so that a child reads exactly these settings from it."""
        environment = dict(os.environ)
        for values in self._groups.values():
            write(values, environment)
        return environment


@dataclass
class _Services:
    """The processes that serve one model."""

    socket_folder: Path
    shutdown_grace: float
    tasks: dict[Replica, asyncio.Task[None]] = field(default_factory=dict)  # the API first


class Supervisor:
    """Use it as `async with Supervisor() as supervisor`. Leaving the block kills whatever still runs.

    If this process is killed, the services notice that their lifelines have closed, and exit.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        """`quiet` discards what the services print on standard output, which is the API's ready line."""
        self._stdout = subprocess.DEVNULL if quiet else None
        self._models: dict[str, _Services] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for model in list(self._models):
            await self._kill(model)

    async def start(self, settings: ServerSettings) -> None:
        """Download the model if need be, and return once every service is ready. Raises `StartupError`."""
        model = settings[ModelSettings].model
        if model in self._models:
            raise StartupError(f"{model} is already running.")
        _check_parallelism(settings[ParallelSettings], settings[ReplicaCounts])
        services = self._models[model] = _Services(_make_socket_folder(), settings[LinkSettings].shutdown_grace)
        folder = services.socket_folder
        try:
            on_disk = await prefetch(settings[ModelSettings], _child_environment(settings, folder))
            for replica in self._make_replicas(settings.replace(on_disk), folder):
                services.tasks[replica] = asyncio.create_task(replica.run())
            ready = asyncio.create_task(_until_ready(list(services.tasks)))
            try:
                await _until_first_ends([ready, *services.tasks.values()])
            finally:
                ready.cancel()
        except StartupError:
            await self._kill(model)
            raise

    async def wait(self, model: str) -> None:
        """Return when the model is being stopped. Raises `StartupError` if one of its services cannot be restarted."""
        await _until_first_ends(list(self._models[model].tasks.values()))

    async def stop(self, model: str, *, drain: bool = False) -> None:
        """With `drain`, the requests in flight get --shutdown-grace to finish. Cancelling this kills the services."""
        if (services := self._models.get(model)) is None:
            return
        try:
            if services.tasks:
                api, *workers = services.tasks
                api.stop(signal.SIGTERM if drain else signal.SIGINT)
                # Workers are still restarted meanwhile, since the API's last streams may need them.
                seconds = EXIT_SECONDS + (services.shutdown_grace if drain else 0)
                await asyncio.wait(services.tasks.values(), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
                services.tasks[api].cancel()
                for worker in workers:
                    worker.stop(signal.SIGTERM)
                await asyncio.wait(services.tasks.values(), timeout=EXIT_SECONDS)
        finally:
            await self._kill(model)

    async def _kill(self, model: str) -> None:
        if (services := self._models.pop(model, None)) is None:
            return
        for task in services.tasks.values():
            task.cancel()
        try:
            await asyncio.gather(*services.tasks.values(), return_exceptions=True)
        finally:
            shutil.rmtree(services.socket_folder, ignore_errors=True)

    def _make_replicas(self, settings: ServerSettings, folder: Path) -> list[Replica]:
        """The API, then the workers."""
        counts, engine, device = settings[ReplicaCounts], settings[EngineSettings], settings[DeviceSettings]
        settings = settings.replace(replace(engine, local_engines=max(engine.local_engines, counts.engines)))
        frozen_seconds = settings[LinkSettings].silence_seconds
        sizes = {"engine": counts.engines, "preprocess": counts.preprocessors, "detok": counts.detokenizers}
        addresses = {name: tuple(f"ipc://{folder}/{name}-{i}" for i in range(size)) for name, size in sizes.items()}
        workers = []
        for service in sizes:
            for rank, address in enumerate(addresses[service], device.local_rank):
                own = settings.replace(WorkerSettings(listen=address), replace(device, local_rank=rank))
                environment = _without_api_secrets(_child_environment(own, folder))
                workers.append(Replica(service, environment, frozen_seconds, self._stdout))
        if settings[ParallelSettings].node_rank:
            # Host 0 has the other services. The engine here is stopped as an API is: it ends when its streams have.
            return [worker for worker in workers if worker.service == "engine"]
        settings = settings.replace(WorkerAddresses(**{f"{name}_addresses": own for name, own in addresses.items()}))
        return [Replica("api", _child_environment(settings, folder), frozen_seconds, self._stdout), *workers]


async def _until_ready(replicas: list[Replica]) -> None:
    for replica in replicas:
        await replica.has_served.wait()


async def _until_first_ends(tasks: list[asyncio.Task[None]]) -> None:
    """Raises that task's exception. The other tasks go on, even if this is cancelled."""
    ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in ended:
        if not task.cancelled():
            task.result()


def _check_parallelism(parallel: ParallelSettings, counts: ReplicaCounts) -> None:
    if parallel.world_size > 1 and is_under_torchrun():
        raise StartupError("torchrun starts a process for each rank, so give it `baton engine` and not `baton serve`.")
    if parallel.nnodes > 1 and counts.engines > 1:
        raise StartupError("--nnodes spreads one engine. For more, run `baton engine` with a --master-port for each.")
    if not is_under_torchrun():
        find_rank_info(parallel)


def _make_socket_folder() -> Path:
    """Only this user can enter it."""
    for parent in (os.environ.get("TMPDIR"), os.environ.get("XDG_RUNTIME_DIR"), "/tmp", "/dev/shm", "/var/tmp"):
        if parent and len(os.fsencode(Path(parent).absolute())) + len(LONGEST_SOCKET_NAME) <= MAX_SOCKET_PATH:
            try:
                return Path(tempfile.mkdtemp(prefix="baton-", dir=parent)).absolute()
            except OSError:
                continue
    raise StartupError("There is no place for the services' sockets. Set TMPDIR to a short path that can be written.")


def _child_environment(settings: ServerSettings, socket_folder: Path) -> dict[str, str]:
    return settings.to_environment() | {lifeline.FOLDER: str(socket_folder)}


def _without_api_secrets(environment: dict[str, str]) -> dict[str, str]:
    """Workers read users' media and templates, so they are not given what only the API needs to know."""
    secrets = {name for group in API for each in settings_of(group) if each.secret for name in each.variables}
    return {name: value for name, value in environment.items() if name not in secrets and not name.startswith("OTEL_")}
