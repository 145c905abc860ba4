"""OpenAI's Responses API, with no state: each request brings its whole conversation."""

from baton_api.dialects.openai.errors import error_response
from baton_api.dialects.responses import routes
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.http.exchange import Dialect, Route

DIALECT = Dialect(
    [
        Route("POST", "/v1/responses", routes.create, ResponsesBody),
        Route("POST", "/v1/responses/input_tokens", routes.count_tokens, ResponsesBody),
    ],
    error_response,
)
