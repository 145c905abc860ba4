"""The socket options that both ends of a link share, and the reading of an address."""

from collections.abc import Iterator
from ipaddress import ip_address
from typing import TypeAlias
from urllib.parse import urlsplit

import zmq
from zmq.utils.monitor import parse_monitor_message

from baton_shared.errors import StartupError

Socket: TypeAlias = zmq.Socket[bytes]

MAX_FRAME_BYTES = 1 << 30
MAX_UNSENT_MESSAGES = 100_000


def new_socket(context: zmq.Context[Socket], kind: int, silence_seconds: float) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = True
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.sndhwm = MAX_UNSENT_MESSAGES
    # Heartbeats with a full receive queue and reconnection abort the process. Admission bounds memory instead.
    socket.rcvhwm = 0
    socket.reconnect_ivl = -1
    socket.heartbeat_ivl = 1000
    socket.heartbeat_timeout = round(1000 * silence_seconds)
    return socket


def has_input(socket: Socket) -> bool:
    """A socket's descriptor signals only changes, and any call on the socket may swallow one: ask after each."""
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
