"""POST /api/embed, and the older /api/embeddings."""

import time

from aiohttp import web

from baton_api.dialects.ollama.fields import OllamaBody
from baton_api.dialects.ollama.reply import nanoseconds
from baton_api.dialects.pooling.embeddings import as_json
from baton_api.dialects.pooling.fields import Positive, check_count
from baton_api.generation.pooling import PoolingJob, PoolingOptions, map_politely, pooling_of
from baton_api.http.exchange import Exchange, json_response
from baton_shared.messages.pooling import PoolingInput


class OllamaEmbedBody(OllamaBody, kw_only=True):
    input: str | list[str] = ""
    truncate: bool = True
    dimensions: Positive | None = None


class OllamaEmbeddingsBody(OllamaBody, kw_only=True):
    prompt: str = ""


async def embed(exchange: Exchange) -> web.Response:
    """Give an embedding of unit length for each input. With none, load the model."""
    body = await exchange.read(OllamaEmbedBody)
    texts = [body.input] if isinstance(body.input, str) else body.input
    inputs = []
    if body.input:
        check_count(texts, "input")
        inputs = [PoolingInput(f"input[{index}]", text) for index, text in enumerate(texts)]
    options = PoolingOptions(
        truncate="right" if body.truncate else None, activation="normalize", dimensions=body.dimensions
    )
    name, vectors, num_tokens, load_seconds = await _run(exchange, body, inputs, options)
    return json_response(
        {
            "model": name,
            "embeddings": await map_politely(as_json, vectors),
            "total_duration": nanoseconds(time.monotonic() - exchange.arrived_at),
            "load_duration": nanoseconds(load_seconds),
            "prompt_eval_count": num_tokens,
        }
    )


async def embed_one(exchange: Exchange) -> web.Response:
    """Give the embedding of a prompt. With none, load the model."""
    body = await exchange.read(OllamaEmbeddingsBody)
    inputs = [PoolingInput("prompt", body.prompt)] if body.prompt else []
    _, vectors, _, _ = await _run(exchange, body, inputs, PoolingOptions(truncate="right"))
    return json_response({"embedding": as_json(vectors[0]) if vectors else []})


async def _run(
    exchange: Exchange, body: OllamaBody, inputs: list[PoolingInput], options: PoolingOptions
) -> tuple[str, list[bytes], int, float]:
    """(the model's name, the vectors, their tokens, the seconds that it took to load)"""
    model = await body.find_model(exchange)
    pooling_of(model, "embed")
    since, job = time.monotonic(), PoolingJob(model, exchange.ticket)
    await model.limits()
    load_seconds = time.monotonic() - since
    vectors = await job.embed(inputs, options) if inputs else []
    return body.model or model.name, vectors, job.prompt_tokens, load_seconds
