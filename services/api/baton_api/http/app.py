"""Builds the web application from the table of dialects, and turns each failure into its dialect's error."""

from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_api.core import Core
from baton_api.dialects import DIALECTS
from baton_api.http.exchange import Dialect, Exchange, Route
from baton_api.validation import shorten
from baton_shared.errors import RequestError

RETRY_AFTER_SECONDS = 1


def build_app(core: Core) -> web.Application:
    app = web.Application(client_max_size=core.settings.max_body_bytes)
    for dialect in DIALECTS:
        for route in dialect.routes:
            app.router.add_route(route.method, route.path, partial(_handle, core, dialect, route))
            if route.method == "GET":
                app.router.add_route("HEAD", route.path, partial(_handle, core, dialect, route))
    app.middlewares.append(_explain_wrong_routes)
    return app


async def _handle(core: Core, dialect: Dialect, route: Route, http: web.Request) -> web.StreamResponse:
    with core.admission.ticket() as ticket:
        exchange = Exchange(core, http, ticket)
        try:
            response = await route.handler(exchange)
        except Exception as error:
            response = _error_response(dialect, exchange.explain(error))
    if core.draining:
        response.force_close()
    if not response.prepared:
        response.headers["X-Request-Id"] = exchange.id
    return response


def _error_response(dialect: Dialect, error: RequestError) -> web.Response:
    response = dialect.error_response(error)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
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
