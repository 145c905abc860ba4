"""Decides who gets in: TLS, the API keys, and which web pages may call from a browser."""

import asyncio
import ipaddress
import logging
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from baton_api.keys import KeysFile, NamedKey, key_digest
from baton_api.tls import load_tls
from baton_api.validation import shorten
from baton_shared.errors import RequestError, StartupError
from baton_shared.settings.access import AccessSettings

log = logging.getLogger(__name__)

MIN_SAFE_KEY_LENGTH = 16
KEYS_FILE_SECONDS = 1.0  # how often it is read
PREFLIGHT_SECONDS = 600
HOST = re.compile(r"(.*?)(?::([0-9]{1,5}))?", re.DOTALL)
LOCAL_DOMAINS = (".localhost", ".local", ".internal")  # No public DNS server is asked for these.


class Level(IntEnum):
    """What a route needs and what a caller has. Each level includes those below it."""

    PUBLIC = 0  # the probes and the web page's files
    USER = 1
    ADMIN = 2  # changes what the server offers to others


@dataclass(frozen=True)
class Caller:
    name: str | None  # for logs, so never the key itself; None if it sent no valid key
    level: Level
    key: NamedKey | None = None  # its entry in --keys-file
    owner: str = ""  # of its stored responses: a named key's name, or the digest of one in --api-key

    @property
    def cache_group(self) -> str:
        """Callers find each other's cached prefixes only if this is the same."""
        if self.key is None:
            return ""
        return f"group {self.key.cache_group}" if self.key.cache_group else f"key {self.key.name}"

    @property
    def sees_all_metrics(self) -> bool:
        return self.key is None or self.key.admin or self.key.metrics

    def may_use_any(self, names: Sequence[str]) -> bool:
        return self.key is None or self.key.models is None or not self.key.models.isdisjoint(names)

    def require_model(self, name: str, key_names: Sequence[str]) -> None:
        """`key_names` are those of which the key must list one."""
        if not self.may_use_any(key_names):
            problem = f"The key {self.name} may not use `{name}`. GET /v1/models lists what it may use."
            raise RequestError(problem, param="model", status=403, code="model_not_allowed")


