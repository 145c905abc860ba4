"""The LoRA adapters that requests may name: those given at start, and those loaded since by any API replica."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from baton_api.adapter_copies import AdapterCopies
from baton_api.adapter_registry import FolderRegistry, MemoryRegistry
from baton_api.replicas.engines import EnginePool
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.engine import Adapter
from baton_shared.model.adapter import open_adapter
from baton_shared.settings.adapters import AdapterSettings, parse_module

log = logging.getLogger(__name__)

Value = TypeVar("Value")

MAX_LOADED = 10_000  # at run time; /v1/models lists them all in one answer
SWEEP_SECONDS = 60  # between searches for unused copies, each of which reads the whole registry


class Adapters:
    def __init__(
        self, settings: AdapterSettings, base_names: tuple[str, ...], engines: EnginePool, download_dir: str | None
    ) -> None:
        self.checked = not settings.lora_modules  # whether an engine has accepted those given at start
        self.max_loras = settings.max_loras
        self._changeable = settings.allow_runtime_lora
        self._base_names = base_names
        self._engines = engines
        self._download_dir = download_dir
        self._changing = asyncio.Lock()
        self._loaded = FolderRegistry(Path(settings.lora_registry)) if settings.lora_registry else MemoryRegistry()
        self._copies = AdapterCopies(settings.lora_registry)
        self._next_sweep = 0.0
        self._given: dict[str, Adapter] = {}
        for name, path in map(parse_module, settings.lora_modules):
            if name in self._given or name in base_names:
                raise StartupError(f"--lora-modules: the name {name} is used twice. Give each its own.")
            try:
                self._given[name] = open_adapter(path, download_dir)
            except RequestError as error:
                raise StartupError(f"--lora-modules {name}: {error.message}") from None

    async def check_given(self) -> None:
        for name, adapter in self._given.items():
            try:
                await self._check_and_keep(adapter)
            except RequestError as error:
                raise StartupError(f"--lora-modules {name}: {error.message}") from None
        self.checked = True

    async def find(self, name: str) -> Adapter | None:
        adapter = self._given.get(name) or await _in_thread(self._loaded.find, name)
        return self._copies.locate(adapter) if adapter else None

    async def list_all(self) -> dict[str, Adapter]:
        """Those given at start, and then the others in the order of loading."""
        loaded = await _in_thread(self._loaded.list_all)
        return self._given | {name: adapter for name, adapter in loaded.items() if name not in self._given}

    async def load(self, name: str, path: str, replace: bool) -> None:
        """Requests in flight keep the adapter that they began with."""
        self.require_changeable(name)
        taken = RequestError(
            f"The adapter {name} is already loaded. Unload it first, or send load_inplace.", param="lora_name"
        )
        async with self._changing:
            previous = await self.find(name)
            if previous is None and await _in_thread(self._loaded.count) >= MAX_LOADED:
                raise RequestError(f"{MAX_LOADED} adapters are loaded, which is the most. Unload one first.")
            if previous and not replace:
                raise taken
            adapter = await asyncio.to_thread(open_adapter, path, self._download_dir)
            await self._check_and_keep(adapter)
            if not await _in_thread(self._loaded.add, name, adapter, replace):  # Another API replica came first.
                raise taken
            if previous:
                await self._release(previous)
        log.info("Loaded the adapter %s from %s", name, adapter.path)

    async def unload(self, name: str) -> None:
        self.require_changeable(name)
        adapter = await self.find(name)
        was_loaded = await _in_thread(self._loaded.remove, name)
        if adapter is None or not was_loaded:
            raise RequestError(f"No adapter {name} is loaded.", param="lora_name", status=404, code="model_not_found")
        await self._release(adapter)
        log.info("Unloaded the adapter %s", name)

    async def _check_and_keep(self, adapter: Adapter) -> None:
        await asyncio.to_thread(self._copies.make_folder)
        if await self._engines.check_adapter(self._copies.locate(adapter)):
            await asyncio.to_thread(self._copies.keep, adapter)

    async def _release(self, adapter: Adapter) -> None:
        """A name no longer stands for this adapter. The copies that have been nameless for a while are removed."""
        await asyncio.to_thread(self._copies.release, adapter)
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + SWEEP_SECONDS
            in_use = {each.digest for each in (await self.list_all()).values()}
            await asyncio.to_thread(self._copies.remove_unused, in_use)

    def require_changeable(self, name: str) -> None:
        if not self._changeable:
            raise RequestError("Adapters can be loaded and unloaded only under --allow-runtime-lora.", status=403)
        if name in self._base_names or name in self._given:
            raise RequestError(f"{name} was given at start, so it cannot be changed while running.", param="lora_name")


async def _in_thread(method: Callable[..., Value], *arguments: object) -> Value:
    """Call the registry off the event loop, since a shared folder may be slow."""
    try:
        return await asyncio.to_thread(method, *arguments)
    except OSError as error:
        raise RequestError(f"The folder of --lora-registry cannot be used ({error.strerror}).", status=500) from None
