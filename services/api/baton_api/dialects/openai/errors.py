"""OpenAI's shape for an error."""

from typing import Any

from aiohttp import web

from baton_api.http.exchange import json_response
from baton_shared.errors import RequestError

TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_message(error: RequestError) -> str:
    """Claude Code and LangChain look for these words to know that they must shorten the conversation."""
    return f"prompt is too long: {error.message}" if error.code == "context_length_exceeded" else error.message


def error_body(error: RequestError) -> dict[str, Any]:
    kind = TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error_message(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(error: RequestError) -> web.Response:
    return json_response(error_body(error), error.status)
