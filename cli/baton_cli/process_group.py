"""Processes that start and stop together: an API, the workers of one model, or both."""

import asyncio
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from baton_cli.commands import API
from baton_cli.ordered_engine import OrderedEngine
from baton_cli.private_folder import PrivateFolder
from baton_cli.replica import Replica, ReplicaContext
from baton_cli.server_settings import ServerSettings
from baton_engine.parallel.rank_info import find_rank_info, is_under_torchrun
from baton_shared import engine_orders, lifeline, listening
from baton_shared.errors import StartupError
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.declare import settings_of
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.links import LinkSettings, WorkerSettings
from baton_shared.settings.parallel import ParallelSettings
from baton_shared.settings.supervisor import ReplicaCounts

EXIT_SECONDS = 3.0  # for a process with no work left to exit by itself
SERVICES = ("engine", "preprocess", "detok")


@dataclass(frozen=True)
class GroupContext:
    """What every group gets from its supervisor."""

    folder: PrivateFolder
    stdout: int | None
    on_restart: Callable[[], None]  # a process has died, or its successor is ready

    def environment(self, settings: ServerSettings) -> dict[str, str]:
        return settings.to_environment() | {lifeline.FOLDER: str(self.folder.path)}


class ProcessGroup:
    """Add its processes, the one that is to stop first before the others, and then `start` it."""

    def __init__(self, settings: ServerSettings, context: GroupContext) -> None:
        _check_parallelism(settings[ParallelSettings], settings[ReplicaCounts])
        self.folder = context.folder.add()
        self.replicas: list[Replica] = []
        self._context = context
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def can_serve(self) -> bool:
        return all(self._has_ready(replica.service) for replica in self.replicas)

    def addresses(self, settings: ServerSettings) -> dict[str, tuple[str, ...]]:
        """Of the workers, by service."""
        counts = settings[ReplicaCounts]
        sizes = zip(SERVICES, (counts.engines, counts.preprocessors, counts.detokenizers), strict=True)
        return {name: tuple(f"ipc://{self.folder}/{name}-{i}" for i in range(size)) for name, size in sizes}

    def add_api(
        self, settings: ServerSettings, listener: socket.socket, standby: listening.Standby, variables: dict[str, str]
    ) -> None:
        environment = self._context.environment(settings) | variables
        environment[listening.DESCRIPTOR] = str(listener.fileno())
        self.replicas.append(Replica("api", environment, self._replica_context(settings), listener, standby))

    def add_workers(self, settings: ServerSettings, services: tuple[str, ...] = SERVICES) -> None:
        """Those of a model that is on disk."""
        engine, device, context = settings[EngineSettings], settings[DeviceSettings], self._replica_context(settings)
        local_engines = max(engine.local_engines, settings[ReplicaCounts].engines)
        settings = settings.replace(replace(engine, local_engines=local_engines))
        for service in services:
            for rank, address in enumerate(self.addresses(settings)[service], device.local_rank):
                own = settings.replace(WorkerSettings(listen=address), replace(device, local_rank=rank))
                environment = _without_api_secrets(self._context.environment(own))
                if service == "engine" and takes_orders(settings):
                    orders = engine_orders.EngineOrders(self.folder)
                    self.replicas.append(OrderedEngine(environment, context, orders, rank))
                else:
                    self.replicas.append(Replica(service, environment, context))

    async def start(self) -> None:
        """Return once all are ready. Raises `StartupError`."""
        self._tasks = [asyncio.create_task(replica.run()) for replica in self.replicas]
        ready = asyncio.create_task(self._until_ready())
        try:
            await until_first_ends([ready, *self._tasks])
        finally:
            ready.cancel()

    async def wait(self) -> None:
        """Return when a process has been stopped. Raises `StartupError` if a service cannot be restarted."""
        await until_first_ends(self._tasks)

    async def stop(self, signal_number: int, seconds: float | None) -> None:
        """Give the first process that signal, and `seconds` to end. The others are stopped after it."""
        if not self._tasks:
            return
        first, *workers = self.replicas
        first.stop(signal_number)
        # Workers are still restarted meanwhile, since the API's last streams may need them.
        timeout = None if seconds is None else seconds + EXIT_SECONDS
        await asyncio.wait(self._tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        self._tasks[0].cancel()
        for worker in workers:
            worker.stop(signal.SIGTERM)
        await asyncio.wait(self._tasks, timeout=EXIT_SECONDS)

    async def kill(self) -> None:
        """Return once its processes have exited."""
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.gather(*self._tasks, return_exceptions=True)
        finally:
            self._context.folder.remove(self.folder)

    def _has_ready(self, service: str) -> bool:
        return any(replica.is_ready for replica in self.replicas if replica.service == service)

    async def _until_ready(self) -> None:
        for replica in self.replicas:
            await replica.has_served.wait()

    def _replica_context(self, settings: ServerSettings) -> ReplicaContext:
        return ReplicaContext(
            links=settings[LinkSettings],
            load_timeout=settings[ReplicaCounts].load_timeout,
            stdout=self._context.stdout,
            has_ready=self._has_ready,
            on_restart=self._context.on_restart,
        )


def takes_orders(settings: ServerSettings) -> bool:
    return settings[ApiSettings].enable_training_routes and settings[ParallelSettings].nnodes == 1


async def until_first_ends(tasks: list[asyncio.Task[Any]]) -> None:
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


def _without_api_secrets(environment: dict[str, str]) -> dict[str, str]:
    """Workers read users' media and templates, so they are not given what only the API needs to know."""
    secrets = {name for group in API for each in settings_of(group) if each.secret for name in each.variables}
    return {name: value for name, value in environment.items() if name not in secrets and not name.startswith("OTEL_")}
