"""One HTTP request as a dialect's handler sees it, and the way that a dialect declares its routes."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec
from aiohttp import web

from baton_api.access import Level
from baton_api.admission import Ticket
from baton_api.generation.deployment import ServedModel
from baton_api.generation.generation import Generation
from baton_api.generation.request import Request
from baton_api.generation.stats import RequestStats
from baton_api.http.body import parse_json
from baton_api.http.fields import IGNORED_FIELDS_HEADER, Body, parse_fields, report_ignored
from baton_api.scrape import load_report
from baton_api.server import Server
from baton_shared.errors import RequestError

log = logging.getLogger(__name__)

Json: TypeAlias = dict[str, Any]

UPLOAD_SILENCE_SECONDS = 60.0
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
        self._deployment = server.default_deployment  # whose metrics count a failure
        self._fields: dict[str, Any] | None = None

    def use_client_id(self, from_body: str | None) -> None:
        """Use the client's own request id, if it sent one. As in vLLM, the header wins over the body."""
        if REQUEST_ID.fullmatch(given := self.http.headers.get("X-Request-Id") or from_body or ""):
            self.id = given

    @property
    def response_headers(self) -> dict[str, str]:
        load = load_report(self._deployment, self.http.headers.get("endpoint-load-metrics-format", ""))
        return self.headers | load | {"X-Request-Id": self.id}

    async def read(self, kind: type[Body]) -> Body:
        fields = await self.peek()
        self._fields = None  # The raw fields would otherwise stay in memory until the response ends.
        return self.parse(fields, kind)

    def parse(self, fields: dict[str, Any], kind: type[Body]) -> Body:
        body, ignored = parse_fields(fields, kind, self.server.settings.strict_fields)
        if ignored:
            self.headers[IGNORED_FIELDS_HEADER] = report_ignored(ignored)
        return body

    async def peek(self) -> dict[str, Any]:
        """The body's fields, without using them up: `read` still gets them."""
        if self._fields is None:
            self._fields = parse_json(await self.read_bytes())
        return self._fields

    async def read_bytes(self) -> bytes:
        """Read the body and admit the request. Until it has all come, only its bytes count against the limits."""
        limit = self.server.settings.max_body_bytes
        chunks: list[bytes] = []
        size = 0
        while max(size, self.http.content_length or 0) <= limit:
            if not (chunk := await self._read_chunk()):
                self.ticket.hold_request()
                return b"".join(chunks)
            self.ticket.hold_bytes(len(chunk))
            chunks.append(chunk)
            size += len(chunk)
        raise RequestError(f"The body is larger than {limit} bytes (--max-body-bytes).", status=413)

    async def find_model(self, name: str | None) -> ServedModel:
        model = await self.server.find_model(name)
        self._deployment = model.deployment
        return model

    def generate(self, model: ServedModel, request: Request) -> Generation:
        generation = Generation(model, request, self.id, self.ticket)
        self.stats = generation.stats
        return generation

    def note_failure(self, error: Exception) -> RequestError:
        """Count and log a failure, and return the error that the client is to get."""
        if not isinstance(error, RequestError):
            log.error("Request %s failed with an internal error", self.id, exc_info=error)
            error = RequestError(f"The server had an internal error; its log has it under {self.id}.", status=500)
        elif error.status == 500:
            log.warning("Request %s failed: %s", self.id, error.message)
        self._deployment.metrics.count_error(error.status)
        self.failure = error
        return error

    async def _read_chunk(self) -> bytes:
        try:
            async with asyncio.timeout(UPLOAD_SILENCE_SECONDS):
                return await self.http.content.readany()
        except TimeoutError:
            raise RequestError(f"The body stopped coming for {UPLOAD_SILENCE_SECONDS:g} s.", status=408) from None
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


@dataclass(frozen=True)
class Dialect:
    routes: Sequence[Route]
    error_response: Callable[[RequestError], web.Response]


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
