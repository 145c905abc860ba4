"""POST /api/chat and /api/generate."""

from aiohttp import web

from baton_api.dialects.ollama.cards import card_of
from baton_api.dialects.ollama.conversation import fit_to_context, to_chat, to_parts
from baton_api.dialects.ollama.fields import OllamaAnswerBody, OllamaChatBody, OllamaGenerateBody
from baton_api.dialects.ollama.reply import OllamaReply, line_fields
from baton_api.generation.deployment import ServedModel
from baton_api.generation.pooling import wrong_task
from baton_api.http.exchange import Exchange, json_response
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, Text, TextPart, Turn

DROPPED_HEADER = "X-Dropped-Messages"


async def chat(exchange: Exchange) -> web.StreamResponse:
    """Answer a conversation. With no messages, load or unload the model."""
    body = await exchange.read(OllamaChatBody)
    model = await body.find_model(exchange)
    if not body.messages:
        return await _load_or_unload(exchange, body, model)
    await _check_model(body, model)
    whole = to_chat(body)
    kept = await fit_to_context(model, whole, body.options.max_tokens) if body.truncate else whole
    if dropped := len(whole.turns) - len(kept.turns):
        exchange.headers[DROPPED_HEADER] = str(dropped)
    generation = exchange.generate(model, body.to_request(model, kept, "messages"))
    return await OllamaReply(exchange, generation, body).send()


async def generate(exchange: Exchange) -> web.StreamResponse:
    """Answer a prompt. With none, load or unload the model."""
    body = await exchange.read(OllamaGenerateBody)
    model = await body.find_model(exchange)
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(exchange, body, model)
    await _check_model(body, model)
    source: Chat | Text
    if body.raw or body.suffix or not (await card_of(model.deployment)).has_template:
        if body.system or body.images:
            problem = "system and images need a chat template, which raw, suffix and a base model do without."
            raise RequestError(problem, param="system" if body.system else "images")
        source = Text(body.prompt, suffix=body.suffix)
    else:
        system = [Turn("system", [TextPart(body.system)])] if body.system else []
        question = Turn("user", to_parts(body.prompt, body.images, "images"))
        source = Chat([*system, question], template_kwargs=body.template_kwargs())
    generation = exchange.generate(model, body.to_request(model, source, "prompt"))
    return await OllamaReply(exchange, generation, body).send()


async def _check_model(body: OllamaAnswerBody, model: ServedModel) -> None:
    if model.deployment.folder.pooling:
        raise wrong_task(model)
    # An adapter may bring a template of its own. Clients know Ollama's wording, and then ask again without `think`.
    if body.think and not model.adapter and (await card_of(model.deployment)).never_thinks:
        raise RequestError(f'"{body.model or model.name}" does not support thinking', param="think")


async def _load_or_unload(exchange: Exchange, body: OllamaAnswerBody, model: ServedModel) -> web.Response:
    """A model that is not loaded on demand stays loaded. Only an admin may unload one, since others use it too."""
    loader, loadable = exchange.server.catalog.loader, model.deployment.loadable
    unloads = body.idle_seconds == 0
    if not unloads:
        await model.limits()
    elif loader and loadable:
        exchange.require_admin()
        loader.expire(loadable)
    else:
        exchange.ignore_fields({"keep_alive": "a single model is unloaded only on a server with --keep-alive"})
    return json_response(line_fields(body, model) | {"done": True, "done_reason": "unload" if unloads else "load"})
