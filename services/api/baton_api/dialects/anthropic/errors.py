"""Anthropic's shape for an error."""

from typing import Any

from aiohttp import web

from baton_api.http.exchange import json_response
from baton_shared.errors import RequestError

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    # Claude Code looks for these words to know that it must compact the conversation.
    start = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": start + error.message}}


def error_response(error: RequestError) -> web.Response:
    return json_response(error_body(error), error.status)
