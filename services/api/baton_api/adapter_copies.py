"""Keeps a copy of each loaded adapter, so that its name keeps its weights whatever becomes of its folder."""

import logging
import os
import shutil
import time
from collections.abc import Container
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.engine import Adapter
from baton_shared.model.adapter import adapter_digest, adapter_files

log = logging.getLogger(__name__)

GRACE_SECONDS = 600  # for which a copy outlives its last name, since running requests may have to load it again


class AdapterCopies:
    """Each copy is a folder named by its digest: in the registry if there is one, else in a temporary folder.

    All methods but `locate` touch the disk, so an event loop calls them in a thread.
    """

    def __init__(self, registry: str | None) -> None:
        self._registry = registry

    @cached_property
    def _folder(self) -> Path:
        if self._registry:
            return Path(self._registry).absolute() / "copies"
        self._temporary = TemporaryDirectory(prefix="baton-adapters-")
        return Path(self._temporary.name)

    def locate(self, adapter: Adapter) -> Adapter:
        """Tell the engines where its copy would be. One that finds none there checks the original's digest."""
        return replace(adapter, kept_copy=str(self._folder / adapter.digest))

    def make_folder(self) -> None:
        """An engine that can see this folder asks for copies."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)

    def keep(self, adapter: Adapter) -> None:
        """If there is no room for a copy, the adapter is still served for as long as its folder stays as it is."""
        copy = self._folder / adapter.digest
        try:
            if copy.is_dir():
                os.utime(copy)
                return
            with TemporaryDirectory(dir=self._folder, prefix=".draft") as scratch:
                draft, files = Path(scratch, "adapter"), adapter_files(Path(adapter.path))
                draft.mkdir()
                for file in (files.weights, files.config):
                    shutil.copyfile(file, draft / file.name)
                if adapter_digest(adapter_files(draft)) != adapter.digest:
                    raise RequestError(f"{adapter.path} changed while it was being loaded.", param="lora_path")
                draft.rename(copy)
        except (OSError, StartupError) as error:
            if not copy.is_dir():  # Another API replica may have made it meanwhile.
                log.warning("No copy of the adapter %s could be kept, so leave it as it is: %s", adapter.path, error)

    def release(self, adapter: Adapter) -> None:
        """One of its names has gone, which starts its time of grace."""
        with suppress(OSError):
            os.utime(self._folder / adapter.digest)

    def remove_unused(self, digests_in_use: Container[str]) -> None:
        with suppress(OSError):  # Another API replica may be doing the same.
            for copy in list(self._folder.iterdir()):
                if copy.name not in digests_in_use and time.time() - copy.stat().st_mtime >= GRACE_SECONDS:
                    shutil.rmtree(copy)
