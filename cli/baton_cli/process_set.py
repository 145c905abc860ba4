"""All the processes that one reading of the settings and the model's files gives: an API and its workers."""

import asyncio
import socket
from dataclasses import replace
from hashlib import sha256

from baton_cli.memory_plan import fit_twice, measure
from baton_cli.model_files import ModelFiles
from baton_cli.prefetch import prefetch
from baton_cli.process_group import GroupContext, ProcessGroup, takes_orders
from baton_cli.server_settings import ServerSettings
from baton_shared import engine_orders, listening
from baton_shared.errors import StartupError
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.api import ApiSettings, WorkerAddresses
from baton_shared.settings.catalog import CatalogSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings


class ProcessSet:
    """This one serves one model, whose workers always run. `ModelHost` serves several."""

    def __init__(self, settings: ServerSettings, context: GroupContext) -> None:
        self.settings = settings
        self.group = ProcessGroup(settings, context)  # It has the API.
        self.context = context
        self.pulled: list[str] = []  # the models that clients have added
        self.broken: set[str] = set()  # those that are named, but cannot be served
        self.failed_loads: dict[str, str] = {}  # by model: why its workers could not be started the last time
        self.has_ended = False
        self._files: dict[str, ModelFiles] = {}  # by model

    @property
    def can_serve(self) -> bool:
        return self.group.can_serve

    async def prepare(self, predecessor: "ProcessSet | None") -> None:
        """Download what is needed. From then on, `settings` name the very same files."""
        on_disk = await prefetch(self.settings[ModelSettings], self.context.environment(self.settings))
        self.settings = self.with_registry(self.settings.replace(on_disk, CatalogSettings()))

    async def fits_twice(self) -> bool:
        """Whether it can start beside its predecessor. Raises if the model is broken."""
        (needs,) = await measure([self.settings.to_environment()], self.context.folder.path)
        if needs.problem and not needs.lacks_memory:
            raise StartupError(needs.problem)
        return fit_twice([needs])

    async def start(self, listener: socket.socket, standby: listening.Standby) -> None:
        """Return once every process is ready. For a check, no engine is started."""
        settings, group = self.settings, self.group
        found = WorkerAddresses(**{f"{service}_addresses": own for service, own in group.addresses(settings).items()})
        orders = {engine_orders.FOLDER_VARIABLE: str(group.folder)} if takes_orders(settings) else {}
        group.add_api(settings.replace(found), listener, standby, orders)
        group.add_workers(
            settings, ("preprocess", "detok") if standby == "check" else ("engine", "preprocess", "detok")
        )
        await asyncio.gather(group.start(), self.note_files(settings[ModelSettings]))

    def require_no_worse_than(self, predecessor: "ProcessSet") -> None:
        """An API of several models is ready even if some of them have failed to load."""
        for name, reason in self.failed_loads.items():
            if name not in predecessor.failed_loads:
                raise StartupError(f"{name}: {reason}")

    async def start_engine_alone(self) -> None:
        """Host 0 has the other services. The engine here is stopped as an API is: it ends when its streams have."""
        self.group.add_workers(self.settings, ("engine",))
        await self.group.start()

    async def kill(self) -> None:
        await self.group.kill()
        self.has_ended = True

    async def note_files(self, model: ModelSettings) -> None:
        if model.model not in self._files:
            self._files[model.model] = await asyncio.to_thread(ModelFiles, model)

    async def changed_files(self) -> dict[str, str]:
        """The new fingerprint of each model whose files are no longer those that its processes have agreed on."""
        # One host cannot replace an engine that spans several, and a trainer's weights are a copy of their own.
        if self.settings[ParallelSettings].nnodes > 1 or engine_orders.EngineOrders(self.group.folder).read().weights:
            return {}
        found = {name: await asyncio.to_thread(files.new_fingerprint) for name, files in list(self._files.items())}
        return {name: fingerprint for name, fingerprint in found.items() if fingerprint}

    def with_registry(self, settings: ServerSettings) -> ServerSettings:
        """Adapters that are loaded at run time then outlive the API's death and a reload."""
        adapters = settings[AdapterSettings]
        if adapters.lora_registry or not adapters.allow_runtime_lora:
            return settings
        model = repr((settings[ModelSettings].model, settings[ApiSettings].served_model_name[:1]))
        registry = self.context.folder.path / f"adapters-{sha256(model.encode()).hexdigest()[:16]}"
        return settings.replace(replace(adapters, lora_registry=str(registry)))
