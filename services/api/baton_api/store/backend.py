"""What a database must do to hold records. A record is a list of entries, each one line of JSON, that only grows.

An entry is added only at the position that its writer names. So if two API replicas both believe that a record is
theirs, the first to write keeps it and the other finds out. A record is *open* until its last entry, and each write
renews its *lease*. One whose lease has run out has been abandoned, and any replica may go on with it.
"""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

LEASE_SECONDS = 3.0
MAX_LISTED = 4096  # abandoned records


class Append(Struct, gc=False):
    record_id: str
    position: int  # how many entries the record must have; 0 creates it
    entry: bytes  # An empty one only renews the lease.
    is_last: bool


class AppendResult(IntEnum):
    WRITTEN = 0
    CONFLICT = 1  # The record has another length, or is closed or gone.
    FULL = 2  # Only a new record is refused for this, so that those that are open can be finished.


class Record(NamedTuple):
    entries: list[bytes]
    is_open: bool
    abandoned_seconds: float  # since its lease ran out; negative while it holds


class StoreBackend(ABC):
    """The methods raise one of `errors` if the database cannot be used."""

    name: str  # for the log, with no password
    errors: tuple[type[Exception], ...]

    @abstractmethod
    async def append(self, batch: list[Append]) -> list[AppendResult]:
        """Each is judged by itself, after those before it."""

    @abstractmethod
    async def read(self, record_id: str, first: int) -> Record | None:
        """With the entries from position `first` on. None if it does not exist, or has expired."""

    @abstractmethod
    async def delete(self, record_id: str) -> None: ...

    @abstractmethod
    async def sweep(self) -> list[str]:
        """Remove what has expired, and return the ids of the abandoned records."""

    @abstractmethod
    async def close(self) -> None: ...
