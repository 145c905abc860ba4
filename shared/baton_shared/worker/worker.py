"""A worker's link thread: it keeps the sessions, reports to them, and hands their work to the service."""

import logging
import math
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

import msgspec

from baton_shared import lifeline, lossy_output
from baton_shared.links.listener import Listener
from baton_shared.links.sockets import tcp_host_and_port
from baton_shared.messages.session import (
    PROTOCOL_VERSION,
    VERSION,
    Connect,
    GiveUp,
    Goodbye,
    Hello,
    Isolating,
    IsolatingAck,
    Message,
    Report,
    Service,
    State,
)
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.declare import read
from baton_shared.settings.links import DEFAULT_PORTS, LinkSettings, WorkerSettings
from baton_shared.worker.probes import serve_probes
from baton_shared.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

Session: TypeAlias = bytes

REPORT_SECONDS = 1.0
DRAIN_NOTICE_SECONDS = 0.2  # for the APIs to hear of a drain, and for what they had already sent to arrive
ACK_SECONDS = 2.0  # the longest wait for an `IsolatingAck`


class Handler(Protocol):
    """A service, as its link thread sees it. These are called on that thread, so they must be quick."""

    @property
    def pending(self) -> int:
        """The requests or calls held. While there are any, the service must keep calling `Worker.note_progress`."""

    def on_session_start(self, session: Session) -> None: ...

    def on_message(self, session: Session, message: Any, frames: list[bytes]) -> None: ...

    def on_session_end(self, session: Session) -> None:
        """Drop the session's work."""


class IsolationAcks:
    """One session's `IsolatingAck` messages. They are counted, so that a late one is not taken for the next."""

    def __init__(self) -> None:
        self._missing = 0.0
        self._changed = threading.Condition()

    def expect(self) -> None:
        with self._changed:
            self._missing += 1

    def note_ack(self) -> None:
        with self._changed:
            self._missing -= 1
            self._changed.notify_all()

    def end(self) -> None:
        with self._changed:
            self._missing = -math.inf
            self._changed.notify_all()

    def wait_for_all(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._missing <= 0, ACK_SECONDS)


