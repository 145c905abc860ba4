"""POST /tokenize and /detokenize, as vLLM and llama.cpp have them."""

import asyncio
from typing import Any, ClassVar

from aiohttp import web
from msgspec import Struct

from baton_api.dialects.openai.messages import Messages, to_chat
from baton_api.dialects.openai.tools import FunctionTool, to_tools
from baton_api.generation.request import TokenId, require_sendable
from baton_api.generation.sampling import check_token_ids
from baton_api.http.exchange import Exchange, json_response
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, Text
from baton_shared.model.text import read_json


class TokenizeBody(Struct, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {"chat_template": [], "mm_processor_kwargs": [{}]}

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: list[FunctionTool] = []
    add_special_tokens: bool | None = None  # by default, true for a prompt and false for messages
    return_token_strs: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def template_kwargs(self) -> dict[str, Any]:
        require_sendable(self.chat_template_kwargs, "chat_template_kwargs")
        return self.chat_template_kwargs


class LlamaCppTokenizeBody(Struct, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {"parse_special": [True]}

    model: str | None = None
    content: str
    add_special: bool = False
    with_pieces: bool = False


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[TokenId]


async def tokenize(exchange: Exchange) -> web.Response:
    """Give the token ids of a prompt or a conversation."""
    body = await exchange.read(TokenizeBody)
    model = await exchange.find_model(body.model)
    given: Chat | Text
    if body.messages is not None and body.prompt is None:
        given = to_chat(body.messages, body, body.add_special_tokens is True, "messages")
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


async def tokenize_content(exchange: Exchange) -> web.Response:
    """Give the token ids of `content`, as llama.cpp does."""
    body = await exchange.read(LlamaCppTokenizeBody)
    model = await exchange.find_model(body.model)
    prepared, _ = await model.preprocess(Text(body.content, body.add_special), describe_tokens=body.with_pieces)
    token_ids = prepared.prompt.token_ids
    exchange.ticket.hold_tokens(len(token_ids))
    if not body.with_pieces:
        return json_response({"tokens": token_ids})
    tokens = zip(token_ids, await model.token_bytes(token_ids), strict=True)
    pieces = await asyncio.to_thread(list, ({"id": token_id, "piece": _piece(utf8)} for token_id, utf8 in tokens))
    return json_response({"tokens": pieces})


async def detokenize(exchange: Exchange) -> web.Response:
    """Give the text of token ids, special tokens included."""
    body = await exchange.read(DetokenizeBody)
    model = await exchange.find_model(body.model)
    check_token_ids(body.tokens, await model.limits(), "tokens")
    exchange.ticket.hold_tokens(len(body.tokens))
    text = "".join(token.text for token in await model.detokenize(body.tokens))
    return json_response({"prompt": text, "content": text})  # vLLM's name for it, and llama.cpp's


async def tokenizer_info(exchange: Exchange) -> web.Response:
    """Give the tokenizer's config, with the special tokens and the chat template that are in use."""
    model = await exchange.find_model(exchange.http.query.get("model"))
    await model.until_loaded()
    deployment = model.deployment
    info = await deployment.fleet.preprocess.wait_for_tokenizer_info()
    file = deployment.folder.tokenizer_path / "tokenizer_config.json"
    config = (None if deployment.folder.tokenizer_gguf else await asyncio.to_thread(read_json, file)) or {}
    # vLLM gives each token as its text, where the file may have an object.
    fields = {name: _token_texts(value) for name, value in config.items() if not name.endswith("_file")}
    fields.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    return json_response(fields | info.named_tokens | {"chat_template": info.chat_template})


def _token_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return value["content"] if "content" in value else {key: _token_texts(each) for key, each in value.items()}
    return list(map(_token_texts, value)) if isinstance(value, list) else value


def _piece(utf8: bytes) -> str | list[int]:
    """A token that is only part of a character is given as its bytes."""
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return list(utf8)
