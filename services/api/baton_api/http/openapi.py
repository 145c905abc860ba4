"""GET /openapi.json, generated from the table of routes and the types that their handlers read."""

from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web

from baton_api.access import Level
from baton_api.http.exchange import Dialect, Exchange, Route, json_response
from baton_api.http.fields import structs_within, undeclared_properties
from baton_api.http.routing import PLACEHOLDER, prefix_of
from baton_shared.messages.session import VERSION

RESPONSES = {
    "200": {"description": "The answer, as server-sent events if a stream was asked for."},
    "default": {"description": "An error, in the shape of the route's dialect."},
}
SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def openapi_route(dialects: Sequence[Dialect], needs_key: bool) -> Route:
    async def openapi(exchange: Exchange) -> web.Response:
        """Describe every route."""
        description = describe([route, *(each for dialect in dialects for each in dialect.routes)], needs_key)
        if root_path := prefix_of(exchange.server.settings.root_path):
            description["servers"] = [{"url": root_path}]
        return json_response(description)

    route = Route("GET", "/openapi.json", openapi)
    return route


def describe(routes: list[Route], needs_key: bool) -> dict[str, Any]:
    bodies = list(dict.fromkeys(route.body for route in routes if route.body))
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    for kind in structs_within(bodies):
        schemas[kind.__name__]["properties"] |= undeclared_properties(kind, schemas[kind.__name__]["properties"])
    sharing: dict[tuple[str, str], list[Route]] = {}
    for route in routes:
        sharing.setdefault((PLACEHOLDER.sub(r"{\1}", route.path), route.method.lower()), []).append(route)
    paths: dict[str, dict[str, Any]] = {}
    for (path, method), same in sharing.items():
        operation = _operation(path, same, [references[bodies.index(route.body)] for route in same if route.body])
        if needs_key and same[0].level > Level.PUBLIC:
            operation["security"] = [{scheme: []} for scheme in SECURITY]
        paths.setdefault(path, {})[method] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": VERSION},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": SECURITY},
    }


def _operation(path: str, routes: list[Route], bodies: list[dict[str, Any]]) -> dict[str, Any]:
    summary = " Or: ".join(route.handler.__doc__ or "" for route in routes)
    operation: dict[str, Any] = {"summary": summary, "responses": RESPONSES}
    if names := [name for name, _ in PLACEHOLDER.findall(path)]:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
        ]
    if bodies:
        schema = bodies[0] if len(bodies) == 1 else {"anyOf": bodies}
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return operation
