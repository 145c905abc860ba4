"""A follower's end of its link to the leader."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import zmq
from msgspec import Raw, msgpack

from baton_engine.parallel.addresses import resolve_master
from baton_engine.parallel.member import (
    HEARTBEAT_SECONDS,
    PRIVATE_ADDRESS,
    SHUTDOWN_NOTICE_SECONDS,
    WAITING_SECONDS,
    Heartbeat,
    Join,
    Member,
    Payload,
    Shutdown,
    Start,
    ToFollower,
    ToLeader,
    Value,
)
from baton_engine.parallel.rank_info import RankInfo
from baton_engine.scheduling.plan import Executor, OutOfMemory, SequenceFailed, StepPlan
from baton_shared import lifeline
from baton_shared.hosts import host_url
from baton_shared.links.security import find_cluster_key, secure_connection
from baton_shared.links.sockets import Socket, has_input, new_socket, receive_frames, send_frames
from baton_shared.settings.links import LinkSettings
from baton_shared.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


class Follower(Member):
    def __init__(self, rank_info: RankInfo, shared_config: dict[str, str], links: LinkSettings) -> None:
        super().__init__(rank_info, shared_config, links)
        self._key = find_cluster_key(links)
        self._inbox: SimpleQueue[Raw] = SimpleQueue()
        self._heartbeat = Heartbeat()
        self._watchdog: Watchdog | None = None
        # Only the link thread touches the link. The main thread hands it messages through this pair.
        self._context: zmq.Context[Socket] = zmq.Context()
        self._outbox, self._outgoing = self._context.socket(zmq.PAIR), self._context.socket(zmq.PAIR)
        self._outgoing.bind("inproc://outbox")
        self._outbox.connect("inproc://outbox")

    def join(self) -> None:
        self._local_ranks.start({})
        self._start_thread(self._watch)
        while not self._all_joined.wait(WAITING_SECONDS):
            log.warning(
                "Waiting for the group at %s, port %d. Every host needs the same cluster key, or none",
                *(self.rank_info.master, self.rank_info.port),
            )
        # A job's processes are often all signalled at once, and the streams in flight still need this one.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self._heartbeat, "terminated", True))

    def ready(self) -> None:
        """Arm the watchdog, which ends the process if a call keeps the GIL for so long that the link thread stops."""
        lifeline.tell_ready()
        self._watchdog = Watchdog(self._links.stall_timeout, armed=True)

    def note_progress(self) -> None:
        self._heartbeat.progress += 1

    def follow(self, runner: Executor) -> None:
        """Run the leader's plans, until it sends None."""
        while (plan := self.receive(StepPlan | None)) is not None:
            with suppress(OutOfMemory, SequenceFailed):  # The leader has had the same error, and deals with it.
                runner.submit(plan)

    def receive(self, kind: Any) -> Any:
        """The next value that the leader gave to `Leader.broadcast`."""
        return msgpack.decode(self._inbox.get(), type=kind)

    def send_to_leader(self, value: object) -> None:
        self._outbox.send(msgpack.encode(Payload(Raw(msgpack.encode(value)))))

    def all_gather_object(self, value: Value, kind: Any) -> list[Value]:
        self.send_to_leader(value)
        values: list[Value] = self.receive(list[kind])
        return values

    def _announce_shutdown(self, shutdown: Shutdown) -> None:
        if self._all_joined.is_set():
            if threading.current_thread() is threading.main_thread():
                self._outbox.send(msgpack.encode(shutdown))
            else:
                self._send(shutdown)
            # The leader should get the reason before it sees the death, and often ends this process meanwhile.
            time.sleep(SHUTDOWN_NOTICE_SECONDS if self.rank_info.local_rank == 0 else self._links.silence_timeout)

    def _watch(self) -> None:
        while not self._all_joined.is_set():
            self.master = resolve_master(self.rank_info.master, self.rank_info.port)
            address = os.environ.get(PRIVATE_ADDRESS) or host_url("tcp", self.master, self.rank_info.port)
            with new_socket(self._context, zmq.DEALER, self._links.silence_seconds) as self._link:
                self._link.connect_timeout = round(1000 * self._links.silence_timeout)
                if self._key and address.startswith("tcp:"):
                    secure_connection(self._link, self._key)
                with self._link.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED) as monitor:
                    self._link.connect(address)
                    self._send(Join(self.rank_info.rank, self._shared_config))
                    self._relay(monitor)
                    self._link.disable_monitor()
            if not self._all_joined.is_set():
                time.sleep(RETRY_SECONDS)
        self._shut_down(Shutdown(1, "Rank 0 is dead, stopped or cut off"), announce=False)

    def _relay(self, monitor: Socket) -> None:
        """Pass messages both ways until the link is lost."""
        poller, decode, next_heartbeat = zmq.Poller(), msgpack.Decoder(ToFollower).decode, 0.0
        for each in (self._link, self._outgoing, monitor):
            poller.register(each, zmq.POLLIN)
        while True:
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
                self._check_local_ranks()
                self._send(self._heartbeat)
                if self._watchdog:
                    self._watchdog.observe(self._heartbeat.progress, pending=0)  # The leader judges progress.
            readable = dict(poller.poll(round(1000 * HEARTBEAT_SECONDS)))
            while has_input(self._link):
                self._handle(decode(receive_frames(self._link)[0]))
            if monitor in readable:
                return
            if self._outgoing in readable:
                self._send(self._outgoing.recv())

    def _send(self, message: ToLeader | bytes) -> None:
        with suppress(zmq.Again):  # The link is lost, as the monitor is about to say.
            send_frames(self._link, [message if isinstance(message, bytes) else msgpack.encode(message)])

    def _handle(self, message: ToFollower) -> None:
        if isinstance(message, Payload):
            self._inbox.put(message.body)
        elif isinstance(message, Start):
            self.store_port = message.store_port
            self._all_joined.set()
        elif isinstance(message, Shutdown):
            self._shut_down(message, announce=False)
