"""Sizes the memory for LoRA adapters, and finds the very files that one was loaded with."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.engine import Adapter
from baton_shared.model.adapter import adapter_digest, adapter_files, open_adapter
from baton_shared.model.headers import read_header
from baton_shared.settings.adapters import AdapterSettings, parse_module

Value = TypeVar("Value")

MAX_READ_AHEAD = 4  # adapters


def fit_to_given(settings: AdapterSettings, download_dir: str | None) -> AdapterSettings:
    """If only --lora-modules can bring adapters, lower the limits to what those need.

    At the default limits an 8B model's adapters take 5 GiB of a GPU, which host memory would not even touch.
    """
    if settings.allow_runtime_lora or settings.lora_registry or not settings.lora_modules:
        return settings
    rank = max(_rank(parse_module(text)[1], download_dir) or settings.max_lora_rank for text in settings.lora_modules)
    count = min(settings.max_loras, len(settings.lora_modules))
    return replace(settings, max_loras=count, max_lora_rank=min(settings.max_lora_rank, rank))


def _rank(name: str, download_dir: str | None) -> int | None:
    """None if the header cannot say. It is the API that reports an adapter that cannot be opened."""
    try:
        tensors = read_header(adapter_files(Path(open_adapter(name, download_dir).path)).weights)
    except (RequestError, StartupError):
        return None
    return max((min(info.shape) for name, info in tensors.items() if "lora_" in name and info.shape), default=None)


class AdapterReadAhead(Generic[Value]):
    """Reads adapters on another thread, so that the step which loads one only copies it."""

    def __init__(self, read: Callable[[str], Value]) -> None:
        self._read = read
        self._thread = ThreadPoolExecutor(1, "adapter")
        self._reads: dict[Adapter, Future[Value]] = {}  # oldest first

    def has_read(self, adapter: Adapter) -> bool:
        if adapter not in self._reads:
            if len(self._reads) == MAX_READ_AHEAD:
                self._reads.pop(next(iter(self._reads))).cancel()
            self._reads[adapter] = self._thread.submit(read_adapter, adapter, self._read)
        return self._reads[adapter].done()

    def take(self, adapter: Adapter) -> Value:
        """Raises what the reading raised. It reads now if nobody has asked for the adapter before."""
        read = self._reads.pop(adapter, None)
        return read.result() if read else read_adapter(adapter, self._read)


def read_adapter(adapter: Adapter, read: Callable[[str], Value]) -> Value:
    """Call `read` with the folder of the API's copy, or else with the original if that still has the same digest."""
    if adapter.kept_copy is None:
        return read(adapter.path)
    if Path(adapter.kept_copy).is_dir():
        return read(adapter.kept_copy)
    try:
        return read(adapter.path)
    finally:
        _check_digest(adapter)  # Only a check after the reading covers a change during it.


def can_read_copies(adapter: Adapter) -> bool:
    return adapter.kept_copy is not None and Path(adapter.kept_copy).parent.is_dir()


def _check_digest(adapter: Adapter) -> None:
    try:
        is_same = adapter_digest(adapter_files(Path(adapter.path))) == adapter.digest
    except (StartupError, OSError):
        is_same = False
    if not is_same:
        raise RequestError(
            f"The engine does not find in {adapter.path} the files that the adapter was loaded with. They have been"
            " changed or removed, or the engine cannot see that folder. Load the adapter again; if the engines can"
            " read the folder of --lora-registry, it keeps a copy for them.",
            status=500,
            code="adapter_changed",
        )
