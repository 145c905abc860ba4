"""OpenAI's Responses API: its routes, and the creation of a response, which may be stored or run in the background."""

from functools import partial

import msgspec
from aiohttp import web

from baton_api.dialects.openai.errors import error_response
from baton_api.dialects.responses import stored
from baton_api.dialects.responses.background import run_in_background, write_generation
from baton_api.dialects.responses.conversation import to_chat, to_request
from baton_api.dialects.responses.entries import (
    FORMAT_VERSION,
    ID_PREFIX,
    Opening,
    StoredResponse,
    encode_entry,
    new_response_id,
    require_store,
)
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.dialects.responses.history import add_history
from baton_api.dialects.responses.replay import BackgroundReply
from baton_api.dialects.responses.reply import ResponseReply, response_head
from baton_api.dialects.responses.tools import Toolbox
from baton_api.generation.generation import Generation
from baton_api.http.exchange import Dialect, Exchange, Json, Route, json_response
from baton_api.http.streaming import EventStream
from baton_api.store.backend import Append
from baton_api.store.records import StoreUnavailable
from baton_shared.errors import RequestError


class StoringReply(ResponseReply):
    async def settle(self) -> None:
        """A request that did not name `store` does not need it, and its response says whether it was stored."""
        response = self.whole()
        opening = _opening(self.exchange, self.body, response)
        try:
            await require_store(self.exchange, "store").append(Append(response["id"], 0, encode_entry(opening), True))
        except StoreUnavailable:
            self.head["store"] = False
            if self.body.store:
                raise


async def create(exchange: Exchange) -> web.StreamResponse:
    """Answer a conversation."""
    body = await exchange.read(ResponsesBody)
    exchange.use_client_id(body.request_id)
    is_stored = _is_to_be_stored(exchange, body)
    num_earlier_items = await add_history(exchange, body)
    toolbox = Toolbox(body)
    request = to_request(body, toolbox, num_earlier_items)
    generation = exchange.generate(await exchange.find_model(body.model), request)
    # A client may use its own id twice, or guess another's, so a stored response never has that one.
    response_id = exchange.logged_id = new_response_id() if is_stored else exchange.response_id(ID_PREFIX)
    head = response_head(response_id, generation, body, toolbox, is_stored)
    if body.background:
        return await _start_in_background(exchange, generation, body, head)
    return await (StoringReply if is_stored else ResponseReply)(exchange, body, toolbox, head).send(generation)


async def count_tokens(exchange: Exchange) -> web.Response:
    """Count the tokens of a conversation's prompt."""
    body = await exchange.read(ResponsesBody)
    model, num_earlier_items = await exchange.find_model(body.model), await add_history(exchange, body)
    token_ids = await model.tokenize(to_chat(body, Toolbox(body), num_earlier_items))
    return json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})


def _is_to_be_stored(exchange: Exchange, body: ResponsesBody) -> bool:
    if body.background:
        require_store(exchange, "background")
        if body.store is False:
            raise RequestError("A background response must be stored. Leave store out.", param="store")
        return True
    if (store := exchange.server.store) is None:
        return False
    return not store.is_down if body.store is None else body.store


async def _start_in_background(
    exchange: Exchange, generation: Generation, body: ResponsesBody, head: Json
) -> web.StreamResponse:
    await generation.prepare()  # A request that is to be refused is refused now, and not stored.
    store, opening, ticket = require_store(exchange, "background"), _opening(exchange, body, head), exchange.ticket
    entry = encode_entry(opening)
    await store.append(Append(head["id"], 0, entry, is_last=False))
    generate = partial(write_generation, generation, ticket)
    run_in_background(exchange.server, head["id"], [entry], generate, ticket, exchange.hand_over())
    reply = BackgroundReply(exchange, StoredResponse(head["id"], opening, [], is_open=True))
    return await EventStream(exchange, reply, reply).send() if body.stream else json_response(reply.whole())


def _opening(exchange: Exchange, body: ResponsesBody, response: Json) -> Opening:
    encoded_body, encoded_response = msgspec.Raw(encode_entry(body)), msgspec.Raw(encode_entry(response))
    owner = exchange.ticket.caller.owner
    return Opening(FORMAT_VERSION, owner, response["model"], encoded_body, encoded_response, body.background)


DIALECT = Dialect(
    [
        Route("POST", "/v1/responses", create, ResponsesBody),
        Route("POST", "/v1/responses/input_tokens", count_tokens, ResponsesBody),
        Route("GET", "/v1/responses/{response_id}", stored.retrieve),
        Route("DELETE", "/v1/responses/{response_id}", stored.delete),
        Route("POST", "/v1/responses/{response_id}/cancel", stored.cancel, is_polled=True),
        Route("GET", "/v1/responses/{response_id}/input_items", stored.input_items),
    ],
    error_response,
)
