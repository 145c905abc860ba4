"""POST /classify, as vLLM has it."""

import time
from typing import Any, ClassVar

from aiohttp import web

from baton_api.dialects.pooling.fields import PoolingBody, read_inputs, usage
from baton_api.generation.pooling import pooling_of
from baton_api.http.exchange import Exchange, json_response


class ClassifyBody(PoolingBody, kw_only=True):
    ALIASES: ClassVar[dict[str, str]] = PoolingBody.ALIASES | {"activation": "use_activation"}

    input: str | list[Any]
    use_activation: bool = True


async def create(exchange: Exchange) -> web.Response:
    """Give each input's likeliest label, and the probability of every label."""
    body = await exchange.read(ClassifyBody)
    model, job = await body.start(exchange)
    labels = pooling_of(model, "classify").labels
    options = body.options(truncates_by_default=False, activation=None if body.use_activation else "none")
    data = [
        {"index": index, "label": labels[probs.index(max(probs))], "probs": probs, "num_classes": len(labels)}
        for index, probs in enumerate(await job.classify(read_inputs(body.input, "input"), options))
    ]
    return json_response(
        {
            "id": exchange.response_id("classify-"),
            "object": "list",
            "created": int(time.time()),
            "model": model.name,
            "data": data,
            "usage": usage(job),
        }
    )