class Worker:
    """Listens from `serving` on, in the state "loading". Every public method may be called from any thread."""

    def __init__(
        self,
        service: Service,
        inbound: Any,  # the union of the messages that this service takes
        model: ModelFolder,
        settings: WorkerSettings | None = None,
        links: LinkSettings | None = None,
    ) -> None:
        self.state: State = "loading"
        self.drained = threading.Event()  # set when the process should exit
        self.gauges: dict[str, float] = {}  # the service's own figures for /metrics
        self._settings = settings or read(WorkerSettings)
        self._links = links or read(LinkSettings)
        self._address = self._settings.listen or f"tcp://127.0.0.1:{DEFAULT_PORTS[service]}"
        self._service = service
        self._hello = Hello(
            protocol=PROTOCOL_VERSION,
            service=service,
            boot_id=uuid.uuid4().hex,
            model=model.name,
            fingerprint=model.config_fingerprint,
            state=self.state,
            host=socket.gethostname(),
            pid=os.getpid(),
            version=VERSION,
        )
        self._decode = msgspec.msgpack.Decoder(inbound).decode
        self._listener = Listener(self._address, self._links, self._settings.private_network)
        self._progress = 0
        self._sessions: dict[Session, IsolationAcks] = {}
        self._broken: set[Session] = set()
        self._descriptions: list[Message] = []
        self._num_descriptions_sent: dict[Session, int] = {}  # how many of them each session has had
        self._next_report = 0.0
        self._draining_since = 0.0
        self._closing = False

    @contextmanager
    def serving(self, handler: Handler, owns_process: bool = True) -> Iterator[None]:
        """Run the link thread and the probes. A worker that `owns_process` drains on SIGTERM and exits when stuck."""
        self._handler = handler
        self._watchdog = Watchdog(self._links.stall_timeout, armed=owns_process)
        probes = None
        if tcp := tcp_host_and_port(self._address):
            probes = serve_probes(
                tcp[0], self._settings.probe_port or tcp[1] + 1, self._service, self._state_and_gauges
            )
        if owns_process:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._on_signal)
        thread = threading.Thread(target=self._run, name="link", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._listener.wake()
            thread.join()
            self._listener.close()
            if probes:
                probes.shutdown()
                probes.server_close()

    def add_description(self, message: Message) -> None:
        """Have `message` sent once to every session, present or future, ahead of its next `Report`."""
        self._descriptions.append(message)

    def ready(self) -> None:
        if self.state == "loading":
            lifeline.tell_ready()
            self._change_state("ready")

    def drain(self) -> None:
        """Tell the APIs to take their work elsewhere. `drained` is set once they have, or after the grace period."""
        if self.state != "draining":
            self._draining_since = time.monotonic()
            self._change_state("draining")

    def note_progress(self) -> None:
        """The API replaces a worker that has work and does not call this for --stall-timeout."""
        self._progress += 1

    def send(self, session: Session, message: Message, frames: Sequence[bytes] = ()) -> None:
        """A message that cannot be sent ends its session, so that no API carries on having missed one."""
        alive = session in self._sessions and session not in self._broken
        if alive and not self._listener.send(session, message, frames):
            self._broken.add(session)
            self._listener.wake()

    @contextmanager
    def isolating(self, session: Session, request_id: int) -> Iterator[None]:
        """Have a death within this block count against one request. It blocks, so it is not for the link thread."""
        self._announce(session, request_id)
        yield  # An error that passes through here ends the process, and is the request's fault too.
        self._announce(session, None)

    def _announce(self, session: Session, request_id: int | None) -> None:
        if acks := self._sessions.get(session):
            acks.expect()
            self.send(session, Isolating(request_id))
            acks.wait_for_all()

    def _on_signal(self, *_: object) -> None:
        if self.state == "loading":
            raise SystemExit(0)
        self.drain()

    def _change_state(self, state: State) -> None:
        self.state = state
        self._next_report = 0.0
        self._listener.wake()

    def _state_and_gauges(self) -> tuple[State, dict[str, float]]:
        gauges = {"pending": self._handler.pending, "sessions": len(self._sessions)}
        return self.state, gauges | {"dropped_log_lines": lossy_output.dropped_lines()} | self.gauges

    def _run(self) -> None:
        try:
            while not self._closing:
                parts = self._listener.receive(max(0.0, self._next_report - time.monotonic()))
                if parts:
                    self._dispatch(parts[0], parts[1], parts[2:])
                elif self._listener.lost_a_peer():
                    self._next_report = min(self._next_report, time.monotonic() + 0.01)
                if time.monotonic() >= self._next_report:
                    self._report()
                while self._broken:
                    self._end_session(next(iter(self._broken)), "it could not be sent to")
        except Exception:
            log.exception("The link thread failed")
            lossy_output.flush()
            os._exit(1)

    def _report(self) -> None:
        now = time.monotonic()
        self._next_report = now + min(REPORT_SECONDS, self._links.stall_timeout / 4)
        self._listener.restore_socket_file()
        report = Report(self.state, self._progress, self._handler.pending)
        for session in list(self._sessions):
            unsent = self._descriptions[self._num_descriptions_sent[session] :]
            self._num_descriptions_sent[session] += len(unsent)
            for message in (*unsent, report):
                self.send(session, message)
        if report.state != "loading":
            self._watchdog.observe(report.progress, report.pending)
        if report.state == "draining":
            self._next_report = now + DRAIN_NOTICE_SECONDS / 4
            waited = now - self._draining_since
            apis_know = waited >= DRAIN_NOTICE_SECONDS or not self._sessions
            if (apis_know and not report.pending) or waited >= self._links.shutdown_grace:
                self.drained.set()

    def _dispatch(self, session: Session, head: bytes, frames: list[bytes]) -> None:
        try:
            message = self._decode(head)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            log.warning("Ending a session that sent a malformed message: %s", error)
            self._end_session(session, "it sent a malformed message")
            return
        if isinstance(message, Connect):
            self._start_session(session, message.protocol)
        elif session not in self._sessions:
            self._listener.send(session, Goodbye("the session is not open"))
        elif isinstance(message, IsolatingAck):
            self._sessions[session].note_ack()
        elif isinstance(message, GiveUp):
            self._watchdog.give_up()
        else:
            try:
                self._handler.on_message(session, message, frames)
            except Exception:
                log.exception("Ending a session whose %s could not be handled", type(message).__name__)
                self._end_session(session, "it sent a message that could not be handled")

    def _start_session(self, session: Session, protocol: int) -> None:
        hello = msgspec.structs.replace(self._hello, state=self.state)
        if self._listener.send(session, hello) and protocol == PROTOCOL_VERSION and session not in self._sessions:
            self._sessions[session] = IsolationAcks()
            self._num_descriptions_sent[session] = 0
            self._handler.on_session_start(session)
            self._next_report = 0.0

    def _end_session(self, session: Session, reason: str) -> None:
        self._listener.send(session, Goodbye(reason))
        if acks := self._sessions.pop(session, None):
            acks.end()
            del self._num_descriptions_sent[session]
            self._handler.on_session_end(session)
        self._broken.discard(session)
