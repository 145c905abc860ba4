"""Finds the very files that a LoRA adapter was loaded with, although its folder may have changed since."""

from collections.abc import Callable
from pathlib import Path

from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.engine import Adapter
from baton_shared.model.adapter import adapter_digest, adapter_files


def read_adapter(adapter: Adapter, read: Callable[[str], None]) -> None:
    """Call `read` with the folder of the API's copy, or else with the original if that still has the same digest."""
    if adapter.kept_copy is None:
        read(adapter.path)
    elif Path(adapter.kept_copy).is_dir():
        read(adapter.kept_copy)
    else:
        try:
            read(adapter.path)
        finally:
            _check_digest(adapter)  # Only a check after the reading covers a change during it.


def sees_copies(adapter: Adapter) -> bool:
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
