"""Puts the stored items that a request refers to into its input, so that it holds its whole conversation."""

import re

import msgspec
from msgspec import Struct

from baton_api.dialects.conversation import MAX_MESSAGES
from baton_api.dialects.responses.entries import ID_DIGITS, ID_PREFIX, load
from baton_api.dialects.responses.fields import InputItem, ResponsesBody
from baton_api.dialects.responses.replay import to_json
from baton_api.http.body import check_shape
from baton_api.http.exchange import Exchange
from baton_api.validation import shorten
from baton_shared.errors import RequestError

OUTPUT_ITEM_ID = re.compile(f"[a-z]+_([0-9a-f]{{{ID_DIGITS}}})[0-9]+")  # It holds its response's id.


class OutputOnly(Struct):
    output: list[InputItem]


async def add_history(exchange: Exchange, body: ResponsesBody) -> int:
    """Returns how many items now come before the request's own."""
    has_references = any(item.type == "item_reference" for item in body.input_items)
    if not (body.previous_response_id or has_references):
        return 0
    earlier = await _conversation(exchange, body.previous_response_id) if body.previous_response_id else []
    body.input = [*earlier, *await _without_references(exchange, body.input_items)]
    # The whole conversation has the limits of one that a client sends.
    encoded, max_bytes = msgspec.json.encode(body.input), exchange.server.settings.max_body_bytes
    if len(body.input) > MAX_MESSAGES or len(encoded) > max_bytes:
        problem = f"The conversation may have {MAX_MESSAGES:,} items and {max_bytes:,} bytes (--max-body-bytes)."
        raise RequestError(problem, param="input", code="context_length_exceeded")
    exchange.ticket.hold_bytes(check_shape(encoded))
    return len(earlier)


async def _conversation(exchange: Exchange, response_id: str) -> list[InputItem]:
    """The response's input and output. As at OpenAI, its instructions are not carried over."""
    stored = await load(exchange, response_id, "previous_response_id")
    if stored.is_open:
        raise RequestError(f"{response_id} has not ended. Wait for it, or cancel it.", param="previous_response_id")
    return [*stored.opening.read_body().input_items, *_output(await to_json(exchange, stored))]


async def _without_references(exchange: Exchange, items: list[InputItem]) -> list[InputItem]:
    found: dict[str | None, InputItem] = {}
    referred: set[str] = set()
    for index, item in enumerate(items):
        if item.type != "item_reference":
            continue
        where = f"input[{index}]"
        if item.id not in found and (match := OUTPUT_ITEM_ID.fullmatch(item.id or "")):
            stored = await load(exchange, ID_PREFIX + match[1], where)
            found |= {each.id: each for each in _output(await to_json(exchange, stored))}
        if item.id not in found:
            problem = f"the item_reference {shorten(item.id or '')!r} is to no output item of a stored response"
            raise RequestError(f"{where}: {problem}.", param=where, code="not_found")
        if item.id in referred:  # A small request could otherwise grow without bound.
            raise RequestError(f"{where} refers to {item.id} a second time.", param=where)
        referred.add(str(item.id))
    return [found[item.id] if item.type == "item_reference" else item for item in items]


def _output(response: bytes) -> list[InputItem]:
    return msgspec.json.decode(response, type=OutputOnly).output
