"""TGI's shape for an error. Its clients pick an exception by `error_type`."""

from aiohttp import web

from baton_api.http.exchange import json_response
from baton_shared.errors import RequestError

VALIDATION = (422, "validation", "Input validation error: ")
# By Baton's status: TGI's status, its name for the error, and how its message starts.
KINDS = {
    400: VALIDATION,
    404: VALIDATION,  # an adapter_id that is not loaded
    401: (401, "unauthorized", ""),
    403: (403, "forbidden", ""),
    429: (429, "overloaded", "Model is overloaded. "),
    500: (424, "generation", "Request failed during generation: "),
    503: (503, "generation", "Request failed during generation: "),
}


def error_body(error: RequestError) -> dict[str, str]:
    _, kind, start = KINDS.get(error.status, VALIDATION)
    return {"error": start + error.message, "error_type": kind}


def error_response(error: RequestError) -> web.Response:
    return json_response(error_body(error), KINDS[error.status][0] if error.status in KINDS else error.status)
