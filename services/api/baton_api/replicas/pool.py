"""All replicas of one service, and calls to them that outlive a worker's death."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from baton_api.replicas.discovery import Resolver, follow, resolve
from baton_api.replicas.replica import Replica
from baton_api.replicas.retries import RetryState, WorkerLost
from baton_shared.errors import RequestError
from baton_shared.links.security import find_cluster_key
from baton_shared.links.sockets import tcp_host_and_port
from baton_shared.messages.session import Message, Service
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.links import LinkSettings

log = logging.getLogger(__name__)


class Call:
    """Work that has one answer."""

    def __init__(self) -> None:
        self.answer: asyncio.Future[tuple[Any, list[bytes]]] = asyncio.get_running_loop().create_future()

    def deliver(self, message: Any, frames: list[bytes]) -> None:
        if not self.answer.done():
            self.answer.set_result((message, frames))

    def fail(self, error: WorkerLost | RequestError) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


class Pool:
    service: Service
    inbound: Any  # the union of the messages that the service sends

    def __init__(
        self, addresses: Sequence[str], model: ModelFolder, links: LinkSettings, failover_timeout: float
    ) -> None:
        self.model = model
        self.links = links
        self.log_name: str | None = None  # of its model, if the server has others
        self.other_models: set[str] = set()
        self.replicas: dict[str, Replica] = {}  # by address
        self.ready: list[Replica] = []
        self.restarts = self.losses = self.resumes = 0
        # A malformed address or key must fail here, at start-up, and not later in a background task.
        for address in addresses:
            tcp_host_and_port(address)
        find_cluster_key(links)
        self._resolved: dict[str, set[str]] = {address: set() for address in addresses}  # what DNS last gave
        self._failover_timeout = failover_timeout
        self._available = asyncio.Event()  # set while some replica is ready, and once closed
        self._closed: RequestError | None = None

    @property
    def ready_count(self) -> int:
        return len(self.ready)

    @property
    def own_replicas(self) -> list[Replica]:
        """Without those that have turned out to serve another of the server's models."""
        return [replica for replica in self.replicas.values() if not replica.serves_other_model]

    def attach(self, addresses: Sequence[str]) -> None:
        """Use the local workers of a model that has just been loaded."""
        self._closed = None
        self._available.clear()
        self._resolved = {address: set() for address in addresses}
        for address in addresses:
            self._on_found(address, {address})

    def detach(self, error: RequestError) -> None:
        """Forget every worker, without counting it as lost. Until `attach`, all work fails with `error`."""
        for replica in list(self.replicas.values()):
            was_up = replica.state != "down"
            replica.close(error)
            if was_up:
                self.on_state_change(replica)
            self._forget(self.replicas.pop(replica.address))
        self.close(error)

    async def watch(self, resolver: Resolver = resolve) -> None:
        """Find replicas as they come and go, and give up the ones that stall, until cancelled."""
        finders = (follow(address, resolver, partial(self._on_found, address)) for address in self._resolved)
        await asyncio.gather(*finders, self._check_progress())

    def close(self, error: RequestError) -> None:
        """End all work, present and future, with `error`."""
        self._closed, self.ready = error, []
        self._available.set()
        for replica in self.replicas.values():
            replica.close(error)

    async def until_ready(self, retries: RetryState | None = None) -> None:
        """With `retries`, the wait counts towards `--failover-timeout`."""
        while not self.ready:
            if self._closed:
                raise RequestError(self._closed.message, status=self._closed.status, code=self._closed.code)
            if retries is None:
                await self._available.wait()
                continue
            if retries.waited >= self._failover_timeout:
                raise RequestError(
                    f"No {self.service} worker was ready within {self._failover_timeout:g} s (--failover-timeout)."
                    " GET /status shows the state of each.",
                    status=503,
                    code="no_worker",
                )
            since = time.monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._failover_timeout - retries.waited):
                    await self._available.wait()
            retries.waited += time.monotonic() - since

    def note_loss(self, retries: RetryState, lost: WorkerLost) -> None:
        """Raises if the work is not to be tried again."""
        retries.note_loss(lost, self.service)
        self.resumes += 1

    def least_busy(self) -> Replica:
        return min(self.ready, key=lambda replica: len(replica.work))

    async def call(
        self, message: Callable[[int, bool], Message], retries: RetryState | None = None
    ) -> tuple[Any, list[bytes]]:
        """Send `message(id, isolate)` to one replica after another, until one answers. `retries` keeps the history."""
        retries = retries or RetryState()
        while True:
            await self.until_ready(retries)
            replica, call = self.least_busy(), Call()
            call_id = replica.add(call)
            retries.note_sent(replica.name)
            try:
                replica.send(message(call_id, retries.isolate))
                return await call.answer
            except WorkerLost as lost:
                self.note_loss(retries, lost)
            finally:
                replica.cancel(call_id)

    def describe(self, replica: Replica) -> dict[str, Any]:
        """The replica's entry in /status."""
        return {
            "service": self.service,
            "state": replica.state,
            "host": replica.hello.host if replica.hello else None,
            "pid": replica.hello.pid if replica.hello else None,
            "version": replica.hello.version if replica.hello else None,
            "name": replica.name,
            "address": replica.address,
            "restarts": replica.restarts,
            "pending": replica.report.pending if replica.report else 0,
            "problem": replica.problem,
            "settings": replica.profile.settings if replica.profile else {},
        }

    def on_message(self, replica: Replica, message: Any, frames: list[bytes]) -> None:
        if work := replica.work.pop(message.id, None):
            work.deliver(message, frames)

    def on_state_change(self, replica: Replica) -> None:
        if replica.state == "ready":
            self._warn_if_settings_differ(replica)
        self.ready = [each for each in self.replicas.values() if each.state == "ready"]
        if self.ready:
            self._available.set()
        else:
            self._available.clear()

    def _warn_if_settings_differ(self, replica: Replica) -> None:
        """Refusing it would stall a rolling update that changes a setting."""
        for other in self.ready:
            if replica.profile and other.profile and replica.profile.settings != other.profile.settings:
                own, others = replica.profile.settings, other.profile.settings
                differences = ", ".join(
                    f"{flag} ({own.get(flag)} against {others.get(flag)})"
                    for flag in own | others
                    if own.get(flag) != others.get(flag)
                )
                log.warning(
                    "%s differs from %s in %s, so a request's answer depends on which of them gets it."
                    " Unless an update is under way, start them with the same flags.",
                    replica,
                    other,
                    differences,
                )
                return

    async def _check_progress(self) -> NoReturn:
        tick = min(1.0, self.links.stall_timeout / 4)
        while True:
            await asyncio.sleep(tick)
            for replica in self.replicas.values():
                replica.check_progress(tick)

    def _on_found(self, address: str, found: set[str]) -> None:
        if self._closed:
            return
        self._resolved[address] = found
        for new in sorted(found - self.replicas.keys()):
            name = new.removeprefix("tcp://") if new.startswith("tcp://") else str(list(self._resolved).index(address))
            self.replicas[new] = Replica(self, new, name)
        # A replica that DNS no longer lists is used for as long as its session lives.
        for gone in self.replicas.keys() - set().union(*self._resolved.values()):
            if self.replicas[gone].state == "down":
                self._forget(self.replicas.pop(gone))

    def _forget(self, replica: Replica) -> None:
        replica.close()
