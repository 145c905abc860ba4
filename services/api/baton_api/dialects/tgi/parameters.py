"""TGI's request, the rules that it holds one to, and its translation."""

import re
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from baton_api.dialects.conversation import json_text
from baton_api.dialects.fields import MISSING_SAMPLERS
from baton_api.generation.deployment import ServedModel
from baton_api.generation.request import Request, SamplingOptions
from baton_api.server import Server
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, Constraint, MediaPart, Text, TextPart, Turn

IMAGE = re.compile(r"!\[\]\(([^()]*+)\)")
MAX_BEST_OF = 128
TO_THE_END = 2**31  # tokens; the context then sets the limit, and not the model's generation config


class Grammar(Struct):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: dict[str, Any] | str


class Parameters(Struct):
    """`_check` has the ranges, because a stream reports a wrong range as an event, but a wrong type with a status."""

    ALIASES: ClassVar[dict[str, str]] = {
        "max_tokens": "max_new_tokens",
        "stop_sequences": "stop",
        "repeat_penalty": "repetition_penalty",
    }
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = MISSING_SAMPLERS | {
        "min_p": [0],
        "presence_penalty": [0],
        "logit_bias": [{}],
        "min_new_tokens": [0],
        "ignore_eos": [False],
        "bad_words": [[]],
        "bad_words_ids": [[]],
        "num_return_sequences": [1],
    }

    do_sample: bool | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    best_of: int | None = None
    stop: list[str] | None = None
    truncate: int | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: int | None = None
    grammar: Grammar | None = None
    adapter_id: str | None = None
    watermark: bool | None = None

    @property
    def samples(self) -> bool:
        shaping = (self.temperature, self.top_k, self.top_p, self.typical_p)
        return bool(self.do_sample) or any(each is not None for each in shaping)

    @property
    def detailed(self) -> bool:
        return bool(self.details or self.decoder_input_details)


class GenerateBody(Struct, kw_only=True):
    inputs: str
    # TGI samples when this is left out, but not when it is empty.
    parameters: Parameters = msgspec.field(default_factory=lambda: Parameters(do_sample=True))
    stream: bool = False  # only `POST /` goes by this; the other routes each have one form
    model: str | None = None

    def chosen_model(self, server: Server) -> str | None:
        """TGI has no such field, so a server with one model pays no heed to what a client puts there."""
        return self.model if len(server.deployments) + len(server.catalog.problems) > 1 else None


async def to_request(model: ServedModel, body: GenerateBody, stream: bool) -> Request:
    given = body.parameters
    _check(body, stream)
    choices = given.best_of or 1
    has_images = bool(IMAGE.search(body.inputs)) and model.was_trained_on_pictures
    return Request(
        inputs=[_prompt(body.inputs, takes_images=has_images)],
        # Every option is set, as TGI takes none from the model's generation config.
        sampling=SamplingOptions(
            max_tokens=given.max_new_tokens or TO_THE_END,
            temperature=(given.temperature or 1.0) if given.samples else 0.0,
            top_k=given.top_k or 0,
            top_p=given.top_p or 1.0,
            min_p=0.0,
            typical_p=given.typical_p or 1.0,
            repetition_penalty=given.repetition_penalty or 1.0,
            frequency_penalty=given.frequency_penalty or 0.0,
            seed=given.seed,
            prompt_logprobs=0 if given.decoder_input_details else None,
        ),
        n=choices,
        stop=given.stop or [],
        include_stop=True,
        logprobs=(given.top_n_tokens or 0) if stream or given.detailed or choices > 1 else None,
        truncate_prompt_tokens=given.truncate,
        max_tokens_must_fit=given.max_new_tokens is not None,
        constraint=_constraint(given.grammar) if given.grammar else None,
        stream=stream,
        input_param="inputs",
        logprobs_param="top_n_tokens",
    )


def _check(body: GenerateBody, stream: bool) -> None:
    given = body.parameters
    several = (given.best_of or 1) > 1
    positive = ("temperature", "repetition_penalty", "top_k", "max_new_tokens", "truncate", "best_of")
    broken_rules = [
        (not body.inputs, "`inputs` cannot be empty"),
        *((value <= 0, f"`{name}` must be strictly positive") for name, value in _set(given, *positive)),
        *(
            (not 0 < value < 1, f"`{name}` must be > 0.0 and < 1.0")
            for name, value in _set(given, "top_p", "typical_p")
        ),
        ((given.seed or 0) < 0, "`seed` must not be negative"),
        ((given.top_n_tokens or 0) < 0, "`top_n_tokens` must not be negative"),
        ((given.best_of or 1) > MAX_BEST_OF, f"`best_of` must be at most {MAX_BEST_OF}"),
        (several and stream, "`best_of` must be 1 in a stream"),
        (several and not given.samples, "`best_of` above 1 needs sampling"),
        (several and given.seed is not None, "`best_of` above 1 cannot have a `seed`"),
        (stream and given.decoder_input_details, "`decoder_input_details` cannot be streamed"),
        (given.watermark, "`watermark` is not supported: Baton does not watermark text"),
    ]
    for broken, rule in broken_rules:
        if broken:
            raise RequestError(rule)


def _set(given: Parameters, *names: str) -> list[tuple[str, float]]:
    return [(name, value) for name in names if (value := getattr(given, name)) is not None]


def _prompt(inputs: str, takes_images: bool) -> Text | Chat:
    """To a text model, the markdown for an image is text like any other."""
    pieces = IMAGE.split(inputs) if takes_images else [inputs]
    if len(pieces) == 1:
        return Text(inputs)
    parts = [
        MediaPart("image", piece, f"inputs (image {index // 2 + 1})") if index % 2 else TextPart(piece)
        for index, piece in enumerate(pieces)
    ]
    return Chat([Turn("user", parts)], continue_final_message=True, add_special_tokens=True, untemplated=True)


def _constraint(grammar: Grammar) -> Constraint:
    value = grammar.value
    if grammar.type == "regex" and not isinstance(value, str):
        raise RequestError("`grammar` of the type regex needs a string as its value")
    if grammar.type == "json_schema" and isinstance(value, dict):
        value = value.get("schema", value)  # It comes wrapped, beside a name.
    return Constraint("regex" if grammar.type == "regex" else "json_schema", json_text(value), "grammar")
