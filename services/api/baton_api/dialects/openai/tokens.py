"""POST /tokenize and /detokenize, as vLLM has them."""

from typing import Any, ClassVar

from aiohttp import web
from msgspec import Struct

from baton_api.dialects.openai.messages import Messages, to_chat
from baton_api.dialects.openai.tools import FunctionTool, to_tools
from baton_api.generation.request import TokenId
from baton_api.generation.sampling import check_token_ids
from baton_api.http.exchange import Exchange, json_response
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, Text


class TokenizeBody(Struct, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {"chat_template": []}

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: list[FunctionTool] = []
    add_special_tokens: bool | None = None  # by default, true for a prompt and false for messages
    return_token_strs: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[TokenId]


async def tokenize(exchange: Exchange) -> web.Response:
    """Give the token ids of a prompt or a conversation."""
    body = await exchange.read(TokenizeBody)
    model = await exchange.find_model(body.model)
    given: Chat | Text
    if body.messages is not None and body.prompt is None:
        given = to_chat(body.messages, body, body.add_special_tokens is True)
        given.tools = to_tools(body.tools)
    elif body.prompt is not None and body.messages is None:
        if body.tools:
            raise RequestError("tools go with messages, not with a prompt.", param="tools")
        given = Text(body.prompt, body.add_special_tokens is not False)
    else:
        raise RequestError("Send either prompt or messages.", param="prompt")
    prepared, _ = await model.preprocess(given, describe_tokens=body.return_token_strs)
    token_ids = prepared.prompt.token_ids
    exchange.ticket.hold_tokens(len(token_ids))
    return json_response(
        {
            "count": len(token_ids),
            "max_model_len": (await model.limits()).max_model_len,
            "tokens": token_ids,
            "token_strs": prepared.token_strings,
        }
    )


async def detokenize(exchange: Exchange) -> web.Response:
    """Give the text of token ids, special tokens included."""
    body = await exchange.read(DetokenizeBody)
    model = await exchange.find_model(body.model)
    check_token_ids(body.tokens, await model.limits(), "tokens")
    exchange.ticket.hold_tokens(len(body.tokens))
    tokens = await model.detokenize(body.tokens)
    return json_response({"prompt": "".join(token.text for token in tokens)})
