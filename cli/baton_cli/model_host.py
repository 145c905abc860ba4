"""Offers several models behind one API, and starts and ends each one's workers when that API asks.

The API decides when, since only it knows the requests in flight. This side decides how much memory each model gets.
"""

import asyncio
import logging
import math
import os
import socket
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from baton_cli.memory_plan import ModelNeeds, fit_twice, measure, spare_bytes
from baton_cli.prefetch import prefetch
from baton_cli.private_folder import CHECK_SECONDS
from baton_cli.process_group import GroupContext, ProcessGroup
from baton_cli.process_set import ProcessSet
from baton_cli.server_settings import ServerSettings
from baton_shared.durations import keep_alive_seconds
from baton_shared.errors import StartupError
from baton_shared.listening import Standby
from baton_shared.messages import supervisor as messages
from baton_shared.messages.supervisor import Catalog, LoadModel, ModelWorkers, Offer, PullModel, Refusal
from baton_shared.model.cache import cached_models
from baton_shared.model.gguf.names import split_tag
from baton_shared.model.hub import is_hub_name
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.catalog import (
    MAX_MODELS,
    LoadingSettings,
    entry_environment,
    model_environments,
    names_in,
)
from baton_shared.settings.declare import write
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.logs import LogSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from baton_shared.settings.supervisor import ReplicaCounts

log = logging.getLogger(__name__)


@dataclass
class HostedModel:
    settings: ServerSettings
    needs: ModelNeeds
    spare_bytes: int = 0

    @property
    def name(self) -> str:
        return names_in(self.settings.to_environment())[0]

    def shorten_context(self) -> None:
        """To the model's own, where --max-model-len is longer."""
        engine, context = self.settings[EngineSettings], self.needs.context
        if engine.max_model_len and context and context < engine.max_model_len:
            log.warning("%s was made for %d tokens, so that is its context, not --max-model-len", self.name, context)
            self.settings = self.settings.replace(replace(engine, max_model_len=context))

    def offer(self) -> Offer:
        variables: dict[str, str] = {}
        for group in (ModelSettings, ApiSettings, AdapterSettings):
            write(self.settings[group], variables)
        needs, keep_alive = self.needs, _keep_alive(self.settings)
        return Offer(
            variables,
            problem=needs.problem,
            keep_alive=keep_alive if math.isfinite(keep_alive) else None,
            device=needs.device,
            num_bytes=needs.num_bytes + self.spare_bytes,
            device_bytes=needs.device_bytes,
            context=needs.context,
        )

    def worker_settings(self) -> ServerSettings:
        engine, pool = self.settings[EngineSettings], self.needs.pool_bytes + self.spare_bytes // self.needs.num_pools
        return self.settings.replace(
            replace(engine, max_kv_cache_bytes=engine.max_kv_cache_bytes or pool),
            replace(self.settings[LogSettings], log_model_name=self.name),
        )


