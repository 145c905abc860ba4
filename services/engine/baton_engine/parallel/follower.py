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
    BEAT_SECONDS,
    LAST_WORDS_SECONDS,
    PRIVATE_ADDRESS,
    WAITING_SECONDS,
    Member,
    Value,
)
from baton_engine.parallel.messages import Beat, End, Join, Start, ToFollower, ToLeader, Word
from baton_engine.parallel.place import Place
from baton_engine.scheduling.plan import Executor, OutOfMemory, SequenceFailed, StepPlan
from baton_shared import lifeline
from baton_shared.hosts import host_url
from baton_shared.links.security import find_cluster_key, secure_connection
from baton_shared.links.sockets import SILENCE_SECONDS, Socket, has_input, new_socket
from baton_shared.settings.links import LinkSettings
from baton_shared.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


class Follower(Member):
    def __init__(self, place: Place, terms: dict[str, str], links: LinkSettings) -> None:
        super().__init__(place, terms, links)
        self._key = find_cluster_key(links)
        self._inbox: SimpleQueue[Raw] = SimpleQueue()
        self._beat = Beat()
        self._watchdog: Watchdog | None = None
        # Only the link thread touches the link. The main thread hands it messages through this pair.
        self._context: zmq.Context[Socket] = zmq.Context()
        self._outbox, self._outgoing = self._context.socket(zmq.PAIR), self._context.socket(zmq.PAIR)
        self._outgoing.bind("inproc://outbox")
        self._outbox.connect("inproc://outbox")

    def join(self) -> None:
        self._local_ranks.start({})
        self._start_thread(self._watch)
        while not self._whole.wait(WAITING_SECONDS):
            log.warning(
                "Waiting for the group at %s, port %d. Every host needs the same cluster key, or none",
                *(self.place.master, self.place.port),
            )
        # A job's processes are often all signalled at once, and the streams in flight still need this one.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self._beat, "terminated", True))

    def ready(self) -> None:
        """From now on a call that keeps the GIL, and so stops the link thread, ends the process."""
        lifeline.tell_ready()
        self._watchdog = Watchdog(self._links.stall_timeout, armed=True)

    def advance(self) -> None:
        self._beat.progress += 1

    def follow(self, runner: Executor) -> None:
        """Run the leader's plans, until it sends None."""
        while (plan := self.hear(StepPlan | None)) is not None:
            with suppress(OutOfMemory, SequenceFailed):  # The leader knows.
                runner.submit(plan)

    def hear(self, kind: Any) -> Any:
        """What the leader has next given to `Leader.tell`."""
        return msgpack.decode(self._inbox.get(), type=kind)

    def report(self, value: object) -> None:
        self._outbox.send(msgpack.encode(Word(Raw(msgpack.encode(value)))))

    def exchange(self, value: Value, kind: Any) -> list[Value]:
        self.report(value)
        values: list[Value] = self.hear(list[kind])
        return values

    def _tell_end(self, end: End) -> None:
        if self._whole.is_set():
            if threading.current_thread() is threading.main_thread():
                self._outbox.send(msgpack.encode(end))
            else:
                self._send(end)
            # The leader should get the reason before it sees the death, and often ends this process meanwhile.
            time.sleep(LAST_WORDS_SECONDS if self.place.local_index == 0 else SILENCE_SECONDS)

    def _watch(self) -> None:
        while not self._whole.is_set():
            self.master = resolve_master(self.place.master, self.place.port)
            address = os.environ.get(PRIVATE_ADDRESS) or host_url("tcp", self.master, self.place.port)
            with new_socket(self._context, zmq.DEALER, self._links.stall_timeout) as self._link:
                self._link.connect_timeout = round(1000 * SILENCE_SECONDS)
                if self._key and address.startswith("tcp:"):
                    secure_connection(self._link, self._key)
                with self._link.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED) as monitor:
                    self._link.connect(address)
                    self._send(Join(self.place.rank, self._terms))
                    self._relay(monitor)
                    self._link.disable_monitor()
            if not self._whole.is_set():
                time.sleep(RETRY_SECONDS)
        self._end(End(1, "Rank 0 is dead, stopped or cut off"), tell=False)

    def _relay(self, monitor: Socket) -> None:
        """Until the link is lost."""
        poller, decode, next_beat = zmq.Poller(), msgpack.Decoder(ToFollower).decode, 0.0
        for each in (self._link, self._outgoing, monitor):
            poller.register(each, zmq.POLLIN)
        while True:
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + BEAT_SECONDS
                self._check_local_ranks()
                self._send(self._beat)
                if self._watchdog:
                    self._watchdog.observe(self._beat.progress, pending=0)  # The leader's judges progress.
            stirring = dict(poller.poll(round(1000 * BEAT_SECONDS)))
            while has_input(self._link):
                self._take(decode(self._link.recv()))
            if monitor in stirring:
                return
            if self._outgoing in stirring:
                self._send(self._outgoing.recv())

    def _send(self, message: ToLeader | bytes) -> None:
        with suppress(zmq.Again):  # The link is lost, as the monitor is about to say.
            self._link.send(message if isinstance(message, bytes) else msgpack.encode(message), zmq.DONTWAIT)

    def _take(self, message: ToFollower) -> None:
        if isinstance(message, Word):
            self._inbox.put(message.body)
        elif isinstance(message, Start):
            self.store_port = message.store_port
            self._whole.set()
        elif isinstance(message, End):
            self._end(message, tell=False)
