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
    ToLeader,
    Value,
)
from baton_engine.parallel.rank_info import RankInfo
from baton_shared.errors import StartupError
from baton_shared.hosts import host_url, socket_family
from baton_shared.links.listener import Listener
from baton_shared.settings.links import LinkSettings

log = logging.getLogger(__name__)

MAX_TEMP_PATH = 70  # a socket's whole path may have about 100 bytes


class Leader(Member):
    def __init__(
        self, rank_info: RankInfo, shared_config: dict[str, str], links: LinkSettings, on_progress: Callable[[], None]
    ) -> None:
        """`on_progress` is called when a follower has made progress, since the leader may be waiting for just that."""
        super().__init__(rank_info, shared_config, links)
        self._on_progress = on_progress
        self._ranks: dict[bytes, int] = {}  # by peer
        self._inboxes: dict[int, SimpleQueue[Raw]] = {rank: SimpleQueue() for rank in range(1, rank_info.world_size)}
        self._heartbeats: dict[int, Heartbeat] = {}
        self._folder = ""

    def join(self) -> None:
        rank_info = self.rank_info
        self.master = resolve_master(rank_info.master, rank_info.port)
        try:
            # torch's store would listen on every address if it made its own socket.
            self.store_socket = socket.create_server((self.master, 0), family=socket_family(self.master))
        except OSError as error:
            raise StartupError(
                f"--master-addr {rank_info.master} must be this host's, as it has --node-rank 0: {error.strerror}."
            ) from None
        self.store_port = self.store_socket.getsockname()[1]
        address = host_url("tcp", self.master, rank_info.port)
        if rank_info.spans_hosts:
            log.warning("The group's links between hosts are not encrypted; keep them on a private network")
        elif not rank_info.under_torchrun:
            short = len(os.fsencode(tempfile.gettempdir())) <= MAX_TEMP_PATH
            self._folder = tempfile.mkdtemp(prefix="baton-", dir=None if short else "/tmp")
            address = f"ipc://{self._folder}/group"
        self._listener = Listener(address, self._links, private_network=True)
        self._local_ranks.start({PRIVATE_ADDRESS: address})
        self._start_thread(self._watch)
        while not self._all_joined.wait(WAITING_SECONDS):
            missing = sorted(self._inboxes.keys() - list(self._ranks.values()))
            log.warning("Waiting at %s for the ranks %s to join", address, missing)

    def broadcast(self, value: object) -> None:
        """Every follower gets this from `Follower.receive`."""
        self._send_all(Payload(Raw(msgpack.encode(value))))

    def gather(self, kind: Any) -> list[Any]:
        """The next value that each follower gave to `Follower.send_to_leader`."""
        return [msgpack.decode(inbox.get(), type=kind) for inbox in self._inboxes.values()]

    def all_gather_object(self, value: Value, kind: Any) -> list[Value]:
        values = [value, *self.gather(kind)]
        self.broadcast(values)
        return values

    def _send_all(self, message: Start | Heartbeat | Payload) -> None:
        for peer, rank in self._ranks.items():
            if not self._listener.send(peer, message):
                self._shut_down(Shutdown(1, f"Rank {rank} is dead, stopped or cut off"))

    def _announce_shutdown(self, shutdown: Shutdown) -> None:
        self._remove_folder()
        started_here = self.rank_info.local_world_size if self.rank_info.starts_others else 1
        if others := [peer for peer, rank in list(self._ranks.items()) if rank >= started_here]:
            for peer in others:
                self._listener.send(peer, shutdown)
            time.sleep(SHUTDOWN_NOTICE_SECONDS)

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self) -> None:
        decode, next_heartbeat = msgpack.Decoder(ToLeader).decode, 0.0
        while True:
            if parts := self._listener.receive(max(0.0, next_heartbeat - time.monotonic())):
                try:
                    self._handle(parts[0], decode(parts[1]))
                except (MsgspecError, UnicodeDecodeError, RecursionError):
                    log.warning("Ignoring a message to --master-port that is not from a rank")
            elif self._listener.lost_a_peer():
                next_heartbeat = min(next_heartbeat, time.monotonic() + 0.01)
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
                self._check_local_ranks()
                self._send_all(Heartbeat())

    def _handle(self, peer: bytes, message: ToLeader) -> None:
        if isinstance(message, Join):
            self._admit(peer, message)
        elif (rank := self._ranks.get(peer)) is None:
            return
        elif isinstance(message, Payload):
            self._inboxes[rank].put(message.body)
        elif isinstance(message, Shutdown):
            self._shut_down(message)
        else:
            before, self._heartbeats[rank] = self._heartbeats.get(rank, Heartbeat()), message
            if message.progress != before.progress:
                self._on_progress()
            if message.terminated and not before.terminated:
                os.kill(os.getpid(), signal.SIGTERM)

    def _admit(self, peer: bytes, join: Join) -> None:
        if self._all_joined.is_set():
            self._listener.send(peer, Shutdown(1, "The group at --master-addr already has all its ranks"))
            return
        is_taken = join.rank in self._ranks.values() or join.rank not in self._inboxes
        self._ranks[peer] = self.rank_info.world_size  # No rank has this number; the entry gets the peer any refusal.
        for name, own in self._shared_config.items():
            if (theirs := join.shared_config.get(name)) != own:
                raise StartupError(
                    f"Rank {join.rank} has {name} {theirs}, but rank 0 has {own}. Start every host with the same."
                )
        if is_taken:
            raise StartupError(f"Two processes claim rank {join.rank}. Give each host a --node-rank of its own.")
        self._ranks[peer] = join.rank
        if len(self._ranks) == len(self._inboxes):
            self._remove_folder()
            self._send_all(Start(self.store_port))
            self._all_joined.set()
