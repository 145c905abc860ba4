"""GET /info, and TGI's two ways to see a prompt's tokens."""

import asyncio
from collections.abc import Sequence
from itertools import accumulate

from aiohttp import web

from baton_api.dialects.openai.chat import ChatBody
from baton_api.dialects.tgi.parameters import MAX_BEST_OF, GenerateBody
from baton_api.generation.pooling import MAX_INPUTS
from baton_api.generation.request import MAX_PROMPTS, MAX_STOP_STRINGS
from baton_api.http.exchange import Exchange, Json, json_response
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Text
from baton_shared.messages.session import VERSION

PIPELINE_TAGS = {"generate": "text-generation", "embed": "feature-extraction", "classify": "text-classification"}


async def info(exchange: Exchange) -> web.Response:
    """Describe the model and the server's limits."""
    model = await exchange.find_model(exchange.http.query.get("model"))
    deployment = model.deployment
    context, pooling = (await model.limits()).max_model_len, deployment.folder.pooling
    max_prompts = min(MAX_PROMPTS, exchange.server.settings.max_concurrent_sequences)
    return json_response(
        {
            "model_id": model.name,
            "model_sha": deployment.folder.commit,
            "model_pipeline_tag": PIPELINE_TAGS[pooling.task if pooling else "generate"],
            "max_concurrent_requests": exchange.server.settings.max_concurrent_requests,
            "max_best_of": MAX_BEST_OF,
            "max_stop_sequences": MAX_STOP_STRINGS,
            "max_input_tokens": min(
                context if pooling else context - 1, deployment.settings.max_input_tokens or context
            ),
            "max_total_tokens": context,
            "validation_workers": len(deployment.fleet.preprocess.ready),
            "max_client_batch_size": MAX_INPUTS if pooling else max_prompts,
            "router": "baton",
            "version": VERSION,
            "sha": None,
            "docker_label": None,
        }
    )


async def tokenize(exchange: Exchange) -> web.Response:
    """Give the tokens of `inputs`, each with its place in bytes."""
    body = await exchange.read(GenerateBody)
    keep = body.parameters.truncate
    if keep is not None and keep <= 0:
        raise RequestError("`truncate` must be strictly positive")
    model = await exchange.find_model(body.chosen_model(exchange.server))
    prepared, _ = await model.preprocess(Text(body.inputs), describe_tokens=True)
    token_ids = prepared.prompt.token_ids
    exchange.ticket.hold_tokens(len(token_ids))
    tokens = await asyncio.to_thread(_placed, token_ids, body.inputs, prepared.offsets or [])
    return json_response(tokens[-(keep or 0) :])


async def tokenize_chat(exchange: Exchange) -> web.Response:
    """Give a conversation's text under the chat template, and its tokens."""
    body = await exchange.read(ChatBody)
    model = await exchange.find_model(body.model)
    prepared, _ = await model.preprocess(body.conversation(body.messages), describe_tokens=True)
    token_ids = prepared.prompt.token_ids
    exchange.ticket.hold_tokens(len(token_ids))
    texts = [token.text for token in await model.detokenize(token_ids)]
    ends = list(accumulate(map(len, texts)))
    text = "".join(texts)
    tokens = await asyncio.to_thread(_placed, token_ids, text, list(zip([0, *ends], ends, strict=False)))
    return json_response({"tokenize_response": tokens, "templated_text": text})


def _placed(token_ids: list[int], text: str, spans: list[tuple[int, int]]) -> list[Json]:
    """`spans` count characters, and TGI counts bytes."""
    places: Sequence[int] = range(len(text) + 1)
    if not text.isascii():
        places = list(accumulate(map(len, map(str.encode, text)), initial=0))
    return [
        {"id": token_id, "text": text[start:stop], "start": places[start], "stop": places[stop]}
        for token_id, (start, stop) in zip(token_ids, spans, strict=True)
    ]
