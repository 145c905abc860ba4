"""Builds the web application from the table of dialects, and turns each failure into its dialect's error."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_api.http.exchange import Dialect, Exchange, Route
from baton_api.http.large import send_if_large
from baton_api.http.openapi import openapi_route
from baton_api.server import Server
from baton_api.validation import shorten
from baton_shared.errors import RequestError

RETRY_AFTER_SECONDS = 1

Trace: TypeAlias = Callable[[Exchange], None]
Candidates: TypeAlias = list[tuple[Dialect, Route]]  # those that share a method and a path


def build_app(server: Server, dialects: Sequence[Dialect], trace: Trace | None = None) -> web.Application:
    """The first dialect also words the error for a route that does not exist."""
    app = web.Application(client_max_size=server.settings.max_body_bytes)
    description = Dialect([openapi_route(dialects, server.access.needs_key)], dialects[0].error_response)
    table: dict[tuple[str, str], Candidates] = {}
    for dialect in (*dialects, description):
        for route in dialect.routes:
            for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
                table.setdefault((method, route.path), []).append((dialect, route))
    for (method, path), candidates in table.items():
        app.router.add_route(method, path, partial(_handle, server, candidates, trace))
    wrong_route = [(dialects[0], Route("*", "", _refuse_wrong_route))]

    @web.middleware
    async def handle_wrong_routes(http: web.Request, handler: Handler) -> web.StreamResponse:
        if http.match_info.http_exception is None:
            return await handler(http)
        response = await _handle(server, wrong_route, None, http)
        if allowed := http.match_info.http_exception.headers.get("Allow"):
            response.headers["Allow"] = allowed
        return response

    app.middlewares.append(handle_wrong_routes)
    app.on_response_prepare.append(server.access.add_cors_headers)
    return app


async def _handle(server: Server, candidates: Candidates, trace: Trace | None, http: web.Request) -> web.StreamResponse:
    if (preflight := server.access.preflight(http)) is not None:
        return preflight
    dialect, route = candidates[0]
    try:
        caller = server.access.check(http, route.level)
    except RequestError as error:
        server.default_deployment.metrics.count_error(error.status)
        return _error_response(dialect, error)
    with server.admission.ticket(caller) as ticket:
        exchange = Exchange(server, http, ticket)
        try:
            for other_dialect, other in candidates[1:]:
                if other.marker in await exchange.peek():
                    dialect, route = other_dialect, other
            response = await route.handler(exchange)
        except Exception as error:
            response = _error_response(dialect, exchange.explain(error))
        finally:
            if trace and route.method == "POST":  # Probes and scrapes would drown the rest.
                trace(exchange)
        if server.draining:
            response.force_close()
        if response.prepared:
            return response
        response.headers.update(exchange.response_headers)
        return await send_if_large(http, response, server.settings.send_timeout)


def _error_response(dialect: Dialect, error: RequestError) -> web.Response:
    response = dialect.error_response(error)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.status == 500:
        # The server has done its own retrying. The SDKs would otherwise send a poison request twice more.
        response.headers["X-Should-Retry"] = "false"
    return response


async def _refuse_wrong_route(exchange: Exchange) -> web.Response:
    http = exchange.http
    refusal = http.match_info.http_exception
    assert refusal is not None
    allowed = refusal.headers.get("Allow")
    advice = f"Use {allowed}." if allowed else "OpenAI clients need a base URL that ends in /v1."
    raise RequestError(
        f"There is no route {http.method} {shorten(http.rel_url.raw_path)}. {advice}", status=refusal.status
    )