class Access:
    def __init__(self, settings: AccessSettings) -> None:
        self.tls = load_tls(settings)
        if not all(key and key == key.strip() for key in settings.api_key):
            raise StartupError("--api-key is empty, or has space around it. Is the variable that holds it set?")
        if short := [key for key in settings.api_key if len(key) < MIN_SAFE_KEY_LENGTH]:
            log.warning(
                "%d of %d API keys have under %d characters and can be guessed."
                " In BATON_API_KEY, each space or comma starts another key",
                len(short),
                len(settings.api_key),
                MIN_SAFE_KEY_LENGTH,
            )
        self._callers = self._flag_callers = {
            key_digest(key): Caller(f"key-{number}", Level.ADMIN, owner=f"sha256 {key_digest(key).hex()}")
            for number, key in enumerate(settings.api_key, 1)
        }
        self._keys_file = KeysFile(settings.keys_file) if settings.keys_file else None
        self.keys_problem: str | None = None  # why the file as it now stands is not in use
        self._read_keys_file()
        self.needs_key = bool(settings.api_key or settings.keys_file)
        self._keyless = Caller(None, Level.PUBLIC if self.needs_key else Level.ADMIN)
        self._hosts = {_split_host(host)[0] for host in (*settings.allowed_hosts, socket.gethostname())}
        self._unguarded_port: int | None = None  # set while only being on loopback keeps strangers out
        origins = ",".join(settings.allowed_origins).split(",")
        self._origins = {origin.strip().rstrip("/").lower() for origin in origins} - {""}
        if not all(origin in ("*", "null") or "://" in origin for origin in self._origins):
            raise StartupError("--allowed-origins takes * or whole origins, such as https://chat.example.org.")

    async def watch_keys_file(self) -> None:
        """Take up each change to the file, until cancelled. A broken file is logged once, and changes nothing."""
        while True:
            await asyncio.sleep(KEYS_FILE_SECONDS)
            try:
                if self._keys_file:
                    await asyncio.to_thread(self._read_keys_file)
            except StartupError as error:
                if str(error) != self.keys_problem:
                    log.error("Keeping the last good keys. %s", error)
                self.keys_problem = str(error)

    def _read_keys_file(self) -> None:
        if self._keys_file is None or (keys := self._keys_file.read_if_changed()) is None:
            return
        flag_names = {caller.name for caller in self._flag_callers.values()}
        callers = dict(self._flag_callers)
        for key in keys:
            digest = bytes.fromhex(key.key_sha256)
            if digest in callers or key.name in flag_names:
                raise StartupError(
                    f"--keys-file {self._keys_file.path}: {key.name} has the text or the name of a key in --api-key,"
                    " which has every right and no limit. Take it out of one of them."
                )
            callers[digest] = Caller(key.name, Level.ADMIN if key.admin else Level.USER, key, f"name {key.name}")
        self._callers, self.keys_problem = callers, None
        log.info("Read %d keys from %s", len(keys), self._keys_file.path)

    def note_listening(self, address: str, port: int) -> None:
        if self.needs_key:
            return
        if not ipaddress.ip_address(address).is_loopback:
            log.warning("Listening on %s with no --api-key: anyone who can reach this port can use it", address)
        elif not self.tls and "*" not in self._hosts:
            self._unguarded_port = port

    def identify(self, http: web.BaseRequest) -> Caller:
        """Keys are looked up by their digests, so the time that it takes says nothing about a key's text."""
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        for offer in (token.strip() if scheme.lower() == "bearer" else "", http.headers.get("X-Api-Key", "")):
            if offer and (caller := self._callers.get(key_digest(offer))):
                return caller
        return self._keyless

    def find_owner(self, owner: str) -> Caller | None:
        """The caller that a stored response belongs to, if it may still use this server."""
        callers = self._callers.values() if self.needs_key else [self._keyless]
        return next((caller for caller in callers if caller.owner == owner), None)

    def check(self, http: web.BaseRequest, caller: Caller, needed: Level) -> None:
        """Raises `RequestError`, before any of the body is read, if the caller may not use the route."""
        if needed > Level.PUBLIC:
            self._check_host(http)
        # CORS only hides the answer from a foreign page. A form's POST would still be carried out.
        if http.method == "POST" and _is_from_other_site(http) and not self._allows_origin(http):
            raise RequestError("This page's origin is not among the server's --allowed-origins.", status=403)
        if caller.key and caller.level < needed:
            problem = f"This route is for admins, and the key {caller.name} lacks `admin: true` in --keys-file."
            raise RequestError(problem, status=403, code="insufficient_permissions")
        if caller.level < needed:
            raise RequestError(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`.",
                status=401,
                code="invalid_api_key",
            )

    def preflight(self, http: web.BaseRequest) -> web.Response | None:
        """The answer to a browser that asks what it may send, which it does without the key."""
        if http.method != "OPTIONS" or not self._allows_origin(http):
            return None
        asked = http.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": asked if asked.isascii() and asked.isprintable() else "",
            "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers | self.cors_headers(http))

    def cors_headers(self, http: web.BaseRequest) -> dict[str, str]:
        headers = {"Vary": "Origin"} if self._origins else {}
        if self._allows_origin(http):
            headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else http.headers["Origin"]
            headers["Access-Control-Expose-Headers"] = "*"
        return headers

    def _check_host(self, http: web.BaseRequest) -> None:
        """Refuse DNS rebinding, where a site points its own name at 127.0.0.1 so that its pages count as this server's.

        Such a page must call this server's own port, and its browser says so in Host. A reverse proxy that passes its
        clients' Host on has a port of its own. No X-Forwarded header proves anything, since the page could send it.
        """
        name, port = _split_host(http.headers.get("Host", ""))
        if port == self._unguarded_port and not (name in self._hosts or _is_local_name(name)):
            raise RequestError(
                f"This server has no API key, so it does not answer to the name {shorten(name)!r}, which any web site"
                " could point at it. Call it as localhost, or start it with --allowed-hosts NAME or --api-key.",
                status=403,
            )

    def _allows_origin(self, http: web.BaseRequest) -> bool:
        return "Origin" in http.headers and not self._origins.isdisjoint(("*", http.headers["Origin"].lower()))


def _split_host(host: str) -> tuple[str, int]:
    match = HOST.fullmatch(host.lower())
    assert match is not None
    return match[1].strip("[]").removesuffix("."), int(match[2] or 80)


def _is_local_name(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "" or f".{name}".endswith(LOCAL_DOMAINS)
    return True


def _is_from_other_site(http: web.BaseRequest) -> bool:
    """Browsers send Origin with every POST, but Sec-Fetch-Site only to HTTPS and to localhost."""
    if site := http.headers.get("Sec-Fetch-Site"):
        return site in ("cross-site", "same-site")
    # Behind a proxy, Host may not be what the browser called. Baton's own page therefore sends X-Requested-With,
    # which another site's page can add only after a preflight.
    if "Origin" not in http.headers or "X-Requested-With" in http.headers:
        return False
    origin_host = http.headers["Origin"].lower().partition("://")[2]
    return origin_host not in (
        http.headers[name].lower() for name in ("Host", "X-Forwarded-Host") if name in http.headers
    )


def hide_malformed_requests(record: logging.LogRecord) -> bool:
    """A filter for aiohttp's log, which quotes the line that it could not parse. That line may hold a key."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args = "Refused a request that is not valid HTTP (%s)", (type(record.exc_info[1]).__name__,)
        record.exc_info, record.levelno, record.levelname = None, logging.WARNING, "WARNING"
    return True
