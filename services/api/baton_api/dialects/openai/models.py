"""The routes that list the base model and its adapters, and vLLM's two that load and unload adapters."""

from typing import Annotated, Any, TypeAlias

from aiohttp import web
from msgspec import Meta, Struct

from baton_api.core import Core
from baton_api.http.exchange import Exchange, json_response
from baton_shared.messages.engine import Adapter

AdapterName: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]


class LoadAdapterBody(Struct):
    lora_name: AdapterName
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False


class UnloadAdapterBody(Struct):
    lora_name: AdapterName
    lora_int_id: int | None = None  # vLLM's own number for it; the name is enough


async def list_all(exchange: Exchange) -> web.Response:
    """List every name that a request may give as `model`."""
    core = exchange.core
    models = dict.fromkeys(core.names) | await core.adapters.list_all()
    return json_response({"object": "list", "data": [_card(core, *each) for each in models.items()]})


async def retrieve(exchange: Exchange) -> web.Response:
    """Describe one model."""
    name = exchange.http.match_info["name"]
    return json_response(_card(exchange.core, name, (await exchange.core.find_model(name)).adapter))


async def load_adapter(exchange: Exchange) -> web.Response:
    """Make a LoRA adapter available under a name, once an engine has found that it fits."""
    body = await exchange.read(LoadAdapterBody)
    await exchange.core.adapters.load(body.lora_name, body.lora_path, body.load_inplace)
    return _success(body.lora_name, "added")


async def unload_adapter(exchange: Exchange) -> web.Response:
    """Withdraw an adapter that was loaded at run time."""
    body = await exchange.read(UnloadAdapterBody)
    await exchange.core.adapters.unload(body.lora_name)
    return _success(body.lora_name, "removed")


def _success(name: str, verb: str) -> web.Response:
    text = f"Success: LoRA adapter '{name}' {verb} successfully."
    return web.Response(text=text, headers={"X-Content-Type-Options": "nosniff"})


def _card(core: Core, name: str, adapter: Adapter | None) -> dict[str, Any]:
    limits = core.fleet.engines.tightest
    return {
        "id": name,
        "object": "model",
        "created": core.started_at,
        "owned_by": "baton",
        "root": adapter.path if adapter else core.model.name,
        "fingerprint": core.model.fingerprint,
        "parent": core.names[0] if adapter else None,
        "max_model_len": limits.max_model_len if limits else None,
    }
