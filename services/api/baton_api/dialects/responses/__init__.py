"""OpenAI's Responses API, with no state: each request brings its whole conversation."""

from aiohttp import web

from baton_api.dialects.openai.errors import error_response
from baton_api.dialects.responses.conversation import to_chat
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.dialects.responses.reply import ResponseReply
from baton_api.dialects.responses.tools import Toolbox
from baton_api.http.exchange import Dialect, Exchange, Route, json_response


async def create(exchange: Exchange) -> web.StreamResponse:
    """Answer a conversation."""
    body = await exchange.read(ResponsesBody)
    exchange.use_client_id(body.request_id)
    toolbox = Toolbox(body)
    # `output_messages` is made of the tokens' own bytes, which come only with logprobs.
    needs_logprobs = body.wants_logprobs or body.enable_response_messages
    request = body.to_request(
        [to_chat(body, toolbox)],
        logprobs=body.top_logprobs if needs_logprobs else None,
        echo=body.enable_response_messages,
        input_param="input",
    )
    generation = exchange.generate(await exchange.find_model(body.model), request)
    return await ResponseReply(exchange, generation, body, toolbox).send()


async def count_tokens(exchange: Exchange) -> web.Response:
    """Count the tokens of a conversation's prompt."""
    body = await exchange.read(ResponsesBody)
    model = await exchange.find_model(body.model)
    token_ids = await model.tokenize(to_chat(body, Toolbox(body)))
    return json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})


DIALECT = Dialect(
    [
        Route("POST", "/v1/responses", create, ResponsesBody),
        Route("POST", "/v1/responses/input_tokens", count_tokens, ResponsesBody),
    ],
    error_response,
)
