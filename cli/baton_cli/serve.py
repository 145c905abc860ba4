"""`baton serve`: runs the services of one model or several under a supervisor until a signal stops them."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from typing import Any

from baton_cli.model_host import API_NAME, ModelHost
from baton_cli.supervisor import ServerSettings, Supervisor
from baton_shared.settings.catalog import CatalogSettings, LoadingSettings
from baton_shared.settings.model import ModelSettings

log = logging.getLogger(__name__)


def run() -> None:
    asyncio.run(_serve(ServerSettings.read()))


async def _serve(settings: ServerSettings) -> None:
    signals, model = _listen_for_signals(), settings[ModelSettings].model
    loading = settings[LoadingSettings]
    async with Supervisor() as supervisor:
        if model and not (settings[CatalogSettings].models or loading.keep_alive or loading.allow_pull):
            starting = supervisor.start(settings)
        else:
            model, starting = API_NAME, ModelHost(supervisor, settings).start()
        number = await _until_signal(starting, signals)
        if number is None:
            number = await _until_signal(supervisor.wait(model), signals)
        drain = number != signal.SIGINT
        log.info("Finishing the requests in flight" if drain else "Stopping")
        await _until_signal(supervisor.stop(model, drain=drain), signals)  # A second signal cuts the wait short.


def _listen_for_signals() -> asyncio.Queue[int]:
    signals: asyncio.Queue[int] = asyncio.Queue()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it must stay ignored.
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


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
