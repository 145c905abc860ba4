"""POST /v1/audio/transcriptions and /translations."""

import re
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from baton_api.dialects.audio.form import parse_form
from baton_api.dialects.audio.formats import TIMED_FORMATS, Format, respond
from baton_api.dialects.audio.transcript import Transcriber
from baton_api.generation.request import SamplingOptions
from baton_api.http.body import parse_fields
from baton_api.http.exchange import Exchange
from baton_shared.errors import RequestError
from baton_shared.messages.transcription import Recording

TEXT_FIELDS = {"model", "language", "prompt", "response_format", "user"}
LANGUAGE = re.compile(r"([a-z]{2,3})(?:[-_][a-z0-9]+)*")


class AudioBody(Struct, kw_only=True):
    """The form's fields beside `file`."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "stream": [False],
        "timestamp_granularities": [["segment"], "segment"],
        "chunking_strategy": ["auto"],
    }

    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Format = "json"
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    include: list[Literal["logprobs"]] = []
    user: str | None = None
    # vLLM's additions; `Request` checks them.
    seed: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None  # for each window

    @property
    def sampling(self) -> SamplingOptions:
        shared = set(self.__struct_fields__) & set(SamplingOptions.__struct_fields__)
        return SamplingOptions(max_tokens=self.max_completion_tokens, **{name: getattr(self, name) for name in shared})


async def transcribe(exchange: Exchange) -> web.Response:
    """Write down a recording, sent as the field `file` of a multipart form, in the language that is spoken."""
    return await _answer(exchange, "transcribe")


async def translate(exchange: Exchange) -> web.Response:
    """Write down a recording, sent as the field `file` of a multipart form, in English."""
    return await _answer(exchange, "translate")


async def _answer(exchange: Exchange, task: Literal["transcribe", "translate"]) -> web.Response:
    fields, content = parse_form(exchange.http.headers.get("Content-Type", ""), await exchange.read_bytes())
    body = parse_fields({name: _typed(name, value) for name, value in fields.items()}, AudioBody)
    if body.include and "json" not in body.response_format:
        raise RequestError("include needs response_format json or verbose_json.", param="include")
    model = await exchange.find_model(body.model)
    recording = Recording(content, task, _language(body.language), body.prompt, body.response_format in TIMED_FORMATS)
    transcript = await Transcriber(exchange, model, body.sampling).run(recording)
    return respond(transcript, body.response_format, with_logprobs=bool(body.include))


def _typed(name: str, value: str | list[str]) -> Any:
    """A form has only text, so numbers and truth values are read from it."""
    if isinstance(value, str) and name not in TEXT_FIELDS:
        with suppress(msgspec.MsgspecError):
            return msgspec.json.decode(value.lower(), type=int | float | bool)
    return value


def _language(given: str | None) -> str | None:
    if given is None or given == "auto":
        return None
    if match := LANGUAGE.fullmatch(given.lower()):
        return match[1]
    raise RequestError(
        "language must be an ISO 639-1 code, such as en. Leave it out to have it detected.", param="language"
    )
