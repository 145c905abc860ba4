"""Chooses the proxy for a URL from HTTP_PROXY, HTTPS_PROXY and NO_PROXY. Lower case wins, as it does for curl."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from yarl import URL

from baton_preprocess.media.fetching.guards import Refused, plain_host


@dataclass(frozen=True)
class Proxy:
    url: URL  # may hold a password
    variable: str

    def __str__(self) -> str:
        return f"the proxy {self.url.raw_host}:{self.url.port} of {self.variable}"


def choose_proxy(target: URL, environment: Mapping[str, str]) -> Proxy | None:
    variable, value = _read(f"{target.scheme}_proxy", environment)
    excluded = re.findall(r"[^,\s]+", _read("no_proxy", environment)[1].lower())
    if not value or any(_covers(entry, target) for entry in excluded):
        return None
    with suppress(ValueError):
        url = URL(value if "://" in value else f"http://{value}")
        if url.scheme in ("http", "https") and re.fullmatch(r"[\w.:-]+", url.raw_host or "") and url.port:
            return Proxy(url, variable)
    shown = re.sub(r"(?s)^(\w+://)?.*@", r"\1***@", value)
    raise Refused(f"the server's {variable} is {shown!r}, which is not of the form http://HOST:PORT")


def _read(name: str, environment: Mapping[str, str]) -> tuple[str, str]:
    variable = name if environment.get(name) else name.upper()
    return variable, environment.get(variable, "").strip()


def _covers(entry: str, target: URL) -> bool:
    """An entry is *, an address, a network, or a domain with its subdomains. It may end in a port."""
    host = plain_host(target)
    entry = entry.removesuffix(f":{target.port}").strip("[]")
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    return entry == "*" or f".{host}".endswith("." + entry.strip("*."))
