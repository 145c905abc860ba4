"""Anthropic's Messages API: POST /v1/messages and /v1/messages/count_tokens."""

from aiohttp import web

from baton_api.dialects.anthropic.conversation import to_chat
from baton_api.dialects.anthropic.fields import CountBody, MessagesBody
from baton_api.dialects.anthropic.reply import MessageReply, error_response
from baton_api.http.exchange import Dialect, Exchange, Route, json_response


async def create(exchange: Exchange) -> web.StreamResponse:
    """Answer a conversation."""
    body = await exchange.read(MessagesBody)
    exchange.use_client_id(body.request_id)
    request = body.to_request([to_chat(body)], input_param="messages")
    generation = exchange.generate(await exchange.find_model(body.model), request)
    return await MessageReply(exchange, generation.model.name, body).send(generation)


async def count_tokens(exchange: Exchange) -> web.Response:
    """Count the tokens of a conversation's prompt."""
    body = await exchange.read(CountBody)
    model = await exchange.find_model(body.model)
    return json_response({"input_tokens": len(await model.tokenize(to_chat(body)))})


DIALECT = Dialect(
    [
        Route("POST", "/v1/messages", create, MessagesBody),
        Route("POST", "/v1/messages/count_tokens", count_tokens, CountBody),
    ],
    error_response,
)
