"""Keeps records that outlive an API process: in an SQLite file, or in a Valkey or Redis server."""

from pathlib import Path

from baton_api.store.backend import StoreBackend
from baton_api.store.records import RecordStore
from baton_api.store.sqlite import DEFAULT_MAX_BYTES, SqliteBackend
from baton_shared.errors import StartupError
from baton_shared.settings.store import OFF, StoreSettings

SECONDS_PER_DAY = 86_400


def open_store(settings: StoreSettings) -> RecordStore | None:
    """Nothing is connected to yet, so a store that is down does not hold up the start."""
    place, keep_seconds = settings.response_store or OFF, settings.response_store_days * SECONDS_PER_DAY
    if place.lower() == OFF:
        return None
    backend: StoreBackend
    if "://" not in place:
        max_bytes = settings.response_store_bytes or DEFAULT_MAX_BYTES
        backend = SqliteBackend(Path(place).expanduser().absolute(), keep_seconds, max_bytes)
    elif settings.response_store_bytes:
        raise StartupError("--response-store-bytes is for an SQLite file. Give Valkey or Redis a `maxmemory` instead.")
    else:
        from baton_api.store.valkey import ValkeyBackend  # Its client takes a tenth of a second to import.

        backend = ValkeyBackend(place, keep_seconds)
    return RecordStore(backend)
