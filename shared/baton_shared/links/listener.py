"""A worker's end of its links: one ROUTER socket, which one thread reads and any thread may send on."""

import logging
import os
import select
import socket as sockets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import zmq

from baton_shared.errors import StartupError
from baton_shared.links.security import find_cluster_key, secure_listener
from baton_shared.links.sockets import (
    Socket,
    has_input,
    is_loopback,
    monitor_events,
    new_socket,
    receive_frames,
    send_frames,
    tcp_host_and_port,
)
from baton_shared.messages.session import Message
from baton_shared.settings.links import LinkSettings

log = logging.getLogger(__name__)

LINGER_MS = 500  # how long unsent messages may hold up `close`
REFUSALS = (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
REFUSAL_LOG_SECONDS = 60.0  # A refused peer tries again twice a second.


class Listener:
    def __init__(self, address: str, settings: LinkSettings, private_network: bool) -> None:
        self._address = address
        self._tcp = tcp_host_and_port(address)
        key = find_cluster_key(settings)
        if self._tcp and not (is_loopback(self._tcp[0]) or key or private_network):
            raise StartupError(
                f"Anyone who can reach {address} could use this worker. Set BATON_CLUSTER_KEY to the same secret on"
                " every service, or pass --private-network if only Baton's services can reach it."
            )
        self._context: zmq.Context[Socket] = zmq.Context()
        self._socket = new_socket(self._context, zmq.ROUTER, settings.silence_seconds)
        self._socket.router_mandatory = True  # Otherwise a message to a full or lost peer vanishes with no error.
        self._authenticator = None
        if self._tcp and key:
            self._authenticator = secure_listener(self._socket, key)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | sum(REFUSALS))
        self._next_refusal_log = 0.0
        self._lock = threading.Lock()
        self._wakeup_reader, self._wakeup_writer = sockets.socketpair()
        self._wakeup_writer.setblocking(False)
        self._descriptors = [self._socket.fileno(), self._monitor.fileno(), self._wakeup_reader.fileno()]
        try:
            self._socket.bind(address.replace("tcp://localhost:", "tcp://127.0.0.1:"))
        except zmq.ZMQError as error:
            self._release()
            raise StartupError(f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}.") from None

    def receive(self, timeout: float) -> list[bytes] | None:
        """[peer, message, tensors...], or None after `timeout`, a `wake` or any other event on the socket."""
        if (parts := self._take()) is not None:
            return parts
        if self._wakeup_reader.fileno() in select.select(self._descriptors, [], [], timeout)[0]:
            self._wakeup_reader.recv(4096)
        return self._take()

    def _take(self) -> list[bytes] | None:
        with self._lock:
            return receive_frames(self._socket) if has_input(self._socket) else None

    def lost_a_peer(self) -> bool:
        """Whether a connection has ended since the last call. Only a failed `send` tells whose it was."""
        events = set(monitor_events(self._monitor))
        if not events.isdisjoint(REFUSALS) and time.monotonic() >= self._next_refusal_log:
            self._next_refusal_log = time.monotonic() + REFUSAL_LOG_SECONDS
            log.warning("Refused a handshake on %s: is the cluster key the same on both sides?", self._address)
        return zmq.EVENT_DISCONNECTED in events

    def send(self, peer: bytes, message: Message, frames: Sequence[bytes] = ()) -> bool:
        """False if the peer is gone or has stopped reading."""
        parts = [peer, msgspec.msgpack.encode(message), *frames]
        with self._lock:
            if self._socket.closed:
                return False
            try:
                send_frames(self._socket, parts)
            except zmq.ZMQError:
                return False
            finally:
                if has_input(self._socket):
                    self.wake()
        return True

    def restore_socket_file(self) -> None:
        """Listen anew if a cleaner of temporary files has removed it. The open sessions are not affected."""
        if not self._tcp and not os.path.lexists(self._address.removeprefix("ipc://")):
            with self._lock, suppress(zmq.ZMQError):  # Its folder may not be back yet.
                self._socket.bind(self._address)

    def wake(self) -> None:
        with suppress(OSError):
            self._wakeup_writer.send(b"!")

    def close(self) -> None:
        self._release()
        if not self._tcp:
            Path(self._address.removeprefix("ipc://")).unlink(missing_ok=True)

    def _release(self) -> None:
        with self._lock:
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close(LINGER_MS)
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()
        self._wakeup_reader.close()
        self._wakeup_writer.close()
