"""Decides which hosts may be fetched from, so that a client cannot use the server to reach its private network."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import TypeAlias

from yarl import URL

from baton_shared.errors import StartupError

Resolver: TypeAlias = Callable[[str], Awaitable[list[str]]]  # a name's addresses; raises `OSError`

ENDS_IN_IPV4 = [ip_network(prefix) for prefix in ("::ffff:0:0/96", "::ffff:0:0:0/96", "::/96", "64:ff9b::/96")]
# A lookup cannot be interrupted, so there are enough threads for some to hang.
LOOKUP_THREADS = ThreadPoolExecutor(64, thread_name_prefix="lookup")


class Refused(Exception):
    """Says why, and which flag would allow it."""


def is_private(address: str) -> bool:
    """Whether it is anything but a public host's. An IPv6 address that wraps an IPv4 one is checked as that."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip.is_site_local or ip.is_multicast:
            return True
        wraps = any(ip in prefix for prefix in ENDS_IN_IPV4)
        ip = IPv4Address(int(ip) & 0xFFFFFFFF) if wraps else ip.sixtofour or ip
    return not ip.is_global or ip.is_multicast or ip.is_reserved


def literal_address(host: str) -> str | None:
    """The address that a host spells, also in the old forms such as 0x7f.1 that a proxy may accept."""
    with suppress(ValueError):
        return str(ip_address(host))
    with suppress(OSError, ValueError):
        return socket.inet_ntoa(socket.inet_aton(host))
    return None


def plain_host(url: URL) -> str:
    return (url.raw_host or "").lower().rstrip(".")


async def resolve(name: str) -> list[str]:
    def look_up() -> list[str]:
        try:
            return [str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
        except UnicodeError:
            raise socket.gaierror(socket.EAI_NONAME, "It is not a valid name") from None

    return await asyncio.get_running_loop().run_in_executor(LOOKUP_THREADS, look_up)


class HostGuard:
    def __init__(self, allow_private: bool, domains: Sequence[str]) -> None:
        self._domains = {_domain(each) for each in domains}
        self.checks_addresses = not allow_private and not domains

    def check_name(self, host: str) -> None:
        if self._domains and host not in self._domains:
            raise Refused("it is not among the hosts in --allowed-media-domains")
        if f".{host}".endswith(".localhost"):  # Such a name may mean loopback to a proxy and nothing here.
            self.check_addresses(["127.0.0.1"])

    def check_addresses(self, addresses: Sequence[str]) -> None:
        # The address is not quoted: it would tell a client what the private network's names stand for.
        if self.checks_addresses and any(map(is_private, addresses)):
            raise Refused(
                "it has a loopback, private or link-local address, which needs --allow-private-media or"
                " --allowed-media-domains on the server"
            )


def _domain(given: str) -> str:
    with suppress(ValueError):
        if "*" not in given:
            return plain_host(URL.build(scheme="http", host=given.strip("[]")))
    raise StartupError(f"--allowed-media-domains has {given!r}. Give whole host names, with no scheme, port or *.")
