"""What both ends of a link share: socket options, how frames are cut for the wire, and how an address is read."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_address
from typing import TypeAlias
from urllib.parse import urlsplit

import zmq
from zmq.utils.monitor import parse_monitor_message

from baton_shared.errors import StartupError

Socket: TypeAlias = zmq.Socket[bytes]

# libzmq counts a peer as alive only when a whole frame arrives, so a large one on a slow link would look like silence.
CHUNK_BYTES = 256 << 10
MAX_UNSENT_MESSAGES = 100_000


def new_socket(context: zmq.Context[Socket], kind: int, silence_seconds: float) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = True
    socket.maxmsgsize = 2 * CHUNK_BYTES  # Encryption adds a little to each chunk.
    socket.sndhwm = MAX_UNSENT_MESSAGES
    # Heartbeats with a full receive queue and reconnection abort the process. Admission bounds memory instead.
    socket.rcvhwm = 0
    socket.reconnect_ivl = -1
    socket.heartbeat_ivl = 1000
    socket.heartbeat_timeout = round(1000 * silence_seconds)
    return socket


def send_frames(socket: Socket, frames: Sequence[bytes]) -> None:
    """Send one message without waiting. Each frame travels as chunks of CHUNK_BYTES and then one that is shorter."""
    if len(frames) == 1 and len(frames[0]) < CHUNK_BYTES:  # This is most messages, and send_multipart is slower.
        socket.send(frames[0], zmq.DONTWAIT)
        return
    chunks = [
        memoryview(frame)[start : start + CHUNK_BYTES]
        for frame in frames
        for start in range(0, len(frame) + 1, CHUNK_BYTES)
    ]
    socket.send_multipart(chunks, zmq.DONTWAIT, copy=False)


def receive_frames(socket: Socket) -> list[bytes]:
    """The frames of a message that has arrived, each joined from its chunks."""
    frames: list[bytes] = []
    chunks: list[bytes] = []
    for chunk in socket.recv_multipart(zmq.DONTWAIT):
        chunks.append(chunk)
        if len(chunk) < CHUNK_BYTES:
            frames.append(b"".join(chunks))
            chunks = []
    return [*frames, b"".join(chunks)] if chunks else frames


def has_input(socket: Socket) -> bool:
    """Ask after every call on a socket: its descriptor is edge-triggered, and any call may use up the edge."""
    return bool(int(socket.getsockopt(zmq.EVENTS)) & int(zmq.POLLIN))


def monitor_events(monitor: Socket) -> Iterator[int]:
    while has_input(monitor):
        yield parse_monitor_message(monitor.recv_multipart())["event"]


def tcp_host_and_port(address: str) -> tuple[str, int] | None:
    """None for an ipc address."""
    if address.startswith("ipc://"):
        return None
    try:
        parts = urlsplit(address)
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise StartupError(f"{address!r} is not a link address: write tcp://HOST:PORT or ipc://PATH.")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
