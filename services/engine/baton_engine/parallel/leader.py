"""Rank 0's end of the group's links: it admits the followers, speaks to them all, and notices when one is lost."""

import logging
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from msgspec import MsgspecError, Raw, msgpack

from baton_engine.parallel.addresses import resolve_master
from baton_engine.parallel.member import (
    BEAT_SECONDS,
    LAST_WORDS_SECONDS,
    PRIVATE_ADDRESS,
    WAITING_SECONDS,
    Member,
    Value,
)
from baton_engine.parallel.messages import Beat, End, Join, Start, ToLeader, Word
from baton_engine.parallel.place import Place
from baton_shared.errors import StartupError
from baton_shared.hosts import host_url, socket_family
from baton_shared.links.listener import Listener
from baton_shared.settings.links import LinkSettings

log = logging.getLogger(__name__)

MAX_TEMP_PATH = 70  # a socket's whole path may have about 100 bytes


class Leader(Member):
    def __init__(self, place: Place, terms: dict[str, str], links: LinkSettings, advance: Callable[[], None]) -> None:
        """`advance` is called when a follower has made progress, since the leader may be waiting for just that."""
        super().__init__(place, terms, links)
        self._advance = advance
        self._ranks: dict[bytes, int] = {}  # by peer
        self._inboxes: dict[int, SimpleQueue[Raw]] = {rank: SimpleQueue() for rank in range(1, place.size)}
        self._beats: dict[int, Beat] = {}
        self._folder = ""

    def join(self) -> None:
        place = self.place
        self.master = resolve_master(place.master, place.port)
        try:
            # torch's store would listen on every address if it made its own socket.
            self.store_socket = socket.create_server((self.master, 0), family=socket_family(self.master))
        except OSError as error:
            raise StartupError(
                f"--master-addr {place.master} must be this host's, as it has --node-rank 0: {error.strerror}."
            ) from None
        self.store_port = self.store_socket.getsockname()[1]
        address = host_url("tcp", self.master, place.port)
        if place.spans_hosts:
            log.warning("The group's links between hosts are not encrypted; keep them on a private network")
        elif not place.under_torchrun:
            short = len(os.fsencode(tempfile.gettempdir())) <= MAX_TEMP_PATH
            self._folder = tempfile.mkdtemp(prefix="baton-", dir=None if short else "/tmp")
            address = f"ipc://{self._folder}/group"
        self._listener = Listener(address, self._links, private_network=True)
        self._local_ranks.start({PRIVATE_ADDRESS: address})
        self._start_thread(self._watch)
        while not self._whole.wait(WAITING_SECONDS):
            missing = sorted(self._inboxes.keys() - list(self._ranks.values()))
            log.warning("Waiting at %s for the ranks %s to join", address, missing)

    def tell(self, value: object) -> None:
        """Every follower gets this from `Follower.hear`."""
        self._send_all(Word(Raw(msgpack.encode(value))))

    def collect(self, kind: Any) -> list[Any]:
        """What each follower has next given to `Follower.report`."""
        return [msgpack.decode(inbox.get(), type=kind) for inbox in self._inboxes.values()]

    def exchange(self, value: Value, kind: Any) -> list[Value]:
        values = [value, *self.collect(kind)]
        self.tell(values)
        return values

    def _send_all(self, message: Start | Beat | Word) -> None:
        for peer, rank in self._ranks.items():
            if not self._listener.send(peer, message):
                self._end(End(1, f"Rank {rank} is dead, stopped or cut off"))

    def _tell_end(self, end: End) -> None:
        self._remove_folder()
        started_here = self.place.local_ranks if self.place.starts_others else 1
        if others := [peer for peer, rank in list(self._ranks.items()) if rank >= started_here]:
            for peer in others:
                self._listener.send(peer, end)
            time.sleep(LAST_WORDS_SECONDS)

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self) -> None:
        decode, next_beat = msgpack.Decoder(ToLeader).decode, 0.0
        while True:
            if parts := self._listener.receive(max(0.0, next_beat - time.monotonic())):
                try:
                    self._take(parts[0], decode(parts[1]))
                except (MsgspecError, UnicodeDecodeError, RecursionError):
                    log.warning("Ignoring a message to --master-port that is not from a rank")
            elif self._listener.lost_a_peer():
                next_beat = min(next_beat, time.monotonic() + 0.01)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + BEAT_SECONDS
                self._check_local_ranks()
                self._send_all(Beat())

    def _take(self, peer: bytes, message: ToLeader) -> None:
        if isinstance(message, Join):
            self._admit(peer, message)
        elif (rank := self._ranks.get(peer)) is None:
            return
        elif isinstance(message, Word):
            self._inboxes[rank].put(message.body)
        elif isinstance(message, End):
            self._end(message)
        else:
            before, self._beats[rank] = self._beats.get(rank, Beat()), message
            if message.progress != before.progress:
                self._advance()
            if message.terminated and not before.terminated:
                os.kill(os.getpid(), signal.SIGTERM)

    def _admit(self, peer: bytes, join: Join) -> None:
        if self._whole.is_set():
            self._listener.send(peer, End(1, "The group at --master-addr already has all its ranks"))
            return
        is_taken = join.rank in self._ranks.values() or join.rank not in self._inboxes
        self._ranks[peer] = self.place.size  # so that it hears a refusal
        for name, own in self._terms.items():
            if (theirs := join.terms.get(name)) != own:
                raise StartupError(
                    f"Rank {join.rank} has {name} {theirs}, but rank 0 has {own}. Start every host with the same."
                )
        if is_taken:
            raise StartupError(f"Two processes claim rank {join.rank}. Give each host a --node-rank of its own.")
        self._ranks[peer] = join.rank
        if len(self._ranks) == len(self._inboxes):
            self._remove_folder()
            self._send_all(Start(self.store_port))
            self._whole.set()
