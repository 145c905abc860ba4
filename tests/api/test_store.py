"""What SQLite and Valkey must both do for the store."""

import asyncio
import sqlite3
from contextlib import ExitStack, closing

import pytest

from baton_api.store import open_store, sqlite, valkey
from baton_api.store.backend import Append
from baton_api.store.backend import AppendResult as Result
from baton_shared.errors import StartupError
from baton_shared.settings.store import StoreSettings
from tests.support.valkey import Valkey

MAX_BYTES = 4 << 20


@pytest.fixture(params=["sqlite", "valkey"])
async def connect(request, tmp_path):
    """Opens one more connection to the same database."""
    backends = []
    with ExitStack() as cleanup:
        server = cleanup.enter_context(Valkey("--maxmemory", str(MAX_BYTES))) if request.param == "valkey" else None

        def connect(keep_seconds=600):
            if server:
                backends.append(valkey.ValkeyBackend(server.url, keep_seconds))
            else:
                backends.append(sqlite.SqliteBackend(tmp_path / "new" / "store", keep_seconds, MAX_BYTES))
            return backends[-1]

        yield connect
        for backend in backends:
            await backend.close()


async def test_of_two_writers_only_the_first_adds_at_a_position_and_nobody_adds_to_a_closed_record(connect):
    one, other, text = connect(), connect(), '"é🦊\\n"'.encode()
    assert await one.append([Append("a", 0, b"1", False), Append("a", 1, text, False)]) == [Result.WRITTEN] * 2
    stale = [Append("a", 0, b"9", False), Append("a", 1, b"9", False), Append("a", 1, b"", False)]
    assert await other.append([*stale, Append("b", 1, b"9", False)]) == [Result.CONFLICT] * 4
    assert (await other.read("a", 1))[:2] == ([text], True) and (await other.read("a", 2)).entries == []
    ends = [Append("a", 2, b"3", True), Append("a", 2, b"9", True), Append("a", 3, b"9", False)]
    assert await other.append(ends) == [Result.WRITTEN, Result.CONFLICT, Result.CONFLICT]
    assert (await one.read("a", 0))[:2] == ([b"1", text, b"3"], False)
    await other.delete("a")
    assert await one.read("a", 0) is await one.read("b", 0) is None


async def test_a_record_is_abandoned_when_its_lease_runs_out_and_gone_when_its_time_does(connect, monkeypatch):
    monkeypatch.setattr(sqlite, "LEASE_SECONDS", -1)
    monkeypatch.setattr(valkey, "APPEND", valkey.APPEND.replace(f"+ {valkey.LEASE_SECONDS}", "- 1"))
    careless, brief = connect(), connect(keep_seconds=0.001)
    await careless.append([Append("open", 0, b"1", False), Append("closed", 0, b"1", True)])
    await brief.append([Append("expired", 0, b"1", False)])
    monkeypatch.undo()
    await asyncio.sleep(0.01)
    backend = connect()
    assert await backend.read("expired", 0) is None
    assert await backend.sweep() == ["open"] and (await backend.read("open", 0)).abandoned_seconds > 0
    assert await backend.append([Append("open", 1, b"", False)]) == [Result.WRITTEN]
    record = await backend.read("open", 0)
    assert record.entries == [b"1"] and record.abandoned_seconds < 0 and await backend.sweep() == []


async def test_a_full_store_refuses_new_records_loses_none_and_lets_open_ones_end(connect):
    backend, large, count = connect(), b"1" * (200 << 10), 0
    await backend.append([Append("open", 0, b"1", False)])
    while await backend.append([Append(str(count), 0, large, True)]) == [Result.WRITTEN]:
        count += 1
        assert count * len(large) <= MAX_BYTES
    batch = [Append("new", 0, large, True), Append("open", 1, large, True)]
    assert await backend.append(batch) == [Result.FULL, Result.WRITTEN]
    for number in range(count):
        assert (await backend.read(str(number), 0)).entries == [large]
        await backend.delete(str(number))
    assert count and await backend.append([Append("new", 0, large, True)]) == [Result.WRITTEN]


async def test_sqlites_files_are_the_users_alone_and_a_newer_format_is_left_as_it_is(tmp_path):
    path = tmp_path / "new" / "store"
    backend, older = sqlite.SqliteBackend(path, 600, MAX_BYTES), sqlite.SqliteBackend(path, 600, MAX_BYTES)
    await backend.append([Append("a", 0, b"1", True)])
    assert [each.stat().st_mode & 0o077 for each in (path.parent, *path.parent.iterdir())] == [0] * 4
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(sqlite3.Error, match="it has format 2"):
        await older.sweep()
    await asyncio.gather(backend.close(), older.close())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (StoreSettings("postgres://user:hunter2@db"), "redis://HOST"),
        (StoreSettings("redis://:hunter2@db:port"), "redis://HOST"),
        (StoreSettings("redis://db", response_store_bytes=1 << 20), "maxmemory"),
    ],
)
def test_a_wrong_setting_is_refused_without_its_password(settings, words):
    with pytest.raises(StartupError, match=words) as refusal:
        open_store(settings)
    assert "hunter2" not in str(refusal.value)
