"""The LoRA adapters that requests may name: those given at start, and those loaded since by any API replica."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Iterator, MutableMapping
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import msgspec

from baton_api.replicas.engines import EnginePool
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.engine import Adapter
from baton_shared.model.adapter import open_adapter
from baton_shared.settings.adapters import AdapterSettings

log = logging.getLogger(__name__)

Value = TypeVar("Value")

MAX_LOADED = 10_000  # at run time; /v1/models lists them all in one answer


class Entry(msgspec.Struct):
    name: str
    path: str
    digest: str = ""


class Registry(MutableMapping[str, Adapter]):
    """A folder with one small file for each adapter. It is read at each use, so replicas never disagree."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __getitem__(self, name: str) -> Adapter:
        if entry := self._read(self._file(name)):
            return Adapter(entry.path, entry.digest)
        raise KeyError(name)

    def __setitem__(self, name: str, adapter: Adapter) -> None:
        draft = self._folder / f".{uuid.uuid4().hex}.draft"
        draft.write_bytes(msgspec.json.encode(Entry(name, adapter.path, adapter.digest)))
        draft.replace(self._file(name))  # No reader sees half a file.

    def __delitem__(self, name: str) -> None:
        self._file(name).unlink(missing_ok=True)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(entry.name for file in self._folder.glob("*.json") if (entry := self._read(file))))

    def __len__(self) -> int:
        return sum(1 for _ in self._folder.glob("*.json"))

    def _file(self, name: str) -> Path:
        return self._folder / f"{sha256(name.encode()).hexdigest()[:32]}.json"  # A client's words never make a path.

    def _read(self, file: Path) -> Entry | None:
        try:
            return msgspec.json.decode(file.read_bytes(), type=Entry)
        except (FileNotFoundError, msgspec.DecodeError):
            return None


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
        self._loaded = _open_registry(settings)
        self._given: dict[str, Adapter] = {}
        for entry in map(_parse_module, settings.lora_modules):
            if entry.name in self._given or entry.name in base_names:
                raise StartupError(f"--lora-modules: the name {entry.name} is used twice. Give each its own.")
            try:
                self._given[entry.name] = open_adapter(entry.path, download_dir)
            except RequestError as error:
                raise StartupError(f"--lora-modules {entry.name}: {error.message}") from None

    async def check_given(self) -> None:
        for name, adapter in self._given.items():
            try:
                await self._engines.check_adapter(adapter)
            except RequestError as error:
                raise StartupError(f"--lora-modules {name}: {error.message}") from None
        self.checked = True

    async def find(self, name: str) -> Adapter | None:
        return self._given.get(name) or await _on_disk(lambda: self._loaded.get(name))

    async def list_all(self) -> dict[str, Adapter]:
        loaded = await _on_disk(lambda: {name: self._loaded.get(name) for name in list(self._loaded)})
        return {name: adapter for name, adapter in loaded.items() if adapter} | self._given

    async def load(self, name: str, path: str, replace: bool) -> None:
        """Requests in flight keep the adapter that they began with."""
        self._require_changeable(name)
        async with self._changing:
            is_new = await self.find(name) is None
            if is_new and await _on_disk(lambda: len(self._loaded)) >= MAX_LOADED:
                raise RequestError(f"{MAX_LOADED} adapters are loaded, which is the most. Unload one first.")
            if not (is_new or replace):
                raise RequestError(
                    f"The adapter {name} is already loaded. Unload it first, or send load_inplace.", param="lora_name"
                )
            adapter = await asyncio.to_thread(open_adapter, path, self._download_dir)
            await self._engines.check_adapter(adapter)
            await _on_disk(lambda: self._loaded.update({name: adapter}))
        log.info("Loaded the adapter %s from %s", name, adapter.path)

    async def unload(self, name: str) -> None:
        self._require_changeable(name)
        if await _on_disk(lambda: self._loaded.pop(name, None)) is None:
            raise RequestError(f"No adapter {name} is loaded.", param="lora_name", status=404, code="model_not_found")
        log.info("Unloaded the adapter %s", name)

    def _require_changeable(self, name: str) -> None:
        if not self._changeable:
            raise RequestError("Adapters can be loaded and unloaded only under --allow-runtime-lora.", status=403)
        if name in self._base_names or name in self._given:
            raise RequestError(f"{name} was given at start, so it cannot be changed while running.", param="lora_name")


def _parse_module(text: str) -> Entry:
    """NAME=PATH, or vLLM's other form: a JSON object with a name and a path."""
    try:
        entry = msgspec.json.decode(text, type=Entry)
    except msgspec.DecodeError:
        name, _, path = text.partition("=")
        entry = Entry(name, path)
    if not (entry.name and entry.path):
        raise StartupError(f"--lora-modules takes NAME=PATH, not {text!r}.")
    return entry


def _open_registry(settings: AdapterSettings) -> MutableMapping[str, Adapter]:
    if settings.lora_registry is None:
        return {}
    folder = Path(settings.lora_registry)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"--lora-registry: cannot use {folder} as a folder ({error.strerror}).") from None
    return Registry(folder)


async def _on_disk(action: Callable[[], Value]) -> Value:
    """In a thread, since a shared folder may be slow."""
    try:
        return await asyncio.to_thread(action)
    except OSError as error:
        raise RequestError(f"The folder of --lora-registry cannot be used ({error.strerror}).", status=500) from None
