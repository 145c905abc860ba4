"""`baton serve`: runs the services of one model or several under a supervisor, which signals reload and stop."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton_cli.command_line import CommandLine
from baton_cli.server_settings import ServerSettings
from baton_cli.supervisor import Supervisor
from baton_shared.settings.store import StoreSettings

log = logging.getLogger(__name__)


def run() -> None:
    asyncio.run(_serve(CommandLine.recall()))


async def _serve(command_line: CommandLine) -> None:
    async with Supervisor() as supervisor:
        signals = _listen_for_signals(lambda: supervisor.reload(lambda: _read_settings(command_line.read_again())))
        number = await _until_signal(supervisor.start(_read_settings(os.environ)), signals)
        if number is None:
            number = await _until_signal(supervisor.wait(), signals)
        drain = number != signal.SIGINT
        log.info("Finishing the requests in flight" if drain else "Stopping")
        await _until_signal(supervisor.stop(drain=drain), signals)  # A second signal cuts the wait short.


def _read_settings(environment: Mapping[str, str]) -> ServerSettings:
    settings = ServerSettings.read(environment)
    store, state = settings[StoreSettings], Path(environment.get("XDG_STATE_HOME") or "~/.local/state")
    return settings.replace(replace(store, response_store=store.response_store or f"{state}/baton/responses.sqlite"))


def _listen_for_signals(reload: Callable[[], None]) -> asyncio.Queue[int]:
    """Returns the signals that stop the server. SIGHUP is one only if it comes from a terminal that has closed."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    had_terminal, is_under_nohup = _has_terminal(), signal.getsignal(signal.SIGHUP) == signal.SIG_IGN

    def on_hangup() -> None:
        if _has_terminal() == had_terminal or is_under_nohup:
            reload()
        else:
            signals.put_nowait(signal.SIGHUP)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, on_hangup)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, signals.put_nowait, number)
    return signals


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


async def _until_signal(work: Coroutine[Any, Any, None], signals: asyncio.Queue[int]) -> int | None:
    """Run `work` to its end, or cancel it when a signal comes. Returns that signal."""
    working, received = asyncio.create_task(work), asyncio.create_task(signals.get())
    await asyncio.wait([working, received], return_when=asyncio.FIRST_COMPLETED)
    if received.done():
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)
        return received.result()
    received.cancel()
    working.result()
    return None
