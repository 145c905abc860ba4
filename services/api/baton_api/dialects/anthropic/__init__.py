"""Anthropic's Messages API."""

from baton_api.dialects.anthropic import messages
from baton_api.dialects.anthropic.errors import error_response
from baton_api.dialects.anthropic.fields import CountBody, MessagesBody
from baton_api.http.exchange import Dialect, Route

DIALECT = Dialect(
    [
        Route("POST", "/v1/messages", messages.create, MessagesBody),
        Route("POST", "/v1/messages/count_tokens", messages.count_tokens, CountBody),
    ],
    error_response,
)