class ModelHost(ProcessSet):
    def __init__(self, settings: ServerSettings, context: GroupContext) -> None:
        super().__init__(settings, context)
        self._loading = settings[LoadingSettings]
        self._environment = settings.to_environment()
        self._models: dict[str, HostedModel] = {}
        self._from_cache = False
        self._workers: set[ProcessGroup] = set()
        self._listening: asyncio.Task[None] | None = None
        # An API that was restarted may ask for a model whose last workers are still exiting.
        self._running: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._pulling = asyncio.Lock()

    @property
    def can_serve(self) -> bool:
        """One model's trouble leaves the others."""
        return True

    async def prepare(self, predecessor: ProcessSet | None) -> None:
        """Download the models. At the start, one that cannot be served fails only its requests."""
        environments = model_environments(self._environment)
        self._from_cache = not environments
        environments = environments or self._cached()
        if predecessor and self._loading.allow_pull:
            named = {names_in(each)[0] for each in environments}
            self.pulled = [name for name in predecessor.pulled if name not in named]
            environments += [entry_environment(name, self._environment) for name in self.pulled]
        models = await self._prepare(environments)
        if predecessor and not predecessor.has_ended:
            self._refuse_new_problems([model for model in models if model.name not in predecessor.broken])
        self.broken = {model.name for model in models if model.needs.problem}
        if all(model.needs.problem for model in models):
            if self._from_cache:
                raise StartupError(
                    "Name a model, as in `baton serve HuggingFaceTB/SmolLM2-360M-Instruct`. With none, the models"
                    " in the Hub cache are offered, and `baton list` finds none there that loads."
                )
            raise StartupError(" ".join(f"{model.name}: {model.needs.problem}" for model in models))
        if self._from_cache:  # The first answers the requests that name no model, so the chat models go first.
            models = sorted((each for each in models if not each.needs.problem), key=lambda it: not it.needs.can_chat)
        self._add(models)

    async def fits_twice(self) -> bool:
        usable = (model.needs for model in self._models.values() if not model.needs.problem)
        largest = sorted(usable, key=lambda needs: (needs.lacks_memory, needs.num_bytes), reverse=True)
        return fit_twice(largest[: self._loading.max_loaded_models])

    async def start(self, listener: socket.socket, standby: Standby) -> None:
        """Return once the API is ready."""
        path = self.group.folder / "supervisor"
        self._listening = asyncio.create_task(self._listen(path))
        self.group.add_api(self.settings, listener, standby, {messages.SOCKET_VARIABLE: str(path)})
        await self.group.start()

    async def kill(self) -> None:
        if self._listening:
            self._listening.cancel()
        await asyncio.gather(super().kill(), *(group.kill() for group in self._workers))

    async def _listen(self, path: Path) -> None:
        """It listens anew whenever a cleaner of temporary files has removed the socket."""
        while True:
            with suppress(OSError), closing(await asyncio.start_unix_server(self._on_connection, path)):
                while path.exists():
                    await asyncio.sleep(CHECK_SECONDS)
            await asyncio.sleep(CHECK_SECONDS)

    def _refuse_new_problems(self, models: list[HostedModel]) -> None:
        """On a reload. A lack of memory is none yet, since the old processes still hold theirs."""
        for model in models:
            if model.needs.lacks_memory:
                model.needs.problem = None
            elif model.needs.problem and not self._from_cache:
                raise StartupError(f"{model.name}: {model.needs.problem}")

    def _cached(self) -> list[dict[str, str]]:
        found = [each for each in cached_models(self.settings[ModelSettings].download_dir) if each.has_weights]
        entries = [{"model": each.name, "model_folder": str(each.location)} for each in found[:MAX_MODELS]]
        return [entry_environment(entry, self._environment) for entry in entries]

    async def _prepare(self, environments: list[dict[str, str]]) -> list[HostedModel]:
        """Download each model, and find what it needs."""
        models = [HostedModel(self.with_registry(_checked_settings(each)), ModelNeeds()) for each in environments]
        for model in models:
            try:
                environment = self.context.environment(model.settings)
                model.settings = model.settings.replace(await prefetch(model.settings[ModelSettings], environment))
            except StartupError as error:
                model.needs.problem = str(error)
        if on_disk := [model for model in models if not model.needs.problem]:
            measured = await measure([model.settings.to_environment() for model in on_disk], self.context.folder.path)
            for model, needs in zip(on_disk, measured, strict=True):
                model.needs = needs
                model.shorten_context()
                await self.note_files(model.settings[ModelSettings])
        return models

    def _add(self, models: list[HostedModel]) -> None:
        self._models |= {model.name: model for model in models}
        everyone = [model.needs for model in self._models.values()]
        for model in models:
            model.spare_bytes = spare_bytes(model.needs, everyone, self._loading.max_loaded_models)

    async def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio would log the cancellation that ends this task when the supervisor exits.
        with closing(writer), suppress(asyncio.CancelledError):
            if (command := await messages.read_message(reader, messages.ToSupervisor)) is None:
                return
            working = asyncio.create_task(self._carry_out(command, writer))
            withdrawn = asyncio.create_task(messages.read_message(reader, messages.ToSupervisor))
            try:
                await asyncio.wait([working, withdrawn], return_when=asyncio.FIRST_COMPLETED)
            finally:
                working.cancel()
                withdrawn.cancel()
            await working

    async def _carry_out(self, command: messages.ToSupervisor, writer: asyncio.StreamWriter) -> None:
        try:
            if isinstance(command, LoadModel):
                await self._keep_loaded(command.name, writer)
            elif isinstance(command, PullModel):
                messages.write_message(writer, await self._pull(command.name))
            else:
                loading, offers = self._loading, [model.offer() for model in self._models.values()]
                catalog = Catalog(offers, loading.max_loaded_models, not self._from_cache, loading.allow_pull)
                messages.write_message(writer, catalog)
        except StartupError as error:
            messages.write_message(writer, Refusal(str(error)))

    async def _keep_loaded(self, name: str, writer: asyncio.StreamWriter) -> None:
        """Until cancelled. No request is left by then, and workers hold only caches, so they are simply killed."""
        async with self._running[name]:
            settings = self._models[name].worker_settings()
            self._workers.add(group := ProcessGroup(settings, self.context))
            try:
                group.add_workers(settings)
                await group.start()
                self.failed_loads.pop(name, None)
                self.context.on_restart()  # The model's files may have changed since the API read them.
                messages.write_message(writer, ModelWorkers(group.addresses(settings)))
                await group.wait()
            except StartupError as error:
                self.failed_loads[name] = str(error)
                raise
            finally:
                await group.kill()
                self._workers.remove(group)

    async def _pull(self, name: str) -> Offer:
        repository = split_tag(name)[0]
        if "/" not in repository or not is_hub_name(repository) or os.path.lexists(name):
            raise StartupError("Only a name on the Hugging Face Hub can be pulled: owner/name or owner/name:Q4_K_M.")
        async with self._pulling:
            if name not in self._models or self._models[name].needs.problem:
                if len(self._models) >= MAX_MODELS:
                    raise StartupError(f"The server offers {MAX_MODELS} models, which is the most.")
                (model,) = await self._prepare([entry_environment(name, self._environment)])
                if model.needs.problem:
                    raise StartupError(model.needs.problem)
                self._add([model])
                self.pulled.append(name)
                log.info("Pulled %s", name)
        return self._models[name].offer()


def _checked_settings(environment: dict[str, str]) -> ServerSettings:
    """A wrong flag stops the server, whichever model it belongs to."""
    settings = ServerSettings.read(environment)
    _keep_alive(settings)
    if settings[ParallelSettings].nnodes > 1:
        raise StartupError("--nnodes needs a server with one model, since no other host would load it on demand.")
    engine = settings[EngineSettings]
    return settings.replace(replace(engine, local_engines=max(engine.local_engines, settings[ReplicaCounts].engines)))


def _keep_alive(settings: ServerSettings) -> float:
    given = settings[LoadingSettings].keep_alive
    try:
        return keep_alive_seconds(given or -1)
    except ValueError as error:
        raise StartupError(f"--keep-alive (BATON_KEEP_ALIVE) cannot be {given!r}: {error}.") from None
