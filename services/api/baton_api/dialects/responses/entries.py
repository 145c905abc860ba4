"""What the store holds of a response: an `Opening`, and in the background a `Progress` for each batch of tokens.

A background response's events are a function of these entries alone, so every API replica numbers them alike. Stored
responses outlive an upgrade: give a new field a default, and raise `FORMAT_VERSION` for any other change.
"""

import re
import secrets
import time
from dataclasses import dataclass

import msgspec
from msgspec import Raw, Struct

from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.generation.events import End, Event, Start, Token
from baton_api.generation.request import Origin
from baton_api.http.exchange import Exchange
from baton_api.store.records import RecordStore
from baton_api.validation import shorten
from baton_shared.errors import RequestError

FORMAT_VERSION = 1
ID_PREFIX = "resp_"
ID_DIGITS = 44
STORED_ID = re.compile(f"{ID_PREFIX}[0-9a-f]{{{ID_DIGITS}}}")


class Versioned(Struct):
    version: int


class Opening(Versioned):
    owner: str  # of `Caller`
    model: str
    body: Raw  # the request, with the whole conversation as its `input`
    response: Raw  # the finished one, or for a background response the fields that never change
    is_background: bool = False

    def read_body(self) -> ResponsesBody:
        return msgspec.json.decode(self.body, type=ResponsesBody)


class StoredError(Struct):
    message: str
    status: int
    code: str | None


class Progress(Struct, omit_defaults=True, gc=False):
    """The first has `start` and `origin`. The last has one of `end`, `error` and `is_cancelled`."""

    start: Start | None = None
    origin: Origin | None = None
    tokens: list[Token] = []
    end: End | None = None
    ended_at: int = 0
    error: StoredError | None = None
    is_cancelled: bool = False

    @property
    def events(self) -> list[Event]:
        return [*filter(None, [self.start]), *self.tokens, *filter(None, [self.end])]


encode_entry = msgspec.json.Encoder().encode
decode_progress = msgspec.json.Decoder(Progress).decode


@dataclass(frozen=True)
class StoredResponse:
    """As it was at one moment."""

    id: str
    opening: Opening
    progress: list[bytes]
    is_open: bool


def new_response_id() -> str:
    """It starts with the time, which keeps a database's newest rows together, and ends with 128 random bits."""
    return f"{ID_PREFIX}{time.time_ns() // 1_000_000:012x}{secrets.token_hex(16)}"


def decode_opening(entry: bytes) -> Opening:
    if (version := msgspec.json.decode(entry, type=Versioned).version) != FORMAT_VERSION:
        problem = f"This response was stored in format {version}, and this Baton reads format {FORMAT_VERSION}."
        raise RequestError(problem, status=409, code="unsupported_format")
    return msgspec.json.decode(entry, type=Opening)


def require_store(exchange: Exchange, param: str | None) -> RecordStore:
    if exchange.server.store is None:
        raise RequestError(
            f"{param or 'This route'} needs --response-store, and this server stores no responses.",
            param=param,
            code="unsupported_parameter",
        )
    return exchange.server.store


async def load(exchange: Exchange, response_id: str, param: str | None = None) -> StoredResponse:
    """Another key's response is not found, just as one that never existed."""
    store = require_store(exchange, param)
    record = await store.read(response_id) if STORED_ID.fullmatch(response_id) else None
    if record is None or (opening := decode_opening(record.entries[0])).owner != exchange.ticket.caller.owner:
        problem = f"No response {shorten(response_id)} is stored for this key. It may have expired or been deleted."
        code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
        raise RequestError(problem, param=param, status=400 if param else 404, code=code)
    exchange.ticket.hold_bytes(sum(map(len, record.entries)))
    return StoredResponse(response_id, opening, record.entries[1:], record.is_open)
