"""The routes for a stored response: retrieve it or stream it again, list its input, cancel it and delete it."""

from typing import Annotated, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from baton_api.dialects.responses.entries import (
    ID_PREFIX,
    Progress,
    StoredResponse,
    encode_entry,
    load,
    require_store,
)
from baton_api.dialects.responses.fields import InputItem
from baton_api.dialects.responses.replay import BackgroundReply, to_json
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.http.streaming import EventStream
from baton_api.store.backend import Append
from baton_api.validation import convert, shorten
from baton_shared.errors import RequestError

Query = TypeVar("Query")


class RetrieveQuery(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1)] = -1


class InputItemsQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def retrieve(exchange: Exchange) -> web.StreamResponse:
    """A stored response. With ?stream=true, a background response's events after the number ?starting_after."""
    query, stored = _read_query(exchange, RetrieveQuery), await _load(exchange)
    if not query.stream:
        return json_response(msgspec.Raw(await to_json(exchange, stored)))
    if not stored.opening.is_background:
        raise RequestError("Only a response that was created with background: true can be streamed.", param="stream")
    reply = BackgroundReply(exchange, stored, query.starting_after)
    return await EventStream(exchange, reply, reply).send()


async def cancel(exchange: Exchange) -> web.Response:
    """End a background response where it is. One that has ended stays as it is."""
    stored, store = await _load(exchange), require_store(exchange, None)
    if not stored.opening.is_background:
        raise RequestError("Only a response that was created with background: true can be cancelled.")
    entry, length, is_open = encode_entry(Progress(is_cancelled=True)), 1 + len(stored.progress), stored.is_open
    while is_open and not await store.append(Append(stored.id, length, entry, is_last=True)):
        newer = await store.read(stored.id, length)  # More tokens came first.
        length, is_open = (length + len(newer.entries), newer.is_open) if newer else (0, False)
    store.stop_writing(stored.id)  # Another process that writes it finds out at its next write.
    return json_response(msgspec.Raw(await to_json(exchange, await load(exchange, stored.id))))


async def delete(exchange: Exchange) -> web.Response:
    """Delete a stored response, and end it if it still runs."""
    stored = await _load(exchange)
    await require_store(exchange, None).delete(stored.id)
    return json_response({"id": stored.id, "object": "response.deleted", "deleted": True})


async def input_items(exchange: Exchange) -> web.Response:
    """The conversation that a stored response answers, a page at a time (?after, ?limit and ?order)."""
    query, stored = _read_query(exchange, InputItemsQuery), await _load(exchange)
    stem, items = stored.id.removeprefix(ID_PREFIX), stored.opening.read_body().input_items
    by_id: dict[str, InputItem] = {}
    for index, item in enumerate(items):
        by_id[item.id if item.id and item.id not in by_id else f"item_{stem}_{index}"] = item
    ids = list(by_id if query.order == "asc" else reversed(by_id))
    if query.after is not None:
        if query.after not in by_id:
            raise RequestError(f"{shorten(query.after)} is not among this response's input items.", param="after")
        ids = ids[ids.index(query.after) + 1 :]
    page = ids[: query.limit]
    return json_response(
        {
            "object": "list",
            "data": [_describe(by_id[each]) | {"id": each} for each in page],
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
            "has_more": len(ids) > len(page),
        }
    )


async def _load(exchange: Exchange) -> StoredResponse:
    """A key that is at its limits can still read and cancel what it has begun."""
    exchange.ticket.begin(is_limited=False)
    exchange.ticket.hold_request()
    stored = await load(exchange, exchange.path_values["response_id"])
    exchange.logged_id = stored.id
    return stored


def _read_query(exchange: Exchange, kind: type[Query]) -> Query:
    return convert(dict(exchange.http.query), kind)


def _describe(item: InputItem) -> Json:
    """With the fields that OpenAI's clients require of a listed item."""
    fields: Json = msgspec.to_builtins(item) | {"type": item.type, "status": "completed"}
    if isinstance(item.content, str):
        fields["content"] = [
            {"type": "output_text" if item.role == "assistant" else "input_text", "text": item.content}
        ]
    for part in fields.get("content", ()):
        if part["type"] == "output_text":
            part["annotations"] = []
        elif part["type"] == "input_image":
            part.setdefault("detail", "auto")
    if item.type == "reasoning":
        fields.setdefault("summary", [])
    elif item.type.endswith("_call_output"):
        fields["output"] = item.output
    return fields
