"""Takes each HTTP request through access, admission and its route's handler, and gives errors in its dialect's form."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from aiohttp import HttpVersion11, web

from baton_api.access import Level
from baton_api.http.exchange import Dialect, Exchange, Route
from baton_api.http.openapi import openapi_route
from baton_api.http.routing import Resource, RouteTable
from baton_api.http.streaming import send_if_large
from baton_api.request_log import CLIENT_LEFT
from baton_api.server import Server
from baton_api.usage import RateLimited
from baton_shared.errors import RequestError

RETRY_AFTER_SECONDS = 1

Trace: TypeAlias = Callable[[Exchange], None]  # records a finished request as an OpenTelemetry span


class App:
    """The first dialect also formats the error for a route that does not exist."""

    def __init__(self, server: Server, dialects: Sequence[Dialect], trace: Trace | None = None) -> None:
        self._server = server
        self._trace = trace
        self._default_dialect = dialects[0]
        description = Dialect([openapi_route(dialects, server.access.needs_key)], dialects[0].error_response)
        self._routes = RouteTable([*dialects, description], server.settings.root_path)

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        access = self._server.access
        if (preflight := access.preflight(http)) is not None:
            return preflight
        if http.method == "GET" and http.path == self._routes.root_path:  # The page's links are relative to a slash.
            return web.Response(status=307, headers={"Location": f"{http.rel_url.raw_path}/"})
        resource, path_values = self._routes.find(http.rel_url.path_safe) or (None, {})
        candidates = resource.by_method.get(http.method, []) if resource else []
        with self._server.admission.ticket(access.identify(http)) as ticket:
            exchange, status = Exchange(self._server, http, ticket, path_values), CLIENT_LEFT
            exchange.headers |= access.cors_headers(http)
            try:
                response = await self._refuse(exchange, resource, candidates)
                if response is None:
                    response = await self._respond(exchange, candidates)
                if http.transport is not None and not http.transport.is_closing():
                    status = response.status
                return response
            finally:
                exchange.close(status, is_polled=bool(candidates) and candidates[0][1].is_polled)

    async def _refuse(
        self, exchange: Exchange, resource: Resource | None, candidates: list[tuple[Dialect, Route]]
    ) -> web.StreamResponse | None:
        """The response to a request that is refused for its head alone, or None."""
        http = exchange.http
        try:
            self._server.access.check(
                http, exchange.ticket.caller, candidates[0][1].level if candidates else Level.USER
            )
            if resource is None:
                raise self._routes.not_found(http.method, http.rel_url.raw_path)
            if not candidates:
                allowed = exchange.headers["Allow"] = ",".join(resource.by_method)
                raise RequestError(f"This route does not take {http.method}. Use {allowed}.", status=405)
            if http.method == "POST" and not candidates[0][1].is_polled:
                exchange.ticket.begin()
            await _meet_expectation(http)
        except RequestError as error:
            dialect = candidates[0][0] if candidates else self._default_dialect
            response = _error_response(dialect, exchange.note_failure(error))
            response.headers.update(exchange.response_headers)
            return response
        return None

    async def _respond(self, exchange: Exchange, candidates: list[tuple[Dialect, Route]]) -> web.StreamResponse:
        dialect, route = candidates[0]
        try:
            # Dialects share a few paths, such as /tokenize. A field of the body then says which one is meant.
            for other_dialect, other_route in candidates[1:]:
                if other_route.if_body_has in await exchange.peek():
                    dialect, route = other_dialect, other_route
            response = await route.handler(exchange)
        except Exception as error:
            response = _error_response(dialect, exchange.note_failure(error))
        finally:
            exchange.release_models()
            if self._trace and route.method == "POST":  # Probes and scrapes would drown the rest.
                self._trace(exchange)
        if self._server.draining:
            response.force_close()
        if response.prepared:
            return response
        response.headers.update(exchange.response_headers)
        return await send_if_large(exchange.http, response, self._server.settings.send_timeout)


async def _meet_expectation(http: web.BaseRequest) -> None:
    """Answer `Expect: 100-continue`, for which curl waits before it sends a large body."""
    expectation = http.headers.get("Expect")
    if not expectation or http.version != HttpVersion11:
        return
    if expectation.lower() != "100-continue":
        raise RequestError("The Expect header may only be 100-continue.", status=417)
    if http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _error_response(dialect: Dialect, error: RequestError) -> web.Response:
    response = dialect.error_response(error)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(
            error.retry_after if isinstance(error, RateLimited) else RETRY_AFTER_SECONDS
        )
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.status == 500:
        # The server has done its own retrying. The SDKs would otherwise send a poison request twice more.
        response.headers["X-Should-Retry"] = "false"
    return response
