"""POST /v1/audio/transcriptions and /translations."""

from typing import Annotated, Any, ClassVar, Literal

from aiohttp import web
from msgspec import Meta, Struct

from baton_api.dialects.audio.form import parse_form
from baton_api.dialects.audio.formats import TIMED_FORMATS, Format, respond
from baton_api.dialects.audio.languages import language_code
from baton_api.dialects.audio.transcript import Transcriber
from baton_api.dialects.fields import MISSING_SAMPLERS
from baton_api.generation.request import SamplingOptions
from baton_api.http.exchange import Exchange
from baton_shared.errors import RequestError
from baton_shared.messages.transcription import Recording

# Many clients cannot be given any other name than OpenAI's own.
OPENAI_MODEL_NAMES = {"whisper-1", "gpt-4o-transcribe", "gpt-4o-mini-transcribe"}
TRANSCRIBERS = ("whisper", "voxtral")  # by model type


class AudioBody(Struct, kw_only=True):
    """The form's fields beside `file`."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = MISSING_SAMPLERS | {
        "stream": [False],
        "timestamp_granularities": [["segment"], "segment"],
        "chunking_strategy": ["auto"],
        "n": [1],
        "best_of": [1],
        "beam_size": [1],
        "hotwords": [],
        "keywords": [],
        "languages": [],
        "known_speaker_names": [],
        "to_language": ["en"],
        "word_timestamps": [False],
    }
    ALIASES: ClassVar[dict[str, str]] = {"initial_prompt": "prompt", "max_tokens": "max_completion_tokens"}
    NO_EFFECT: ClassVar[set[str]] = {"user"}

    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Format = "json"
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    user: str | None = None
    include: list[Literal["logprobs"]] = []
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
    """Transcribe a recording, sent as the field `file` of a multipart form, in the language that is spoken."""
    return await _answer(exchange, "transcribe")


async def translate(exchange: Exchange) -> web.Response:
    """Translate a recording, sent as the field `file` of a multipart form, into English text."""
    return await _answer(exchange, "translate")


async def _answer(exchange: Exchange, task: Literal["transcribe", "translate"]) -> web.Response:
    fields, content = parse_form(exchange.http.headers.get("Content-Type", ""), await exchange.read_bytes())
    body = exchange.parse(fields, AudioBody)
    if body.include and "json" not in body.response_format:
        raise RequestError("include needs response_format json or verbose_json.", param="include")
    model = await exchange.find_model(_model_name(exchange, body.model))
    timestamps = body.response_format in TIMED_FORMATS
    recording = Recording(content, task, language_code(body.language), body.prompt, timestamps)
    transcript = await Transcriber(exchange, model, body.sampling).run(recording)
    return respond(transcript, body.response_format, with_logprobs=bool(body.include))


def _model_name(exchange: Exchange, given: str | None) -> str | None:
    """OpenAI's names, or none, mean the first model that transcribes and that the caller may use."""
    if given and (given not in OPENAI_MODEL_NAMES or exchange.server.find_deployment(given)):
        return given
    usable = (each for each in exchange.server.deployments if exchange.may_use(each.base_model))
    return next((each.names[0] for each in usable if each.folder.config.get("model_type") in TRANSCRIBERS), None)
