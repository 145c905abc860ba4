"""Runs a server's processes: it holds their port, keeps them running, replaces them all, and stops them in order."""

import asyncio
import logging
import signal
import socket
import subprocess
from collections.abc import Callable
from typing import Self

from baton_cli.model_host import ModelHost
from baton_cli.private_folder import PrivateFolder
from baton_cli.process_group import GroupContext, until_first_ends
from baton_cli.process_set import ProcessSet
from baton_cli.server_settings import ServerSettings
from baton_shared import listening
from baton_shared.engine_orders import EngineOrders
from baton_shared.errors import StartupError
from baton_shared.settings.access import AccessSettings
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.catalog import CatalogSettings, LoadingSettings
from baton_shared.settings.links import LinkSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings

log = logging.getLogger(__name__)


class Supervisor:
    """Use it as `async with Supervisor() as supervisor`. Leaving the block kills whatever still runs.

    If this process is killed, the services notice that their lifelines have closed, and exit.
    """

    _current: ProcessSet

    def __init__(self, *, quiet: bool = False) -> None:
        """`quiet` discards what the services print on standard output, which is the API's ready line."""
        self._wanted = asyncio.Event()  # set when there is something for `wait` to do
        self._context = GroupContext(PrivateFolder(), subprocess.DEVNULL if quiet else None, self._wanted.set)
        self._listeners: dict[object, socket.socket] = {}  # by address; connections wait there while no API accepts
        self._sets: set[ProcessSet] = set()  # all that may have processes
        self._retiring: set[asyncio.Task[None]] = set()
        self._read_settings: Callable[[], ServerSettings] | None = None  # for the next reload
        self._last_change: dict[str, str] = {}

    async def __aenter__(self) -> Self:
        self._keeping = asyncio.create_task(self._context.folder.keep())
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in (self._keeping, *self._retiring):
            task.cancel()
        self._close_listeners()
        try:
            await asyncio.gather(*(each.kill() for each in self._sets))
        finally:
            self._context.folder.close()

    async def start(self, settings: ServerSettings) -> None:
        """Download the models if need be, and return once every service is ready. Raises `StartupError`."""
        self._current = self._new_set(settings)
        await self._current.prepare(None)
        if settings[ParallelSettings].node_rank:
            await self._current.start_engine_alone()
        else:
            await self._current.start(self._listener(settings), standby="")

    def reload(self, read_settings: Callable[[], ServerSettings]) -> None:
        """Have `wait` replace every process, once any earlier reload is over."""
        self._read_settings = read_settings
        self._wanted.set()

    async def wait(self) -> None:
        """Keep the server running, until it is stopped. Raises `StartupError` if it cannot go on."""
        while True:
            ended, wanted = asyncio.create_task(self._current.group.wait()), asyncio.create_task(self._wanted.wait())
            try:
                await until_first_ends([ended, wanted, self._keeping])
                if ended.done():
                    return
            finally:
                ended.cancel()
                wanted.cancel()
            self._wanted.clear()
            read_settings, self._read_settings = self._read_settings, None
            await (self._replace(read_settings) if read_settings else self._replace_if_files_changed())

    async def stop(self, *, drain: bool = False) -> None:
        """With `drain`, the requests in flight get --shutdown-grace to finish."""
        self._close_listeners()
        number = signal.SIGTERM if drain else signal.SIGINT
        await asyncio.gather(
            *(
                each.group.stop(number, each.settings[LinkSettings].shutdown_grace if drain else 0)
                for each in self._sets
            )
        )

    async def _replace_if_files_changed(self) -> None:
        """An API refuses a worker that has read other files than it has, so one new process makes all new."""
        settings, can_serve = self._current.settings, self._current.can_serve
        changed = await self._current.changed_files()
        if not changed or (can_serve and changed == self._last_change):
            return
        log.warning("The files of %s have changed, so every process is replaced", ", ".join(changed))
        self._last_change = changed
        await (self._replace(lambda: settings) if can_serve else self._replace_in_turn(settings))

    async def _replace(self, read_settings: Callable[[], ServerSettings]) -> None:
        """The old processes take the connections until the new ones have shown that they start."""
        log.info("Reloading")
        old, new = self._current, None
        try:
            settings = read_settings()
            _check_reload(old.settings, settings)
            _check_no_training(old)
            new = self._new_set(settings)
            await new.prepare(old)
            side_by_side = await new.fits_twice()
            await new.start(self._listener(settings), standby="wait" if side_by_side else "check")
            new.require_no_worse_than(old)
            _check_no_training(old)  # The old API has gone on taking a trainer's calls.
        except Exception as error:
            _log_failure(error)
            if new:
                await self._kill(new)
            self._close_listeners(keep=old.settings)
            return
        if side_by_side:
            self._retire(old)
            self._switch_to(new)
        else:
            log.info("Two sets of engines do not fit in memory, so new requests wait until the new set is ready")
            await self._kill(new)
            await self._replace_in_turn(new.settings)

    async def _replace_in_turn(self, settings: ServerSettings) -> None:
        """Nobody accepts connections meanwhile, so they wait for whichever set comes up."""
        old = self._current
        self._retire(old)
        await asyncio.wait(self._retiring)
        try:
            await self._start_after(old, settings)
        except StartupError as error:
            _log_failure(error)
            await self._start_after(old, old.settings, is_last_resort=True)

    async def _start_after(self, old: ProcessSet, settings: ServerSettings, is_last_resort: bool = False) -> None:
        new = self._new_set(settings)
        try:
            await new.prepare(old)
            await new.start(self._listener(settings), standby="wait")
            if not is_last_resort:
                new.require_no_worse_than(old)
        except StartupError:
            await self._kill(new)
            raise
        self._switch_to(new)

    def _switch_to(self, new: ProcessSet) -> None:
        new.group.replicas[0].send_signal(listening.ACCEPT_SIGNAL)
        self._current = new
        self._close_listeners(keep=new.settings)
        log.info("The new processes take the requests")

    def _retire(self, old: ProcessSet) -> None:
        """It takes no more connections, and has as long as its streams need."""

        async def finish() -> None:
            await old.group.stop(listening.RETIRE_SIGNAL, seconds=None)
            await self._kill(old)
            log.info("The old processes have ended")

        old.group.replicas[0].stop(listening.RETIRE_SIGNAL)  # at once, before its listener may be closed
        self._retiring.add(task := asyncio.create_task(finish()))
        task.add_done_callback(self._retiring.discard)

    def _new_set(self, settings: ServerSettings) -> ProcessSet:
        loading = settings[LoadingSettings]
        is_on_demand = settings[CatalogSettings].models or loading.keep_alive or loading.allow_pull
        new = (ProcessSet if settings[ModelSettings].model and not is_on_demand else ModelHost)(settings, self._context)
        self._sets.add(new)
        return new

    async def _kill(self, processes: ProcessSet) -> None:
        await processes.kill()
        self._sets.discard(processes)

    def _listener(self, settings: ServerSettings) -> socket.socket:
        if (address := _address(settings)) not in self._listeners:
            self._listeners[address] = listening.open_listener(settings[ApiSettings])
        return self._listeners[address]

    def _close_listeners(self, keep: ServerSettings | None = None) -> None:
        for address in list(self._listeners):
            if keep is None or address != _address(keep):
                self._listeners.pop(address).close()


def _check_reload(old: ServerSettings, new: ServerSettings) -> None:
    if max(old[ParallelSettings].nnodes, new[ParallelSettings].nnodes) > 1:
        raise StartupError("With --nnodes, restart the server on every host instead.")
    had_keys, has_keys = (each[AccessSettings].api_key or each[AccessSettings].keys_file for each in (old, new))
    if had_keys and not has_keys:  # A file that was cut short must not open the server to everyone.
        raise StartupError("The new settings have no API key. To serve without one, restart the server.")


def _check_no_training(processes: ProcessSet) -> None:
    order = EngineOrders(processes.group.folder).read()
    if order.weights:
        raise StartupError("It would lose the weights that a trainer has sent. To go back to those on disk, restart.")
    if order.is_asleep:
        raise StartupError("It would wake the engines, whose memory a trainer may be using. Call /wake_up first.")


def _address(settings: ServerSettings) -> object:
    api = settings[ApiSettings]
    return api.uds or (api.host, api.port)


def _log_failure(error: Exception) -> None:
    log.error("The reload failed, so the old settings stay. %s", error, exc_info=not isinstance(error, StartupError))
