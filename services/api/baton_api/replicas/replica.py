"""One worker's address: its current session, the work that it holds, and what is known of its health."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from typing import Any, Protocol

import zmq

from baton_api.replicas.retries import WorkerLost
from baton_shared.errors import RequestError
from baton_shared.links.connection import REFUSED, Connection
from baton_shared.messages.session import (
    PROTOCOL_VERSION,
    Cancel,
    Failure,
    GiveUp,
    Hello,
    Isolating,
    Message,
    Profile,
    Report,
    Service,
    State,
    WeightsVersion,
)
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.links import LinkSettings

log = logging.getLogger(__name__)

LOCAL_RETRY_SECONDS = 0.1
REMOTE_RETRY_SECONDS = 0.5
REFUSED_RETRY_SECONDS = 2.0
OTHER_MODEL_RETRY_SECONDS = 5.0  # Its address may pass to a worker of this model.
GIVE_UP_LINGER_MS = 1000


class Work(Protocol):
    """Something that waits for a worker."""

    def deliver(self, message: Any, frames: list[bytes]) -> None: ...

    def fail(self, error: WorkerLost | RequestError) -> None: ...


class Owner(Protocol):
    """A pool, as its replicas see it."""

    service: Service
    inbound: Any
    model: ModelFolder
    links: LinkSettings
    log_name: str | None
    other_models: set[str]
    restarts: int
    losses: int

    def on_message(self, replica: "Replica", message: Any, frames: list[bytes]) -> None: ...

    def on_state_change(self, replica: "Replica") -> None: ...


class Replica:
    """Opens one session after another with whatever listens at `address`, until `close`."""

    def __init__(self, owner: Owner, address: str, name: str) -> None:
        self.address = address
        self.name = name  # for logs and metrics, and the same at every API replica
        self.state: State = "down"
        self.hello: Hello | None = None  # the latest, which outlives its session
        self.profile: Profile | None = None
        self.report: Report | None = None
        self.problem: str | None = None  # why it is down
        self.restarts = 0
        self.serves_other_model = False
        self.is_refused = False  # Its latest process does not have this API's model.
        self.work: dict[int, Work] = {}
        self._owner = owner
        self._is_local = address.startswith("ipc://")
        self._ids = itertools.count()
        self._isolating: int | None = None
        self._stalled_seconds = 0.0
        self._retry: asyncio.TimerHandle | None = None
        self._connection = self._connect()

    def __str__(self) -> str:
        service, model = self._owner.service, self._owner.log_name
        return f"{service} {self.name} of {model}" if model else f"{service} {self.name}"

    def add(self, work: Work) -> int:
        """The id under which to send it."""
        work_id = next(self._ids)
        self.work[work_id] = work
        return work_id

    def send(self, message: Message, frames: Sequence[bytes] = ()) -> None:
        self._connection.send(message, frames)

    def cancel(self, work_id: int) -> None:
        if self.work.pop(work_id, None) is not None:
            self.send(Cancel([work_id]))

    def reassign_work(self) -> None:
        """Take all work away from a live worker, to be sent elsewhere."""
        work, self.work = self.work, {}
        if work:
            self.send(Cancel(list(work)))
        for each in work.values():
            each.fail(WorkerLost(died=False))

    def check_progress(self, seconds: float) -> None:
        """Add `seconds` to the time without progress. The clock would also count a pause of this process itself."""
        if self.state not in ("ready", "draining"):
            return
        self._stalled_seconds += seconds
        if self._stalled_seconds > (limit := self._owner.links.stall_timeout):
            self.send(GiveUp())
            self._connection.close(GIVE_UP_LINGER_MS)
            self._on_lost(f"it made no progress for {limit:g} s (--stall-timeout)", REFUSED_RETRY_SECONDS)

    def close(self, error: RequestError | None = None) -> None:
        if self._retry:
            self._retry.cancel()
        self._connection.close()
        self.state = "down"
        work, self.work = self.work, {}
        for each in work.values():
            each.fail(error or WorkerLost(died=False))

    def _connect(self) -> Connection:
        return Connection(self.address, self._owner.inbound, self._owner.links, self._on_message, self._on_lost)

    def _reconnect(self) -> None:
        try:
            self._connection = self._connect()
        except zmq.ZMQError as error:  # Clients may have taken every file descriptor.
            self._on_lost(f"no socket could be opened ({error})")

    def _on_message(self, message: Any, frames: list[bytes]) -> None:
        if isinstance(message, Report):
            self._on_report(message)
        elif isinstance(message, Hello):
            self._on_hello(message)
        elif isinstance(message, Profile):
            self.profile = message
        elif isinstance(message, WeightsVersion):
            self._check_weights(message.fingerprints)
        elif isinstance(message, Isolating):
            self._isolating = message.id
        elif isinstance(message, Failure):
            if work := self.work.pop(message.id, None):
                work.fail(RequestError(message.message, param=message.param, status=message.status, code=message.code))
        else:
            self._owner.on_message(self, message, frames)

    def _on_hello(self, hello: Hello) -> None:
        self.serves_other_model = hello.model in self._owner.other_models
        if self.serves_other_model:
            self._connection.close()
            self._end_session(f"it serves {hello.model}", OTHER_MODEL_RETRY_SECONDS)
            return
        if mismatch := self._mismatch(hello):
            self._refuse(mismatch)
            return
        if self.hello and self.hello.boot_id != hello.boot_id:
            self.restarts += 1
            self._owner.restarts += 1
        self.hello = hello
        # Only a `Report` makes it ready: an engine describes itself between the two.
        self._change_state("loading")

    def _mismatch(self, hello: Hello) -> str | None:
        model = self._owner.model
        if hello.protocol != PROTOCOL_VERSION:
            return f"it speaks protocol {hello.protocol}, and this API speaks {PROTOCOL_VERSION}"
        if hello.service != self._owner.service:
            return f"it is a {hello.service} worker"
        if hello.fingerprint != model.config_fingerprint:
            return f"it serves {hello.model}, whose config or vocabulary is not that of this API's {model.name}"
        return None

    def _check_weights(self, fingerprints: list[str]) -> None:
        model = self._owner.model
        if model.fingerprint not in fingerprints and set(model.fingerprint_aliases).isdisjoint(fingerprints):
            self._refuse(
                f"its weights ({fingerprints[0]}) are not those of this API's {model.name} ({model.fingerprint})"
            )

    def _refuse(self, reason: str) -> None:
        self._connection.close()
        if reason != self.problem:
            log.error("Refusing %s: %s", self, reason)
        self.is_refused = True
        self._end_session(reason, REFUSED_RETRY_SECONDS)

    def _on_report(self, report: Report) -> None:
        if not report.pending or self.report is None or report.progress != self.report.progress:
            self._stalled_seconds = 0.0
        self.report, self.problem = report, None
        if report.state == "ready":
            self.is_refused = False
        if report.state != self.state:
            log.info("%s is %s", self, report.state)
            self._change_state(report.state)

    def _on_lost(self, reason: str, retry_seconds: float | None = None) -> None:
        if self.state == "draining" and not self.work:
            log.info("%s has left", self)
        elif self.state != "down":
            log.warning("Lost %s: %s; sequences or calls to resume: %d", self, reason, len(self.work))
            self._owner.losses += 1
        elif reason != self.problem and reason == REFUSED:
            log.error("Refusing %s: %s", self, reason)
        elif reason != self.problem and not self._is_local:
            log.info("Waiting for %s: %s", self, reason)
        self._end_session(reason, retry_seconds)

    def _end_session(self, reason: str, retry_seconds: float | None) -> None:
        self.problem, self.profile, self.report = reason, None, None
        work, self.work = self.work, {}
        for work_id, each in work.items():
            each.fail(WorkerLost(died=True, isolated=work_id == self._isolating))
        self._isolating = None
        delay = retry_seconds or (LOCAL_RETRY_SECONDS if self._is_local else REMOTE_RETRY_SECONDS)
        self._retry = asyncio.get_running_loop().call_later(delay, self._reconnect)
        self._change_state("down")

    def _change_state(self, state: State) -> None:
        if state != self.state:
            self.state = state
            self._stalled_seconds = 0.0
            self._owner.on_state_change(self)
