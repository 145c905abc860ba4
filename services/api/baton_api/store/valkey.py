"""Records in a Valkey server, or in Redis 7 or later, which every API replica shares.

A record is a list that expires, and the open ones are in a sorted set by the end of their lease. Each call is a script,
so it is atomic and goes by the server's clock.
"""

from itertools import repeat

import msgspec
from redis.asyncio import Redis
from redis.commands.core import AsyncScript
from redis.exceptions import OutOfMemoryError, RedisError

from baton_api.store.backend import LEASE_SECONDS, MAX_LISTED, Append, AppendResult, Record, StoreBackend
from baton_shared.errors import StartupError

PREFIX = "baton:1:"  # with the version of this layout
LEASES = f"{PREFIX}leases"
# A server that is at its `maxmemory` refuses a script that lacks this flag.
EVEN_IF_FULL = "#!lua flags=allow-oom\n"
ONLY_WITH_ROOM = "#!lua\n"
NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"
APPEND = f"""
local results = {{}}
for index, append in ipairs(cmsgpack.unpack(ARGV[1])) do
    local key, id, position, entry, is_last = KEYS[index + 1], unpack(append)
    if redis.call('LLEN', key) == position and (position == 0 or redis.call('ZSCORE', KEYS[1], id)) then
        if entry ~= '' then redis.call('RPUSH', key, entry) end
        if position == 0 then redis.call('PEXPIRE', key, ARGV[2]) end
        if is_last then redis.call('ZREM', KEYS[1], id) else redis.call('ZADD', KEYS[1], now + {LEASE_SECONDS}, id) end
        results[index] = {AppendResult.WRITTEN:d}
    else
        results[index] = {AppendResult.CONFLICT:d}
    end
end
return results
"""
READ = """
if redis.call('EXISTS', KEYS[2]) == 0 then return {} end
local lease_until = redis.call('ZSCORE', KEYS[1], ARGV[1])
return {redis.call('LRANGE', KEYS[2], ARGV[2], -1), lease_until and tostring(now - lease_until) or ''}
"""
DELETE = "redis.call('DEL', KEYS[2]); redis.call('ZREM', KEYS[1], ARGV[1])"
SWEEP = f"""
local abandoned = {{}}
for _, id in ipairs(redis.call('ZRANGE', KEYS[1], '-inf', now, 'BYSCORE', 'LIMIT', 0, {MAX_LISTED})) do
    if redis.call('EXISTS', '{PREFIX}' .. id) == 1 then
        table.insert(abandoned, id)
    else
        redis.call('ZREM', KEYS[1], id)
    end
end
return abandoned
"""
MAX_CONNECTIONS = 10_000  # Admission bounds the requests that use one at a time.


class ValkeyBackend(StoreBackend):
    errors = (RedisError, OSError)

    def __init__(self, url: str, keep_seconds: float) -> None:
        try:
            self._client = Redis.from_url(url, max_connections=MAX_CONNECTIONS)
        except ValueError:  # Its message may quote the password.
            raise StartupError("--response-store must be a file, off, or a URL such as redis://HOST:6379.") from None
        place = self._client.connection_pool.connection_kwargs
        self.name = place.get("path") or f"{place.get('host')}:{place.get('port', 6379)}"
        self._keep_milliseconds = round(1000 * keep_seconds)
        self._create = self._client.register_script(ONLY_WITH_ROOM + NOW + APPEND)
        self._extend, self._read, self._delete, self._sweep = (
            self._client.register_script(EVEN_IF_FULL + NOW + script) for script in (APPEND, READ, DELETE, SWEEP)
        )

    async def append(self, batch: list[Append]) -> list[AppendResult]:
        new = [each for each in batch if each.position == 0]
        try:
            created = iter(await self._append(self._create, new))
        except OutOfMemoryError:
            created = repeat(AppendResult.FULL)
        extended = iter(await self._append(self._extend, [each for each in batch if each.position > 0]))
        return [next(extended if each.position > 0 else created) for each in batch]

    async def read(self, record_id: str, first: int) -> Record | None:
        if not (found := await self._read([LEASES, PREFIX + record_id], [record_id, first])):
            return None
        entries, abandoned_seconds = found
        return Record(entries, bool(abandoned_seconds), float(abandoned_seconds or 0))

    async def delete(self, record_id: str) -> None:
        await self._delete([LEASES, PREFIX + record_id], [record_id])

    async def sweep(self) -> list[str]:
        return [record_id.decode() for record_id in await self._sweep([LEASES])]

    async def close(self) -> None:
        await self._client.aclose()

    async def _append(self, script: AsyncScript, batch: list[Append]) -> list[AppendResult]:
        if not batch:
            return []
        # Lua's decoder of msgpack has no type for bytes.
        rows = [(each.record_id, each.position, each.entry.decode(), each.is_last) for each in batch]
        keys = [LEASES, *(PREFIX + each.record_id for each in batch)]
        return list(map(AppendResult, await script(keys, [msgspec.msgpack.encode(rows), self._keep_milliseconds])))
