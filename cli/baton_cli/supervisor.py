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
from baton_cli.ordered_engine import OrderedEngine
from baton_cli.prefetch import prefetch
from baton_cli.replica import Replica
from baton_engine.parallel.rank_info import find_rank_info, is_under_torchrun
from baton_shared import engine_orders, lifeline
from baton_shared.errors import StartupError
from baton_shared.settings.api import ApiSettings, WorkerAddresses
from baton_shared.settings.catalog import CatalogSettings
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
    """The processes that serve one model, or an API by itself."""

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
            await self.kill(model)

    async def start(self, settings: ServerSettings) -> None:
        """Download the model if need be, and return once every service is ready. Raises `StartupError`."""
        model = settings[ModelSettings].model
        folder = self.reserve(model, settings)
        try:
            on_disk = await prefetch(settings[ModelSettings], child_environment(settings, folder))
            settings = settings.replace(on_disk, CatalogSettings())
            workers, addresses = self._make_workers(settings, folder)
            if settings[ParallelSettings].node_rank:
                # Host 0 has the other services. The engine here is stopped as an API is: it ends when its streams have.
                await self._run(model, [worker for worker in workers if worker.service == "engine"])
            else:
                found = WorkerAddresses(**{f"{service}_addresses": own for service, own in addresses.items()})
                orders = {engine_orders.FOLDER_VARIABLE: str(folder)} if _takes_orders(settings) else {}
                await self._run(model, [self._make_api(settings.replace(found), folder, orders), *workers])
        except StartupError:
            await self.kill(model)
            raise

    def reserve(self, name: str, settings: ServerSettings) -> Path:
        """Make the private folder of the processes that will run under this name."""
        if name in self._models:
            raise StartupError(f"{name} is already running.")
        _check_parallelism(settings[ParallelSettings], settings[ReplicaCounts])
        self._models[name] = _Services(make_socket_folder(), settings[LinkSettings].shutdown_grace)
        return self._models[name].socket_folder

    async def start_api(self, name: str, settings: ServerSettings, variables: dict[str, str]) -> None:
        """An API with no workers of its own, under a name that has been reserved."""
        await self._run(name, [self._make_api(settings, self._models[name].socket_folder, variables)])

    async def start_workers(self, name: str, settings: ServerSettings) -> dict[str, tuple[str, ...]]:
        """Those of a model that is on disk. Returns their addresses by service, once all are ready."""
        workers, addresses = self._make_workers(settings, self.reserve(name, settings))
        await self._run(name, workers)
        return addresses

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
            await self.kill(model)

    async def kill(self, model: str) -> None:
        """Return once its processes have exited."""
        if (services := self._models.pop(model, None)) is None:
            return
        for task in services.tasks.values():
            task.cancel()
        try:
            await asyncio.gather(*services.tasks.values(), return_exceptions=True)
        finally:
            shutil.rmtree(services.socket_folder, ignore_errors=True)

    async def _run(self, name: str, replicas: list[Replica]) -> None:
        """Return once all are ready."""
        tasks = self._models[name].tasks
        for replica in replicas:
            tasks[replica] = asyncio.create_task(replica.run())
        ready = asyncio.create_task(_until_ready(replicas))
        try:
            await _until_first_ends([ready, *tasks.values()])
        finally:
            ready.cancel()

    def _make_api(self, settings: ServerSettings, folder: Path, variables: dict[str, str]) -> Replica:
        environment = child_environment(settings, folder) | variables
        return Replica("api", environment, settings[LinkSettings].silence_seconds, self._stdout)

    def _make_workers(self, settings: ServerSettings, folder: Path) -> tuple[list[Replica], dict[str, tuple[str, ...]]]:
        counts, engine, device = settings[ReplicaCounts], settings[EngineSettings], settings[DeviceSettings]
        settings = settings.replace(replace(engine, local_engines=max(engine.local_engines, counts.engines)))
        frozen_seconds = settings[LinkSettings].silence_seconds
        sizes = {"engine": counts.engines, "preprocess": counts.preprocessors, "detok": counts.detokenizers}
        addresses = {name: tuple(f"ipc://{folder}/{name}-{i}" for i in range(size)) for name, size in sizes.items()}
        workers: list[Replica] = []
        for service in sizes:
            for rank, address in enumerate(addresses[service], device.local_rank):
                own = settings.replace(WorkerSettings(listen=address), replace(device, local_rank=rank))
                environment = _without_api_secrets(child_environment(own, folder))
                if service == "engine" and _takes_orders(settings):
                    orders = engine_orders.EngineOrders(folder)
                    workers.append(OrderedEngine(environment, frozen_seconds, self._stdout, orders, rank))
                else:
                    workers.append(Replica(service, environment, frozen_seconds, self._stdout))
        return workers, addresses


def _takes_orders(settings: ServerSettings) -> bool:
    return settings[ApiSettings].enable_training_routes and settings[ParallelSettings].nnodes == 1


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


def make_socket_folder() -> Path:
    """Only this user can enter it."""
    for parent in (os.environ.get("TMPDIR"), os.environ.get("XDG_RUNTIME_DIR"), "/tmp", "/dev/shm", "/var/tmp"):
        if parent and len(os.fsencode(Path(parent).absolute())) + len(LONGEST_SOCKET_NAME) <= MAX_SOCKET_PATH:
            try:
                return Path(tempfile.mkdtemp(prefix="baton-", dir=parent)).absolute()
            except OSError:
                continue
    raise StartupError("There is no place for the services' sockets. Set TMPDIR to a short path that can be written.")


def child_environment(settings: ServerSettings, socket_folder: Path) -> dict[str, str]:
    return settings.to_environment() | {lifeline.FOLDER: str(socket_folder)}


def _without_api_secrets(environment: dict[str, str]) -> dict[str, str]:
    """Workers read users' media and templates, so they are not given what only the API needs to know."""
    secrets = {name for group in API for each in settings_of(group) if each.secret for name in each.variables}
    return {name: value for name, value in environment.items() if name not in secrets and not name.startswith("OTEL_")}
