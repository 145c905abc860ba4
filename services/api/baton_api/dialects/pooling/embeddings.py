"""POST /v1/embeddings."""

import time
from base64 import b64encode
from typing import Any, ClassVar, Literal

import msgspec
from aiohttp import web

from baton_api.dialects.pooling.fields import PoolingBody, Positive, named_prompt, read_inputs, usage
from baton_api.generation.pooling import floats, map_politely, pooling_of
from baton_api.http.exchange import Exchange, json_response
from baton_shared.errors import RequestError
from baton_shared.model.pooling import PoolingConfig


class EmbeddingsBody(PoolingBody, kw_only=True):
    ALIASES: ClassVar[dict[str, str]] = PoolingBody.ALIASES | {"use_activation": "normalize", "normalized": "normalize"}
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = PoolingBody.UNSUPPORTED | {
        "embed_dtype": ["float32"],
        "endianness": ["native", "little"],
        "late_chunking": [False],
    }

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    input_type: Literal["query", "search_query", "document", "search_document", "passage"] | None = None

    def prompt(self, pooling: PoolingConfig) -> str | None:
        if self.input_type is None:
            return named_prompt(pooling, self.prompt_name)
        if self.prompt_name is not None:
            raise RequestError("Send either prompt_name or input_type.", param="input_type")
        return pooling.query_prompt if self.input_type.endswith("query") else pooling.document_prompt


def as_json(vector: bytes) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(floats(vector)))


async def create(exchange: Exchange) -> web.Response:
    """Give an embedding for each input."""
    body = await exchange.read(EmbeddingsBody)
    model, job = await body.start(exchange)
    options = body.options(
        truncates_by_default=False,
        prompt=body.prompt(pooling_of(model, "embed")),
        activation={True: "normalize", False: "none", None: None}[body.normalize],
        dimensions=body.dimensions,
    )
    vectors = await job.embed(read_inputs(body.input, "input"), options)

    def spell(vector: bytes) -> str | msgspec.Raw:
        return b64encode(vector).decode() if body.encoding_format == "base64" else as_json(vector)

    spelt = await map_politely(spell, vectors)
    return json_response(
        {
            "id": exchange.response_id("embd-"),
            "object": "list",
            "created": int(time.time()),
            "model": model.name,
            "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(spelt)],
            "usage": usage(job),
        }
    )
