"""POST /v1/responses and /v1/responses/input_tokens."""

from aiohttp import web

from baton_api.dialects.json_text import json_text
from baton_api.dialects.notices import note_skipped
from baton_api.dialects.openai.constraints import ANY_OBJECT
from baton_api.dialects.openai.tools import add_thinking
from baton_api.dialects.responses.conversation import STATELESS, to_turns
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.dialects.responses.reply import ResponseReply
from baton_api.dialects.responses.tools import Toolbox
from baton_api.generation.request import Request, require_sendable
from baton_api.http.exchange import Exchange, json_response
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, Constraint


async def create(exchange: Exchange) -> web.StreamResponse:
    """Answer a conversation."""
    body = await exchange.read(ResponsesBody)
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include: logprobs are given only by chat and completions.", param="include")
    if body.max_output_tokens is not None:
        body.max_tokens = body.max_output_tokens
    toolbox = Toolbox(body)
    request = Request(
        inputs=[_chat(body, toolbox)],
        sampling=body,
        cache_salt=body.cache_salt,
        constraint=_constraint(body),
        stream=body.stream,
        input_param="input",
    )
    generation = exchange.generate(await exchange.find_model(body.model), request)
    return await ResponseReply(exchange, generation, body, toolbox).send()


async def count_tokens(exchange: Exchange) -> web.Response:
    """Count the tokens of a conversation's prompt."""
    body = await exchange.read(ResponsesBody)
    model = await exchange.find_model(body.model)
    token_ids = await model.tokenize(_chat(body, Toolbox(body)))
    return json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})


def _chat(body: ResponsesBody, toolbox: Toolbox) -> Chat:
    for name in ("previous_response_id", "conversation"):
        if getattr(body, name):
            raise RequestError(f"{name} is not supported. {STATELESS}.", param=name, code="unsupported_parameter")
    if body.text and body.text.verbosity:
        note_skipped("text.verbosity", "no model here has such a control")
    if body.reasoning and body.reasoning.summary:
        note_skipped("reasoning.summary", "reasoning is given in full")
    require_sendable(body.chat_template_kwargs, "chat_template_kwargs")
    chat = Chat(to_turns(body), template_kwargs=body.chat_template_kwargs)
    toolbox.offer(chat)
    add_thinking(chat, body.reasoning.effort if body.reasoning else None, None)
    return chat


def _constraint(body: ResponsesBody) -> Constraint | None:
    wanted = body.text.format if body.text else None
    if wanted is None or wanted.type == "text":
        return None
    schema = ANY_OBJECT if wanted.type == "json_object" else wanted.schema
    if schema is None:
        raise RequestError("text.format.schema is required.", param="text.format.schema")
    return Constraint("json_schema", json_text(schema), "text.format")
