"""Serves the web page from the package's own files."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from baton_api.access import Level
from baton_api.dialects.openai.errors import error_response
from baton_api.http.exchange import Dialect, Exchange, Route
from baton_shared.errors import RequestError

MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",  # the licences of the libraries
}
FILES = {
    folder + file.name: (file.read_bytes(), MEDIA_TYPES[suffix])
    for folder in ("", "vendor/")
    for file in (files("baton_api") / "web" / folder).iterdir()
    if (suffix := PurePath(file.name).suffix) in MEDIA_TYPES
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",  # data: is for what the user attaches
    "media-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With no policy allowed, the browser refuses to parse any string as HTML.
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade could leave a browser with modules of two versions
}


async def page(exchange: Exchange) -> web.Response:
    """The web page. TGI's clients use this path as a health check, so all but browsers get the status of /health."""
    is_browser = "text/html" in exchange.http.headers.get("Accept", "")
    return _file("index.html", 200 if is_browser or exchange.server.state == "ready" else 503)


async def static(exchange: Exchange) -> web.Response:
    """One of the web page's files."""
    return _file(exchange.path_values["name"], 200)


def _file(name: str, status: int) -> web.Response:
    if name not in FILES:
        raise RequestError("The web page has no such file.", status=404)
    body, media_type = FILES[name]
    return web.Response(body=body, status=status, content_type=media_type, charset="utf-8", headers=HEADERS)


DIALECT = Dialect(
    [
        Route("GET", "/", page, level=Level.PUBLIC, is_polled=True),
        Route("GET", "/static/{name:.+}", static, level=Level.PUBLIC, is_polled=True),
    ],
    error_response,
)
