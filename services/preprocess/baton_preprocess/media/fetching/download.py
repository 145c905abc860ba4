"""Downloads one http(s) URL: hop by hop, each one guarded, with retries, and all within one deadline."""

import asyncio
import os
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import aiohttp
import certifi
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from baton_preprocess.media.budget import Reservation
from baton_preprocess.media.fetching.guards import HostGuard, Refused, Resolver, literal_address, plain_host, resolve
from baton_preprocess.media.fetching.proxies import Proxy, choose_proxy
from baton_shared.errors import RequestError, StartupError
from baton_shared.hosts import socket_family
from baton_shared.settings.media import MediaSettings

MAX_URL_LENGTH = 16_384
MAX_HEADER_BYTES = 65_536
MAX_REDIRECTS = 10
REDIRECTS = {301, 302, 303, 307, 308}
TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
RETRY_PAUSES = (0.2, 0.8)  # seconds
LOOKUP_SECONDS_WITH_PROXY = 2.0  # behind a proxy, local DNS often never answers for outside names

RESOLVING, CONNECTING, WAITING, READING = "looking up the name", "connecting", "waiting for an answer", "downloading"


class Downloader:
    def __init__(
        self, settings: MediaSettings, environment: Mapping[str, str] = os.environ, resolver: Resolver = resolve
    ) -> None:
        self.settings = settings
        self.environment = environment
        self.resolver = resolver
        self.guard = HostGuard(settings.allow_private_media, settings.allowed_media_domains)
        self.headers = {"User-Agent": _user_agent(), "Accept-Encoding": "identity"}
        self.tls = ssl.create_default_context()
        self.tls.load_verify_locations(certifi.where())  # Slim images and python.org's builds have no system store.
        if bundle := settings.media_ca_bundle:
            try:
                self.tls.load_verify_locations(*((None, bundle) if os.path.isdir(bundle) else (bundle,)))  # noqa: PTH112
            except OSError as error:
                raise StartupError(
                    f"The CA bundle {bundle} (--media-ca-bundle, REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE) cannot be"
                    f" read: {error.strerror}."
                ) from None

    async def download(self, url: str, reservation: Reservation) -> bytes:
        """Bytes are added to `reservation` as they arrive. The caller releases those that are returned."""
        try:
            target = _web_url(url)
        except Refused as error:
            raise RequestError(f"{error}.") from None
        return await _Download(self, target, reservation).run()


class _Failed(Exception):
    def __init__(self, reason: str, transient: bool = False, status: int = 400) -> None:
        super().__init__(reason)
        self.transient = transient
        self.status = status


class _Download:
    """One download. It keeps its current URL, proxy and phase, so that an error can name them."""

    def __init__(self, downloader: Downloader, url: URL, reservation: Reservation) -> None:
        self._downloader = downloader
        self._url = url
        self._reservation = reservation
        self._proxy: Proxy | None = None
        self._phase = RESOLVING

    async def run(self) -> bytes:
        seconds = self._downloader.settings.media_timeout
        try:
            async with asyncio.timeout(seconds):
                for _ in range(MAX_REDIRECTS + 1):
                    answer = await self._hop_with_retries()
                    if isinstance(answer, bytes):
                        return answer
                    self._url = answer
                raise _Failed(f"it redirects more than {MAX_REDIRECTS} times")
        except TimeoutError:
            raise self._error(f"it timed out after {seconds:g} s (--media-timeout)", "media_timeout") from None
        except Refused as error:
            raise self._error(str(error), "media_refused") from None
        except _Failed as error:
            raise self._error(str(error), "media_unreachable", error.status) from None

    async def _hop_with_retries(self) -> bytes | URL:
        for pause in RETRY_PAUSES:
            try:
                return await self._hop()
            except _Failed as error:
                if not error.transient:
                    raise
            await asyncio.sleep(pause)
        return await self._hop()

    async def _hop(self) -> bytes | URL:
        """The body, or where it has moved."""
        downloader = self._downloader
        self._phase, self._proxy = RESOLVING, None
        self._proxy = choose_proxy(self._url, downloader.environment)
        try:
            addresses = await self._addresses_to_dial()
            self._phase = CONNECTING
            trace = aiohttp.TraceConfig()
            trace.on_connection_create_end.append(self._on_connected)
            async with (
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(
                        resolver=_PinnedResolver(addresses), ssl=downloader.tls, force_close=True
                    ),
                    headers=downloader.headers,
                    timeout=aiohttp.ClientTimeout(),
                    trace_configs=[trace],
                    max_field_size=MAX_HEADER_BYTES,
                ) as session,
                session.get(self._url, allow_redirects=False, proxy=self._proxy.url if self._proxy else None) as answer,
            ):
                return await self._read(answer)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _explain(error) from None

    async def _addresses_to_dial(self) -> list[str]:
        """The name is looked up once, so the addresses that are checked are the ones that are dialled."""
        guard, host = self._downloader.guard, plain_host(self._url)
        guard.check_name(host)
        if self._proxy is None:
            addresses = await self._look_up(host)
            guard.check_addresses(addresses)
            return addresses
        if guard.checks_addresses:
            with suppress(OSError):  # A name that is not known here is left to the proxy.
                async with asyncio.timeout(min(LOOKUP_SECONDS_WITH_PROXY, self._downloader.settings.media_timeout / 4)):
                    guard.check_addresses(await self._look_up(host))
        return await self._look_up(plain_host(self._proxy.url))

    async def _look_up(self, host: str) -> list[str]:
        address = literal_address(host)
        return [address] if address else await self._downloader.resolver(host)

    async def _on_connected(self, *_: Any) -> None:
        self._phase = WAITING

    async def _read(self, answer: aiohttp.ClientResponse) -> bytes | URL:
        if answer.status in REDIRECTS and "Location" in answer.headers:
            return self._url.join(_web_url(answer.headers["Location"], relative=True))
        if not 200 <= answer.status < 300:
            raise _Failed(f"the answer was HTTP {answer.status}", transient=answer.status in TRANSIENT_STATUSES)
        self._phase = READING
        chunks: list[bytes] = []
        limit, size = self._downloader.settings.max_media_bytes, 0
        try:
            while max(size, answer.content_length or 0) <= limit:
                if not (chunk := await answer.content.readany()):
                    return b"".join(chunks)
                self._reservation.add(len(chunk))
                chunks.append(chunk)
                size += len(chunk)
                await asyncio.sleep(0)  # A read that finds data waiting does not yield by itself.
            raise _Failed(f"the file is larger than {limit} bytes (--max-media-bytes)", status=413)
        except Exception:
            self._reservation.release(size)  # A retry starts from the first byte.
            raise

    def _error(self, reason: str, code: str, status: int = 400) -> RequestError:
        """Names the host alone, since the rest of a URL may be a secret."""
        route = f"through {self._proxy}" if self._proxy else "no proxy in use"
        message = f"could not fetch from {plain_host(self._url)[:255]} while {self._phase} ({route}): {reason}."
        if not self._proxy and self._phase in (RESOLVING, CONNECTING) and code != "media_refused":
            message += f" If the server needs a proxy, set {self._url.scheme.upper()}_PROXY there."
        if status != 413:
            message += " A data: URL needs no download."
        return RequestError(message, status=status, code=code)


