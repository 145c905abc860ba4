"""The routes that list the base model and its adapters, and vLLM's two that load and unload adapters."""

from typing import Annotated, Any, TypeAlias

from aiohttp import web
from msgspec import Meta, Struct

from baton_api.generation.deployment import ServedModel
from baton_api.http.exchange import Exchange, json_response
from baton_shared.errors import RequestError

AdapterName: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]


class LoadAdapterBody(Struct):
    lora_name: AdapterName
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False
    model: str | None = None  # the base model; by default, the first


class UnloadAdapterBody(Struct):
    lora_name: AdapterName
    lora_int_id: int | None = None  # vLLM's own number for it; the name is enough
    model: str | None = None  # the base model; by default, the one that has this adapter


async def list_all(exchange: Exchange) -> web.Response:
    """List every name that a request may give as `model`."""
    models = [model for deployment in exchange.server.deployments for model in await deployment.list_models()]
    return json_response(
        {"object": "list", "data": [_card(model.name, model) for model in models if exchange.may_use(model)]}
    )


async def retrieve(exchange: Exchange) -> web.Response:
    """Describe one model."""
    name = exchange.path_values["name"]
    return json_response(_card(name, await exchange.find_model(name)))


async def load_adapter(exchange: Exchange) -> web.Response:
    """Make a LoRA adapter available under a name, once an engine has found that it fits."""
    body = await exchange.read(LoadAdapterBody)
    base = await exchange.find_model(body.model)
    for other in exchange.server.deployments:
        if other is not base.deployment and await other.find_model(body.lora_name):
            raise RequestError(f"The name {body.lora_name} is taken by another model.", param="lora_name")
    base.deployment.adapters.require_changeable(body.lora_name)  # No model is loaded for a request that is refused.
    await base.until_loaded()
    await base.deployment.adapters.load(body.lora_name, body.lora_path, body.load_inplace)
    return _success(body.lora_name, "added")


async def unload_adapter(exchange: Exchange) -> web.Response:
    """Withdraw an adapter that was loaded at run time."""
    body = await exchange.read(UnloadAdapterBody)
    holders = [each.names[0] for each in exchange.server.deployments if await each.adapters.find(body.lora_name)]
    base = await exchange.find_model(body.model or next(iter(holders), None))
    await base.deployment.adapters.unload(body.lora_name)
    return _success(body.lora_name, "removed")


def _success(name: str, verb: str) -> web.Response:
    text = f"Success: LoRA adapter '{name}' {verb} successfully."
    return web.Response(text=text, headers={"X-Content-Type-Options": "nosniff"})


def _card(name: str, model: ServedModel) -> dict[str, Any]:
    deployment, adapter = model.deployment, model.adapter
    return {
        "id": name,
        "object": "model",
        "created": deployment.created_at,
        "owned_by": "baton",
        "root": adapter.path if adapter else deployment.folder.name,
        "fingerprint": deployment.fleet.engines.model.fingerprint,  # A trainer may have replaced the weights.
        "fingerprint_aliases": deployment.fleet.engines.model.fingerprint_aliases,
        "parent": deployment.names[0] if adapter else None,
        "max_model_len": deployment.max_model_len,
        "task": deployment.task,
    }
