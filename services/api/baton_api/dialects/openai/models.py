"""GET /v1/models: the base model's names."""

from typing import Any

from aiohttp import web

from baton_api.core import Core
from baton_api.http.exchange import Exchange, json_response


async def list_all(exchange: Exchange) -> web.Response:
    """List every name that a request may give as `model`."""
    core = exchange.core
    return json_response({"object": "list", "data": [_card(core, name) for name in core.names]})


async def retrieve(exchange: Exchange) -> web.Response:
    """Describe one model."""
    name = exchange.http.match_info["name"]
    await exchange.core.find_model(name)
    return json_response(_card(exchange.core, name))


def _card(core: Core, name: str) -> dict[str, Any]:
    limits = core.fleet.engines.tightest
    return {
        "id": name,
        "object": "model",
        "created": core.started_at,
        "owned_by": "baton",
        "root": core.model.name,
        "parent": None,
        "max_model_len": limits.max_model_len if limits else None,
    }
