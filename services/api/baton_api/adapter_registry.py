"""Remembers the adapters that were loaded at run time: in memory, or in a folder that API replicas share."""

import errno
import logging
import os
import time
import uuid
from hashlib import sha256
from pathlib import Path

import msgspec

from baton_shared.errors import StartupError
from baton_shared.messages.engine import Adapter
from baton_shared.messages.preprocess import ChatTemplates

log = logging.getLogger(__name__)

NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)  # what SMB shares and mounted buckets say


class Entry(msgspec.Struct):
    """The content of one file of the folder."""

    name: str
    path: str
    digest: str = ""
    loaded_at: float = 0.0
    chat_templates: ChatTemplates | None = None

    @property
    def adapter(self) -> Adapter:
        return Adapter(self.path, self.digest, self.chat_templates)


class MemoryRegistry:
    def __init__(self) -> None:
        self._adapters: dict[str, Adapter] = {}

    def find(self, name: str) -> Adapter | None:
        return self._adapters.get(name)

    def list_all(self) -> dict[str, Adapter]:
        """In the order of loading."""
        return dict(self._adapters)

    def count(self) -> int:
        return len(self._adapters)

    def add(self, name: str, adapter: Adapter, replace: bool) -> bool:
        """False if the name is taken, and was not to be replaced."""
        if name in self._adapters and not replace:
            return False
        self._adapters[name] = adapter
        return True

    def remove(self, name: str) -> bool:
        return self._adapters.pop(name, None) is not None


class FolderRegistry:
    """The same, with one small file for each adapter. It is read at each use, so replicas never disagree."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logged_as_damaged: set[Path] = set()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--lora-registry: cannot use {folder} as a folder ({error.strerror}).") from None

    def find(self, name: str) -> Adapter | None:
        entry = self._read(self._file(name))
        return entry.adapter if entry else None

    def list_all(self) -> dict[str, Adapter]:
        entries = filter(None, map(self._read, self._folder.glob("*.json")))
        in_order = sorted(entries, key=lambda entry: (entry.loaded_at, entry.name))
        return {entry.name: entry.adapter for entry in in_order}

    def count(self) -> int:
        return sum(1 for _ in self._folder.glob("*.json"))

    def add(self, name: str, adapter: Adapter, replace: bool) -> bool:
        """The entry is written under another name first, so that no reader sees half of it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        file, draft = self._file(name), self._folder / f".{uuid.uuid4().hex}.draft"
        entry = Entry(name, adapter.path, adapter.digest, time.time(), adapter.chat_templates)
        try:
            with draft.open("wb") as output:
                output.write(msgspec.json.encode(entry))
                output.flush()
                os.fsync(output.fileno())
            if not replace and _link(draft, file):
                return True
            if not replace and self._read(file):
                return False
            draft.replace(file)
            return True
        finally:
            draft.unlink(missing_ok=True)

    def remove(self, name: str) -> bool:
        try:
            self._file(name).unlink()
        except FileNotFoundError:
            return False
        return True

    def _file(self, name: str) -> Path:
        """A client's words never make a path."""
        return self._folder / f"{sha256(name.encode()).hexdigest()[:32]}.json"

    def _read(self, file: Path) -> Entry | None:
        try:
            return msgspec.json.decode(file.read_bytes(), type=Entry)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if file not in self._logged_as_damaged:
                self._logged_as_damaged.add(file)
                log.warning("--lora-registry: %s is damaged (%s). Load its adapter again.", file, error)
            return None


def _link(draft: Path, file: Path) -> bool:
    """A hard link never replaces a file, so of two replicas that load one name at once, only one succeeds."""
    try:
        os.link(draft, file)
    except OSError as error:
        if error.errno not in (errno.EEXIST, *NO_HARD_LINKS):
            raise
        return False
    return True
