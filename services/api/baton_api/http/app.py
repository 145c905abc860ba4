"""Builds the web application from the table of dialects, and turns each failure into its dialect's error."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from baton_api.core import Core
from baton_api.dialects import DIALECTS
from baton_api.http.access import Access, is_public
from baton_api.http.exchange import Dialect, Exchange, Route
from baton_api.http.large import send_if_large
from baton_api.http.openapi import openapi_route
from baton_api.validation import shorten
from baton_shared.errors import RequestError

RETRY_AFTER_SECONDS = 1

Trace: TypeAlias = Callable[[Exchange], None]


def build_app(core: Core, access: Access, trace: Trace | None) -> web.Application:
    app = web.Application(client_max_size=core.settings.max_body_bytes)
    description = Dialect([openapi_route(DIALECTS, access.needs_key)], DIALECTS[0].error_response)
    table: dict[tuple[str, str], list[tuple[Dialect, Route]]] = {}
    for dialect in (*DIALECTS, description):
        for route in dialect.routes:
            for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
                table.setdefault((method, route.path), []).append((dialect, route))
    for (method, path), candidates in table.items():
        app.router.add_route(method, path, partial(_handle, core, candidates, trace))
    dialects = {route: candidates[0][0] for route, candidates in table.items()}
    app.middlewares.extend([_guard(core, access, dialects), _explain_wrong_routes])
    app.on_response_prepare.append(access.add_cors_headers)
    return app


def _guard(core: Core, access: Access, dialects: dict[tuple[str, str], Dialect]) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        path = resource.canonical if resource else ""
        if (preflight := access.preflight(request)) is not None:
            return preflight
        try:
            if not is_public(request.method, path):
                access.check(request)
        except RequestError as error:
            core.metrics.count_error(error.status)
            return _error_response(dialects.get((request.method, path), DIALECTS[0]), error)
        return await handler(request)

    return guard


async def _handle(
    core: Core, candidates: list[tuple[Dialect, Route]], trace: Trace | None, http: web.Request
) -> web.StreamResponse:
    dialect, route = candidates[0]
    with core.admission.ticket() as ticket:
        exchange = Exchange(core, http, ticket)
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
        if core.draining:
            response.force_close()
        if response.prepared:
            return response
        response.headers["X-Request-Id"] = exchange.id
        return await send_if_large(http, response, core.settings.send_timeout)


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


@web.middleware
async def _explain_wrong_routes(request: web.Request, handler: Handler) -> web.StreamResponse:
    refusal = request.match_info.http_exception
    if refusal is None:
        return await handler(request)
    allowed = refusal.headers.get("Allow")
    advice = f"Use {allowed}." if allowed else "OpenAI clients need a base URL that ends in /v1."
    message = f"There is no route {request.method} {shorten(request.rel_url.raw_path)}. {advice}"
    response = DIALECTS[0].error_response(RequestError(message, status=refusal.status))
    if allowed:
        response.headers["Allow"] = allowed
    return response
