"""POST /v1/rerank and /v2/rerank, whose answer has the fields of Cohere, Jina and vLLM at once, and vLLM's /score."""

import time
from typing import Annotated, Any, ClassVar

from aiohttp import web
from msgspec import Meta

from baton_api.dialects.pooling.fields import PoolingBody, best_first, check_count, read_pairs, usage
from baton_api.generation.pooling import PoolingOptions
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.validation import shorten
from baton_shared.errors import RequestError
from baton_shared.messages.pooling import PoolingInput

MAX_RANK_FIELDS = 64
Count = Annotated[int, Meta(ge=0, lt=2**31)]  # 0 is no limit


class PairsBody(PoolingBody, kw_only=True):
    ALIASES: ClassVar[dict[str, str]] = PoolingBody.ALIASES | {"activation": "use_activation"}

    instruction: str | None = None
    use_activation: bool = True
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0

    def pair_options(self, truncates_by_default: bool) -> PoolingOptions:
        return self.options(
            truncates_by_default,
            prompt=self.instruction,
            activation=None if self.use_activation else "none",
            max_query_tokens=self.max_tokens_per_query or None,
            max_text_tokens=self.max_tokens_per_doc or None,
        )


class RerankBody(PairsBody, kw_only=True):
    ALIASES: ClassVar[dict[str, str]] = PairsBody.ALIASES | {"top_k": "top_n"}
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = PairsBody.UNSUPPORTED | {"max_chunks_per_doc": [1]}

    query: str
    documents: list[str | dict[str, Any]]
    top_n: Count = 0
    return_documents: bool | None = None
    rank_fields: Annotated[list[str], Meta(min_length=1, max_length=MAX_RANK_FIELDS)] | None = None


class ScoreBody(PairsBody, kw_only=True):
    ALIASES: ClassVar[dict[str, str]] = PairsBody.ALIASES | {
        **dict.fromkeys(["text_1", "data_1"], "queries"),
        **dict.fromkeys(["text_2", "data_2", "items"], "documents"),
    }

    queries: str | list[str]
    documents: str | list[str]


async def rerank(exchange: Exchange) -> web.Response:
    """Sort documents by how well they answer a query."""
    return await _rerank(exchange, returns_documents=True)


async def rerank_v2(exchange: Exchange) -> web.Response:
    """Sort documents by how well they answer a query, and give only their indices and scores."""
    return await _rerank(exchange, returns_documents=False)


async def _rerank(exchange: Exchange, returns_documents: bool) -> web.Response:
    body = await exchange.read(RerankBody)
    model, job = await body.start(exchange)
    check_count(body.documents, "documents")
    texts = [_text_of(each, body.rank_fields, f"documents[{index}]") for index, each in enumerate(body.documents)]
    scores = await job.score(read_pairs(body.query, texts, "documents"), body.pair_options(truncates_by_default=True))
    results: list[Json] = [
        {"index": index, "relevance_score": scores[index]} for index in best_first(scores)[: body.top_n or None]
    ]
    if returns_documents if body.return_documents is None else body.return_documents:
        for result in results:
            given = body.documents[result["index"]]
            result["document"] = {"text": texts[result["index"]]} | (given if isinstance(given, dict) else {})
    meta = {"tokens": {"input_tokens": job.prompt_tokens, "output_tokens": 0}}
    return json_response(
        {
            "id": exchange.response_id("rerank-"),
            "model": model.name,
            "results": results,
            "usage": usage(job),
            "meta": meta,
        }
    )


def _text_of(document: str | Json, rank_fields: list[str] | None, where: str) -> str:
    """Of several fields, each becomes a line that starts with its name."""
    if isinstance(document, str):
        return document
    names = list(dict.fromkeys(rank_fields or ["text"]))
    for name in names:
        if not isinstance(document.get(name), str | int | float):
            problem = f"{where} has no text in the field {shorten(name)!r}. Name the fields to read in rank_fields."
            raise RequestError(problem, param=where)
    return str(document[names[0]]) if len(names) == 1 else "\n".join(f"{name}: {document[name]}" for name in names)


async def score(exchange: Exchange) -> web.Response:
    """Score one query against many documents, or each query against its own."""
    body = await exchange.read(ScoreBody)
    model, job = await body.start(exchange)
    queries, documents = ([each] if isinstance(each, str) else each for each in (body.queries, body.documents))
    check_count(documents, "documents")
    if len(queries) == 1:
        queries = queries * len(documents)
    if len(queries) != len(documents):
        problem = f"There are {len(queries)} queries for {len(documents)} documents. Send one, or one for each."
        raise RequestError(problem, param="queries")
    pairs = [PoolingInput(f"documents[{index}]", text, queries[index]) for index, text in enumerate(documents)]
    scores = await job.score(pairs, body.pair_options(truncates_by_default=False))
    return json_response(
        {
            "id": exchange.response_id("score-"),
            "object": "list",
            "created": int(time.time()),
            "model": model.name,
            "data": [{"index": index, "object": "score", "score": each} for index, each in enumerate(scores)],
            "usage": usage(job),
        }
    )
