"""One HTTP request as a dialect's handler sees it, and the way that a dialect declares its routes."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import msgspec
from aiohttp import web

from baton_api.access import Level
from baton_api.admission import Ticket
from baton_api.generation.deployment import ServedModel
from baton_api.generation.generation import Generation
from baton_api.generation.loader import Lease, LoadableModel
from baton_api.generation.request import Request
from baton_api.generation.stats import RequestStats
from baton_api.http.body import LARGE_BODY_BYTES, check_shape, parse_json
from baton_api.http.fields import IGNORED_FIELDS_HEADER, Body, parse_fields, report_ignored
from baton_api.request_log import RequestRecord, log_request
from baton_api.scrape import load_report
from baton_api.server import Server
from baton_api.validation import shorten
from baton_shared.errors import RequestError

log = logging.getLogger(__name__)

Json: TypeAlias = dict[str, Any]

UPLOAD_SILENCE_SECONDS = 60.0
MIN_UPLOAD_RATE = 10_000  # bytes a second as they are sent, after the first `UPLOAD_SILENCE_SECONDS`
MAX_LOGGED_ERROR = 1000  # characters
REQUEST_ID = re.compile(r"[!-~]{1,128}")  # what is safe in a header and in a log line


class Exchange:
    """The request's body, id and share of the admission limits, and the headers and statistics of its response."""

    def __init__(self, server: Server, http: web.BaseRequest, ticket: Ticket, path_values: dict[str, str]) -> None:
        self.server = server
        self.http = http
        self.ticket = ticket
        self.path_values = path_values  # of the placeholders in the route's path
        self.id = uuid.uuid4().hex
        self.use_client_id(None)
        self.headers: dict[str, str] = {}  # for the response, whether it is whole, streamed or an error
        self.arrived_at = time.monotonic()
        self.stats: RequestStats | None = None  # of its generation
        self.failure: RequestError | None = None
        self.logged_id: str | None = None  # of the response
        self._deployment = server.default_deployment  # whose metrics count a failure
        self._fields: dict[str, Any] | None = None
        self._has_large_body = False  # A thread then works on it, so that other requests go on meanwhile.
        self._ignored: dict[str, str] = {}
        self._record = ticket.record
        self._leases: dict[LoadableModel, Lease] = {}

    def response_id(self, prefix: str) -> str:
        """The `id` in the response's body. The log line has it too."""
        self.logged_id = prefix + self.id
        return self.logged_id

    def use_client_id(self, from_body: str | None) -> None:
        """Use the client's own request id, if it sent one. As in vLLM, the header wins over the body."""
        if REQUEST_ID.fullmatch(given := self.http.headers.get("X-Request-Id") or from_body or ""):
            self.id = given

    @property
    def response_headers(self) -> dict[str, str]:
        load = load_report(self._deployment, self.http.headers.get("endpoint-load-metrics-format", ""))
        closing = {} if self.server.is_accepting else {"Connection": "close"}
        return self.headers | load | closing | self.ticket.rate_limit_headers | {"X-Request-Id": self.id}

    async def read(self, kind: type[Body]) -> Body:
        fields = await self.peek()
        self._fields = None  # The raw fields would otherwise stay in memory until the response ends.
        return await asyncio.to_thread(self.parse, fields, kind) if self._has_large_body else self.parse(fields, kind)

    def parse(self, fields: dict[str, Any], kind: type[Body]) -> Body:
        body, ignored = parse_fields(fields, kind, self.server.settings.strict_fields)
        if ignored:
            self.ignore_fields(ignored)
        return body

    def ignore_fields(self, reasons: dict[str, str]) -> None:
        """Tell the client and the operator that these fields of the body have no effect."""
        self._ignored |= reasons
        self.headers[IGNORED_FIELDS_HEADER] = report_ignored(self._ignored)

    async def peek(self) -> dict[str, Any]:
        """The body's fields, without using them up: `read` still gets them."""
        if self._fields is None:
            raw = await self.read_bytes()
            self._has_large_body = len(raw) >= LARGE_BODY_BYTES
            if self._has_large_body:
                self.ticket.hold_bytes(await asyncio.to_thread(check_shape, raw))
                self._fields = await asyncio.to_thread(parse_json, raw)
            else:
                check_shape(raw)
                self._fields = parse_json(raw)
        return self._fields

    async def read_bytes(self) -> bytes:
        """Read the body and admit the request. Until it has all come, only its bytes count against the limits."""
        limit = self.server.settings.max_body_bytes
        chunks: list[bytes] = []
        size = 0
        self.ticket.hold_bytes(sum(len(name) + len(value) for name, value in self.http.raw_headers))
        while max(size, self.http.content_length or 0) <= limit:
            if not (chunk := await self._read_chunk()):
                self.ticket.hold_request()
                return b"".join(chunks)
            self.ticket.hold_bytes(len(chunk))
            chunks.append(chunk)
            size += len(chunk)
            if size >= LARGE_BODY_BYTES:
                await asyncio.sleep(0)  # The next chunk of a compressed body is ready at once.
        raise RequestError(f"The body is larger than {limit} bytes (--max-body-bytes).", status=413)

    async def find_model(self, name: str | None) -> ServedModel:
        """The model, bound to this request: whatever is asked of it counts as the caller's work."""
        model, ticket = await self.server.find_model(name, self.ticket.caller.may_use_any), self.ticket
        self._deployment = model.deployment
        ticket.record.model, ticket.record.adapter = model.deployment.names[0], model.name if model.adapter else None
        ticket.caller.require_model(model.name, model.key_names)
        lease, loader, loadable = None, self.server.catalog.loader, model.deployment.loadable
        if loader and loadable:
            if loadable.state != "loaded":
                ticket.begin()  # Even a GET may now swap models, so it counts against its key's limits.
            lease = self._leases.setdefault(loadable, Lease(loader, loadable))
        return replace(model, tenant=ticket.tenant, cache_group=ticket.caller.cache_group, lease=lease)

    def release_models(self) -> None:
        """The request has no more work for them, so they may be unloaded."""
        seconds = self.ticket.record.seconds
        for lease in self._leases.values():
            seconds["no_engine"] = max(seconds.get("no_engine", 0.0), lease.waited)  # A generation has counted it too.
            lease.release()

    @property
    def is_admin(self) -> bool:
        return self.ticket.caller.level >= Level.ADMIN

    def require_admin(self) -> None:
        """For a route that changes the server only with some bodies."""
        self.server.access.check(self.http, self.ticket.caller, Level.ADMIN)

    def hand_over(self) -> ExitStack:
        """For work that outlives the connection, and logs its own line: the ticket and the models stay held."""
        held = ExitStack()
        held.enter_context(self.server.admission.holding(self.ticket))
        while self._leases:
            held.callback(self._leases.popitem()[1].release)
        self._record = RequestRecord(self._record.model, self._record.adapter)
        return held

    def may_use(self, model: ServedModel) -> bool:
        return self.ticket.caller.may_use_any(model.key_names)

    def generate(self, model: ServedModel, request: Request) -> Generation:
        generation = Generation(model, request, self.ticket)
        self.stats = generation.stats
        return generation

    def note_failure(self, error: Exception) -> RequestError:
        """Count a failure, and return the error that the client is to get."""
        if not isinstance(error, RequestError):
            log.error("Request %s failed with an internal error", self.id, exc_info=error)
            error = RequestError(f"The server had an internal error; its log has it under {self.id}.", status=500)
        self._deployment.metrics.count_error(error.status)
        self.failure = error
        return error

    def close(self, status: int, is_polled: bool) -> None:
        """Count the request for its key, and log it. A stream that ended with an error counts with that status."""
        http, failure = self.http, self.failure
        status = failure.status if failure else status
        level = logging.WARNING if status == 500 else logging.INFO
        if is_polled and failure is None:
            level = logging.DEBUG
        else:
            self.ticket.usage.statuses[status] += 1
        if log.isEnabledFor(level) and (status == 500 or not self.server.settings.disable_log_requests):
            fields = {
                "request_id": self.id,
                "response_id": self.logged_id,
                "method": http.method,
                "route": shorten(http.rel_url.raw_path),
                "status": status,
                "caller": self.ticket.caller.name,
                "client": http.remote or None,
                "forwarded_for": shorten(http.headers.get("X-Forwarded-For", "")) or None,
                "seconds": time.monotonic() - self.arrived_at,
                "error": failure.message[:MAX_LOGGED_ERROR] if failure else None,
            }
            log_request(level, self._record, fields)

    async def _read_chunk(self) -> bytes:
        content = self.http.content
        if content.at_eof() and content.exception() is None:
            return b""
        behind = time.monotonic() - self.arrived_at - content.total_raw_bytes / MIN_UPLOAD_RATE
        try:
            async with asyncio.timeout(UPLOAD_SILENCE_SECONDS - max(0.0, behind)):
                return await content.readany()
        except TimeoutError:
            problem = (
                f"The body stopped coming, or fell {UPLOAD_SILENCE_SECONDS:g} s behind {MIN_UPLOAD_RATE:,} bytes/s."
            )
            raise RequestError(problem, status=408) from None
        except (web.RequestPayloadError, ConnectionError):
            raise RequestError("The body is cut short, or is not encoded as its headers say.") from None


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[[Exchange], Awaitable[web.StreamResponse]]  # its docstring describes the route
    body: type[msgspec.Struct] | None = None  # what the handler reads
    if_body_has: str | None = None  # a field; a body with it comes here and not to an earlier route of this path
    level: Level = Level.USER
    is_polled: bool = False  # by probes, scrapers or the web page; no rate limit counts it, and it is logged at debug


@dataclass(frozen=True)
class Dialect:
    routes: Sequence[Route]
    error_response: Callable[[RequestError], web.Response]


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
