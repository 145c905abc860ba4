"""Records in an SQLite file, which the API processes of one host may share.

A thread does the work. It gives up the GIL for every statement and every row, and may then wait milliseconds to get it
back from a busy event loop. So each call is a few statements that return one row, however large its batch.
"""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton_api.store.backend import LEASE_SECONDS, MAX_LISTED, Append, AppendResult, Record, StoreBackend

Value = TypeVar("Value")

DEFAULT_MAX_BYTES = 4 << 30
FORMAT_VERSION = 1
BUSY_SECONDS = 2.0  # the longest wait for another process's write
EXPIRED_PER_SWEEP = 2000
# With WAL and NORMAL, a commit survives any death of a process, and a power cut loses at most the last commits.
SETTINGS = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA journal_size_limit = {64 << 20};
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
"""
# `lease_until` is NULL once the record is closed.
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS records (
    id TEXT PRIMARY KEY, length INTEGER, expires_at REAL, lease_until REAL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires_at);
CREATE INDEX IF NOT EXISTS by_lease ON records (lease_until) WHERE lease_until IS NOT NULL;
CREATE TABLE IF NOT EXISTS entries (id TEXT REFERENCES records ON DELETE CASCADE, position INTEGER, entry BLOB);
CREATE UNIQUE INDEX IF NOT EXISTS by_record ON entries (id, position);
PRAGMA user_version = {FORMAT_VERSION};
"""
CLOSED = -1  # in place of a record's length
LENGTHS_AND_SIZE = f"""
SELECT
    (SELECT json_group_object(id, iif(lease_until IS NULL, {CLOSED}, length)) FROM records
     WHERE id IN (SELECT value FROM json_each(?))),
    (SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size)
"""
READ = """
SELECT lease_until, (
    SELECT CAST(group_concat(entry, char(10)) AS BLOB)
    FROM (SELECT entry FROM entries WHERE id = :id AND position >= :first ORDER BY position)
) FROM records WHERE id = :id AND expires_at > :now
"""


class SqliteBackend(StoreBackend):
    errors = (sqlite3.Error, OSError)

    def __init__(self, path: Path, keep_seconds: float, max_bytes: int) -> None:
        self.name = str(path)
        self._path = path
        self._keep_seconds = keep_seconds
        self._max_bytes = max_bytes
        self._thread = ThreadPoolExecutor(1, "store")
        self._database: sqlite3.Connection | None = None

    async def append(self, batch: list[Append]) -> list[AppendResult]:
        return await self._in_thread(lambda database: self._append(database, batch))

    async def read(self, record_id: str, first: int) -> Record | None:
        values = {"id": record_id, "first": first, "now": time.time()}
        if (row := await self._in_thread(lambda database: database.execute(READ, values).fetchone())) is None:
            return None
        lease_until, lines = row
        entries = lines.split(b"\n") if lines else []
        return Record(entries, False, 0.0) if lease_until is None else Record(entries, True, time.time() - lease_until)

    async def delete(self, record_id: str) -> None:
        await self._in_thread(lambda database: database.execute("DELETE FROM records WHERE id = ?", [record_id]))

    async def sweep(self) -> list[str]:
        return await self._in_thread(self._sweep)

    async def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    def _append(self, database: sqlite3.Connection, batch: list[Append]) -> list[AppendResult]:
        database.execute("BEGIN IMMEDIATE")
        ids, now = msgspec.json.encode([each.record_id for each in batch]).decode(), time.time()
        found, size = database.execute(LENGTHS_AND_SIZE, [ids]).fetchone()
        lengths = msgspec.json.decode(found)
        results, records, entries = [], [], []
        for each in batch:
            if lengths.get(each.record_id, 0) != each.position:
                results.append(AppendResult.CONFLICT)
            elif each.position == 0 and size + len(each.entry) > self._max_bytes:
                results.append(AppendResult.FULL)
            else:
                results.append(AppendResult.WRITTEN)
                length = each.position + 1 if each.entry else each.position
                lengths[each.record_id], size = CLOSED if each.is_last else length, size + len(each.entry)
                lease_until = None if each.is_last else now + LEASE_SECONDS
                records.append((each.record_id, length, now + self._keep_seconds, lease_until))
                if each.entry:
                    entries.append((each.record_id, each.position, each.entry))
        update = "ON CONFLICT (id) DO UPDATE SET length = excluded.length, lease_until = excluded.lease_until"
        _insert(database, "records", records, update)
        _insert(database, "entries", entries)
        database.execute("COMMIT")
        return results

    def _sweep(self, database: sqlite3.Connection) -> list[str]:
        now = time.time()
        expired = f"SELECT id FROM records WHERE expires_at <= ? LIMIT {EXPIRED_PER_SWEEP}"
        database.execute(f"DELETE FROM records WHERE id IN ({expired})", [now])
        abandoned = f"SELECT id FROM records WHERE lease_until < ? ORDER BY lease_until LIMIT {MAX_LISTED}"
        (ids,) = database.execute(f"SELECT json_group_array(id) FROM ({abandoned})", [now]).fetchone()
        return msgspec.json.decode(ids, type=list[str])

    async def _in_thread(self, work: Callable[[sqlite3.Connection], Value]) -> Value:
        def run() -> Value:
            try:
                return work(self._database or self._connect())
            except sqlite3.Error:
                self._disconnect()  # This undoes an open transaction, and the next call starts afresh.
                raise

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    def _connect(self) -> sqlite3.Connection:
        """SQLite gives the files that it makes beside this one the same permissions."""
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        database = self._database = sqlite3.connect(self._path, BUSY_SECONDS, isolation_level=None)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"it has format {version}, and this Baton reads format {FORMAT_VERSION}")
        database.executescript(SETTINGS if version else SETTINGS + SCHEMA)
        return database

    def _disconnect(self) -> None:
        database, self._database = self._database, None
        if database:
            database.close()


def _insert(database: sqlite3.Connection, table: str, rows: Sequence[tuple[Any, ...]], on_conflict: str = "") -> None:
    if rows:
        values = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(rows))
        database.execute(f"INSERT INTO {table} VALUES {values} {on_conflict}", list(chain.from_iterable(rows)))
