"""Spells a host for a URL or a socket. Only an IPv6 address has a colon in it."""

import socket


def host_url(scheme: str, host: str, port: int | str) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def socket_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
