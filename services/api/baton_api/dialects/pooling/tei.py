"""Text Embeddings Inference's /embed, /predict and /rerank. They cut long inputs unless told not to."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta

from baton_api.dialects.pooling.embeddings import as_json
from baton_api.dialects.pooling.fields import (
    PoolingBody,
    Positive,
    best_first,
    check_count,
    named_prompt,
    read_inputs,
    read_pairs,
)
from baton_api.generation.pooling import map_politely, pooling_of
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.validation import convert
from baton_shared.messages.pooling import PoolingInput

TextOrPair = Annotated[list[str], Meta(min_length=1, max_length=2)]


class TeiEmbedBody(PoolingBody, kw_only=True):
    inputs: str | list[Any]
    normalize: bool = True
    dimensions: Positive | None = None
    prompt_name: str | None = None


class TeiPredictBody(PoolingBody, kw_only=True):
    inputs: str | list[Any]  # a text, a pair of texts, or a batch: a list of lists of one or two texts
    raw_scores: bool = False


class TeiRerankBody(PoolingBody, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False
    top_n: Positive | None = None  # llama.cpp's


async def embed(exchange: Exchange) -> web.Response:
    """Give an embedding for each input, as a bare array."""
    body = await exchange.read(TeiEmbedBody)
    model, job = await body.start(exchange)
    options = body.options(
        truncates_by_default=True,
        prompt=named_prompt(pooling_of(model, "embed"), body.prompt_name),
        activation="normalize" if body.normalize else "none",
        dimensions=body.dimensions,
    )
    return json_response(await map_politely(as_json, await job.embed(read_inputs(body.inputs, "inputs"), options)))


async def predict(exchange: Exchange) -> web.Response:
    """Give every label's score for a text or a pair, best first."""
    body = await exchange.read(TeiPredictBody)
    model, job = await body.start(exchange)
    labels = pooling_of(model, "classify").labels
    given = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    check_count(given, "inputs")
    is_batch = isinstance(given[0], list)
    places = {f"inputs[{index}]": each for index, each in enumerate(given)} if is_batch else {"inputs": given}
    inputs = [PoolingInput(where, *reversed(convert(texts, TextOrPair, where))) for where, texts in places.items()]
    options = body.options(truncates_by_default=True, activation="none" if body.raw_scores else None)

    def ranked(scores: list[float]) -> list[Json]:
        return [{"score": scores[index], "label": labels[index]} for index in best_first(scores)]

    predictions = await map_politely(ranked, await job.classify(inputs, options))
    return json_response(predictions if is_batch else predictions[0])


async def rerank(exchange: Exchange) -> web.Response:
    """Sort `texts` by how well they answer a query, as a bare array."""
    body = await exchange.read(TeiRerankBody)
    _, job = await body.start(exchange)
    options = body.options(truncates_by_default=True, activation="none" if body.raw_scores else "sigmoid")
    scores = await job.score(read_pairs(body.query, body.texts, "texts"), options)
    return json_response(
        [
            {"index": index, "score": scores[index]} | ({"text": body.texts[index]} if body.return_text else {})
            for index in best_first(scores)[: body.top_n]
        ]
    )
