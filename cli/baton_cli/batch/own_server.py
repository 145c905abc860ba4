"""Runs a private `baton serve` for the length of a batch. Its lifeline ends it even if the batch is killed."""

import asyncio
import os
import secrets
import signal
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from baton_api.main import listen
from baton_cli.client import get_json, open_session
from baton_cli.replica import Replica
from baton_cli.serve import TICK_SECONDS
from baton_shared.errors import StartupError
from baton_shared.hosts import host_url
from baton_shared.settings.access import AccessSettings
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.declare import read, settings_of
from baton_shared.settings.links import LinkSettings

STOP_SECONDS = 10.0


@asynccontextmanager
async def own_server(tasks: asyncio.TaskGroup, keys: tuple[str, ...]) -> AsyncIterator[tuple[str, tuple[str, ...]]]:
    """Yields its URL and keys once it is ready. If it cannot go on, it fails `tasks` with the reason."""
    api, keys = read(ApiSettings), keys or (secrets.token_hex(),)
    with listen(api.host, api.port if os.environ.get("BATON_PORT") else 0) as listener:  # finds a port that is free
        host, port = listener.getsockname()[:2]
    url = host_url("http", host, port)
    environment = dict(os.environ) | {setting.variable: "" for setting in settings_of(AccessSettings)}
    environment |= {"BATON_PORT": str(port), "BATON_API_KEY": keys[0]}
    environment.setdefault("BATON_LOG_LEVEL", "warning")  # A line for each request would bury the progress bar.
    with tempfile.TemporaryDirectory(prefix="baton-", ignore_cleanup_errors=True) as folder:
        server = Replica("serve", environment, Path(folder), read(LinkSettings).silence_seconds, quiet=True)
        tending = tasks.create_task(_tend(server))
        try:
            await _until_ready(url, keys)
            yield url, keys
        finally:
            tending.cancel()
            _stop(server)


async def _tend(server: Replica) -> None:
    while True:
        server.tend()
        await asyncio.sleep(TICK_SECONDS)


async def _until_ready(url: str, keys: tuple[str, ...]) -> None:
    async with open_session(keys) as http:
        while True:
            with suppress(StartupError):
                await get_json(http, f"{url}/health")
                return
            await asyncio.sleep(TICK_SECONDS)


def _stop(server: Replica) -> None:
    server.signal(signal.SIGINT)
    deadline = time.monotonic() + STOP_SECONDS
    while server.is_alive and time.monotonic() < deadline:
        time.sleep(TICK_SECONDS / 4)
    server.kill()
