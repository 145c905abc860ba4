"""What the Messages and Responses dialects make of a request's fields, with no server."""

from baton_api.dialects.anthropic import conversation as messages_dialect
from baton_api.dialects.anthropic.fields import CountBody
from baton_api.dialects.responses import conversation as responses_dialect
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.dialects.responses.tools import Toolbox
from baton_api.http.fields import parse_fields


def chat_of(**fields):
    return messages_dialect.to_chat(parse_fields(fields, CountBody)[0])


def turns_of(**fields):
    body, _ = parse_fields(fields, ResponsesBody)
    return responses_dialect.to_chat(body, Toolbox(body)).turns
