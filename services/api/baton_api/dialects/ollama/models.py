"""Ollama's routes that list, describe and download models."""

import asyncio
import time
from contextlib import suppress
from typing import ClassVar

from aiohttp import web
from msgspec import Struct

from baton_api.dialects.ollama.cards import card_of, digest_of
from baton_api.dialects.ollama.reply import LINES_HEADERS, json_line, timestamp
from baton_api.generation.deployment import ServedModel
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.server import plain_name
from baton_shared.durations import LONGEST_SECONDS
from baton_shared.errors import RequestError

OLLAMA_VERSION = "0.33.0"  # whose API this follows; clients refuse a server whose version they take for too old
PULL_STATUS_SECONDS = 2.0


class ShowBody(Struct):
    ALIASES: ClassVar[dict[str, str]] = {"name": "model"}
    NO_EFFECT: ClassVar[set[str]] = {"verbose", "system", "template", "options"}

    model: str = ""


class PullBody(Struct):
    ALIASES: ClassVar[dict[str, str]] = {"name": "model"}
    NO_EFFECT: ClassVar[set[str]] = {"insecure", "username", "password"}

    model: str
    stream: bool = True


async def version(exchange: Exchange) -> web.Response:
    """The version of Ollama whose API this server follows."""
    return json_response({"version": OLLAMA_VERSION})


async def tags(exchange: Exchange) -> web.Response:
    """List every name that a request may give as `model`."""
    return json_response({"models": [await _entry(model) for model in await _visible(exchange)]})


async def loaded(exchange: Exchange) -> web.Response:
    """List the models that are loaded."""
    entries = []
    for model in await _visible(exchange):
        deployment, loadable = model.deployment, model.deployment.loadable
        if model.name == deployment.names[0] and deployment.state == "ready":
            entry = await _entry(model)
            seconds_left = min(loadable.expires_at - time.monotonic(), LONGEST_SECONDS) if loadable else LONGEST_SECONDS
            on_gpu = any(info.backend == "triton" for info in deployment.fleet.engines.infos.values())
            entry |= {"expires_at": timestamp(time.time() + seconds_left), "context_length": deployment.max_model_len}
            entries.append(entry | {"size_vram": entry["size"] if on_gpu else 0})
    return json_response({"models": entries})


async def show(exchange: Exchange) -> web.Response:
    """Describe one model."""
    model = await exchange.find_model((await exchange.read(ShowBody)).model)
    deployment, card = model.deployment, await card_of(model.deployment)
    context, config = deployment.max_model_len or (await model.limits()).max_model_len, deployment.folder.config
    info = {
        "general.architecture": card.family,
        "general.basename": model.name.rstrip("/").rpartition("/")[2],
        "general.parameter_count": card.num_parameters,
        f"{card.family}.context_length": context,
        f"{card.family}.embedding_length": (config.get("text_config") or config).get("hidden_size", 0),
    }
    return json_response(
        {
            "modelfile": "",
            "parameters": f"num_ctx {context}",
            "template": card.template,
            "details": card.details,
            "model_info": info,
            "capabilities": card.capabilities,
            "modified_at": timestamp(deployment.created_at),
        }
    )


async def pull(exchange: Exchange) -> web.StreamResponse:
    """Succeed at once for a model that is served. Under --allow-pull, download any other from the Hub."""
    body = await exchange.read(PullBody)
    pulling = asyncio.create_task(_pull_unless_served(exchange, body.model))
    try:
        await asyncio.wait([pulling], timeout=PULL_STATUS_SECONDS if body.stream else None)
        if not pulling.done():
            return await _report_until_done(exchange, pulling)
        pulling.result()
        return web.Response(body=json_line({"status": "success"}), content_type="application/json")
    finally:
        pulling.cancel()  # A client that leaves ends its download.


async def refuse_change(exchange: Exchange) -> web.Response:
    """Refused: Baton serves checkpoints as they are, from a cache that other programs share."""
    raise RequestError(
        "Baton does not create, copy, push or delete models. Give a model its name and flags under `models:` in"
        " --config, and remove a download with `hf cache rm`."
    )


async def _pull_unless_served(exchange: Exchange, name: str) -> None:
    try:
        await exchange.find_model(name)
    except RequestError as error:
        if error.code not in ("model_not_found", "model_load_failed"):
            raise
        exchange.require_admin()
        await exchange.server.catalog.pull(plain_name(name))


async def _report_until_done(exchange: Exchange, pulling: asyncio.Task[None]) -> web.StreamResponse:
    response = web.StreamResponse(headers=LINES_HEADERS | exchange.response_headers)
    with suppress(ConnectionError):  # The client has left.
        await response.prepare(exchange.http)
        while not pulling.done():
            await response.write(json_line({"status": "downloading"}))
            await asyncio.wait([pulling], timeout=PULL_STATUS_SECONDS)
        try:
            pulling.result()
        except Exception as error:
            await response.write(json_line({"error": exchange.note_failure(error).message}))
        else:
            await response.write(json_line({"status": "success"}))
    return response


async def _visible(exchange: Exchange) -> list[ServedModel]:
    models = [model for deployment in exchange.server.deployments for model in await deployment.list_models()]
    return list(filter(exchange.may_use, models))


async def _entry(model: ServedModel) -> Json:
    """Clients add the default tag to a name that has none, and then look for it in the list."""
    card, name = await card_of(model.deployment), model.name if ":" in model.name else f"{model.name}:latest"
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(model.deployment.created_at),
        "size": card.num_bytes,
        "digest": await digest_of(model.deployment),
        "details": card.details,
        "capabilities": card.capabilities,
    }