class _PinnedResolver(AbstractResolver):
    """Answers with the addresses that were checked, whatever DNS would say by now."""

    def __init__(self, addresses: list[str]) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
        families = {each: socket_family(each) for each in self._addresses}
        return [
            ResolveResult(hostname=host, host=address, port=port, family=own, proto=0, flags=socket.AI_NUMERICHOST)
            for address, own in families.items()
        ]

    async def close(self) -> None:
        pass


def _web_url(text: str, relative: bool = False) -> URL:
    """A URL that is already encoded is sent unchanged, since a signature may cover its exact characters."""
    subject = "it redirects to a URL that" if relative else "the URL"
    if len(text) > MAX_URL_LENGTH:
        raise Refused(f"{subject} has more than {MAX_URL_LENGTH} characters")
    with suppress(ValueError):
        url = URL(text.strip())
        if text.isascii() and text.isprintable() and " " not in text:
            given = URL(text, encoded=True)
            url = URL.build(
                scheme=url.scheme,
                authority=url.raw_authority,
                path=given.raw_path,
                query_string=given.raw_query_string,
                encoded=True,
            )
        if (url.scheme in ("http", "https") and plain_host(url) and url.port) or (relative and not url.scheme):
            return url
    raise Refused(f"{subject} is not a valid http or https URL")


def _explain(error: Exception) -> _Failed:
    """aiohttp's own messages are not used: they quote the URL, and the proxy's URL with its password."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            problem = getattr(error.certificate_error, "verify_message", "it is not trusted")
            return _Failed(f"its certificate was refused ({problem}); a private CA goes in --media-ca-bundle")
        case aiohttp.ClientSSLError():
            return _Failed("the TLS handshake failed")
        case aiohttp.ClientHttpProxyError():
            return _Failed(f"the proxy answered HTTP {error.status}", transient=error.status in TRANSIENT_STATUSES)
        case socket.gaierror():
            return _Failed(f"the name was not found ({error.strerror})", transient=error.errno == socket.EAI_AGAIN)
        case aiohttp.ClientPayloadError():
            return _Failed("the file was cut short", transient=True)
        case OSError() | aiohttp.ClientConnectionError():
            number = getattr(error, "errno", None)
            return _Failed(os.strerror(number).lower() if number else "the connection failed", transient=True)
        case ValueError():
            return _Failed("the URL is not valid")
    return _Failed("the answer was not valid HTTP")


def _user_agent() -> str:
    """Some hosts refuse an HTTP library's default."""
    try:
        return f"Baton/{version('baton-llm')}"
    except PackageNotFoundError:
        return "Baton/0"
