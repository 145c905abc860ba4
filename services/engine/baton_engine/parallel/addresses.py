"""Finds the addresses that a group's sockets listen on."""

import logging
import socket
import time
from itertools import count

import psutil

from baton_shared.errors import StartupError
from baton_shared.hosts import socket_family
from baton_shared.links.sockets import is_loopback

log = logging.getLogger(__name__)

TRIES_BETWEEN_WARNINGS = 30


def resolve_master(name: str, port: int) -> str:
    """Waits for the name, which on Kubernetes appears only after the leader's pod."""
    for tries in count():
        try:
            found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
            break
        except UnicodeError:
            raise StartupError(f"--master-addr {name!r} is neither a host's name nor an address.") from None
        except OSError as error:
            if tries % TRIES_BETWEEN_WARNINGS == 0:
                log.warning("Waiting for --master-addr %s to resolve: %s", name, error.strerror)
            time.sleep(1)
    addresses = [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0] != socket.AF_INET)]
    if usable := [address for address in addresses if is_loopback(name) or not is_loopback(address)]:
        return usable[0]
    raise StartupError(
        f"{name} resolves to {addresses[0]} here, which other hosts cannot reach. Give --master-addr an IP address."
    )


def interface_toward(address: str) -> str:
    """The network interface that reaches an address. Connecting a datagram socket sends nothing."""
    with socket.socket(socket_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        own = probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            return name
    raise StartupError(f"No network interface has {own}, from which this host reaches {address}.")
