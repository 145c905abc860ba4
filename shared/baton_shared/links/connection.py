"""The API's end of one session with one worker, on the running event loop. It never reconnects."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import zmq

from baton_shared.links.security import find_cluster_key, secure_connection
from baton_shared.links.sockets import has_input, monitor_events, new_socket, receive_frames, send_frames
from baton_shared.messages.session import PROTOCOL_VERSION, Connect, Goodbye, Hello, Isolating, IsolatingAck, Message
from baton_shared.settings.links import LinkSettings

READ_BATCH = 64  # messages that are handled before other tasks get a turn
REFUSED = "the handshake was refused: is BATON_CLUSTER_KEY the same on both sides?"
LOSS_REASONS: dict[int, str] = {
    zmq.EVENT_CLOSED: "nothing listens there",
    zmq.EVENT_DISCONNECTED: "the connection was lost",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: REFUSED,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: REFUSED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: REFUSED,
}

_encode = msgspec.msgpack.Encoder().encode


class Connection:
    """Calls `on_message` for each message, a `Hello` first, and then `on_lost` once, unless `close` came first.

    Neither is ever called from within `send`.
    """

    def __init__(
        self,
        address: str,
        inbound: Any,  # the union of the messages that this kind of worker sends
        settings: LinkSettings,
        on_message: Callable[[Any, list[bytes]], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self.closed = False
        self._decode = msgspec.msgpack.Decoder(inbound).decode
        self._on_message = on_message
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._socket = new_socket(zmq.Context.instance(), zmq.DEALER, settings.silence_seconds)
        if address.startswith("tcp://") and (key := find_cluster_key(settings)):
            secure_connection(self._socket, key)
        self._monitor = self._socket.get_monitor_socket(sum(LOSS_REASONS))
        self._hello_timer = self._loop.call_later(settings.silence_timeout, self._lose, "it did not answer")
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._loop.add_reader(self._monitor.fileno(), self._read_monitor)
        self._loop.call_soon(self._read_monitor)
        try:
            self._socket.connect(address)
        except zmq.ZMQError as error:
            self._loop.call_soon(self._lose, str(error))
        self.send(Connect(PROTOCOL_VERSION))

    def send(self, message: Message, frames: Sequence[bytes] = ()) -> None:
        if self.closed:
            return
        try:
            send_frames(self._socket, [_encode(message), *frames])
        except zmq.ZMQError:
            # Wait a moment, since the monitor may be about to give a more exact reason.
            self._loop.call_later(0.05, self._lose, "it takes no more messages")
        if has_input(self._socket):
            self._loop.call_soon(self._read)

    def close(self, linger_ms: int = 0) -> None:
        """`linger_ms` gives what was just sent that long to leave, in the background."""
        if self.closed:
            return
        self.closed = True
        self._hello_timer.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_reader(self._monitor.fileno())
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(linger_ms)

    def _read(self) -> None:
        for _ in range(READ_BATCH):
            if self.closed or not has_input(self._socket):
                return
            self._receive()
        self._loop.call_soon(self._read)

    def _receive(self) -> None:
        head, *frames = receive_frames(self._socket)
        try:
            message = self._decode(head)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self._lose(f"it sent a malformed message ({error})")
            return
        if isinstance(message, Goodbye):
            self._lose(f"it ended the session: {message.reason}")
            return
        if isinstance(message, Hello):
            self._hello_timer.cancel()
        self._on_message(message, frames)
        if isinstance(message, Isolating):
            self.send(IsolatingAck())

    def _read_monitor(self) -> None:
        if not self.closed and (event := next(monitor_events(self._monitor), None)) is not None:
            # What the worker sent before it went still counts.
            while not self.closed and has_input(self._socket):
                self._receive()
            self._lose(LOSS_REASONS[event])

    def _lose(self, reason: str) -> None:
        if not self.closed:
            self.close()
            self._on_lost(reason)
