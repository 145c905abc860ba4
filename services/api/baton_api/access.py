"""Decides who gets in: TLS, the API key, and the origins that browsers may call from."""

import hashlib
import ipaddress
import logging
from dataclasses import dataclass
from enum import IntEnum

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from baton_api.tls import load_tls
from baton_shared.errors import RequestError, StartupError
from baton_shared.settings.access import AccessSettings

log = logging.getLogger(__name__)

PREFLIGHT_SECONDS = 600


class Level(IntEnum):
    """What a route needs and what a caller has. Each level includes those below it."""

    PUBLIC = 0  # the probes and the web page's files
    USER = 1
    ADMIN = 2  # changes what the server offers to others


@dataclass(frozen=True)
class Caller:
    name: str | None  # for logs, so never the key itself; None if it sent no valid key
    level: Level


class Access:
    def __init__(self, settings: AccessSettings) -> None:
        self.tls = load_tls(settings)
        if not all(key and key == key.strip() for key in settings.api_key):
            raise StartupError("--api-key is empty, or has space around it. Is the variable that holds it set?")
        self._callers = {
            _digest(key): Caller(f"key-{number}", Level.ADMIN) for number, key in enumerate(settings.api_key, 1)
        }
        self._keyless = Caller(None, Level.PUBLIC if self._callers else Level.ADMIN)
        origins = ",".join(settings.allowed_origins).split(",")
        self._origins = {origin.strip().rstrip("/").lower() for origin in origins} - {""}
        if not all(origin in ("*", "null") or "://" in origin for origin in self._origins):
            raise StartupError("--allowed-origins takes * or whole origins, such as https://chat.example.org.")

    @property
    def needs_key(self) -> bool:
        return bool(self._callers)

    def warn_if_open(self, address: str) -> None:
        if not self.needs_key and not ipaddress.ip_address(address).is_loopback:
            log.warning("Listening on %s with no --api-key: anyone who can reach this port can use it", address)

    def check(self, http: web.Request, needed: Level) -> Caller:
        """Who is calling. Raises `RequestError`, before any of the body is read, if they may not."""
        # CORS only hides the answer from a foreign page. A form's POST would still be carried out.
        from_other_site = http.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if http.method == "POST" and from_other_site and not self._allows_origin(http):
            raise RequestError("This page's origin is not among the server's --allowed-origins.", status=403)
        caller = self._identify(http)
        if caller.level < needed:
            raise RequestError(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`.",
                status=401,
                code="invalid_api_key",
            )
        return caller

    def preflight(self, http: web.Request) -> web.Response | None:
        """The answer to a browser that asks what it may send, which it does without the key."""
        if http.method != "OPTIONS" or not self._allows_origin(http):
            return None
        asked = http.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": asked if asked.isascii() and asked.isprintable() else "",
            "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def add_cors_headers(self, http: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers.add("Vary", "Origin")
        if self._allows_origin(http):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else http.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "*"

    def _allows_origin(self, http: web.Request) -> bool:
        return "Origin" in http.headers and not self._origins.isdisjoint(("*", http.headers["Origin"].lower()))

    def _identify(self, http: web.Request) -> Caller:
        """Keys are looked up by their digests, so the time that it takes says nothing about a key's text."""
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        for offer in (token.strip() if scheme.lower() == "bearer" else "", http.headers.get("X-Api-Key", "")):
            if offer and (caller := self._callers.get(_digest(offer))):
                return caller
        return self._keyless


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def hide_malformed_requests(record: logging.LogRecord) -> bool:
    """A filter for aiohttp's log, which quotes the line that it could not parse. That line may hold a key."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args = "Refused a request that is not valid HTTP (%s)", (type(record.exc_info[1]).__name__,)
        record.exc_info, record.levelno, record.levelname = None, logging.WARNING, "WARNING"
    return True
