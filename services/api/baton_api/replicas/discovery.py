"""Turns a service's configured addresses into one address for each replica, by asking DNS again and again."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from ipaddress import ip_address
from typing import TypeAlias

from baton_shared.hosts import host_url
from baton_shared.links.sockets import tcp_host_and_port

log = logging.getLogger(__name__)

Resolver: TypeAlias = Callable[[str], Awaitable[list[str]]]

RESOLVE_SECONDS = 1.0


async def resolve(host: str) -> list[str]:
    """A name's IPv4 addresses, or else its IPv6 ones: a host that has both is still one replica."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in [entry for entry in found if entry[0] == socket.AF_INET] or found]


async def follow(address: str, resolver: Resolver, on_found: Callable[[set[str]], None]) -> None:
    """Report what `address` stands for, for as long as that may change. A failed look-up reports nothing."""
    tcp = tcp_host_and_port(address)
    if tcp is None or _is_numeric(tcp[0]):
        on_found({address})
        return
    host, port = tcp
    failing = False
    while True:
        try:
            hosts = await resolver(host)
        except (OSError, UnicodeError) as error:
            if not failing:
                log.warning("Cannot resolve %s (%s); the replicas that are known stay in use", host, error)
            failing = True
        else:
            failing = False
            on_found({host_url("tcp", each, port) for each in hosts})
        await asyncio.sleep(RESOLVE_SECONDS)


def _is_numeric(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
