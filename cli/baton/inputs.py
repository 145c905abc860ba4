"""What a caller passes in, and its translation to the fields of a request. The server checks the values."""

import io
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from enum import Enum
from typing import Any, NotRequired, TypeAlias, TypedDict

Json: TypeAlias = dict[str, Any]

DEFAULT_MAX_TOKENS = 16
# The modes that PNG stores exactly, and that the server therefore converts as it would a user's own file.
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]  # {"image": one or several of Pillow's pictures, or URLs}
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


Prompt: TypeAlias = str | TextPrompt | TokensPrompt


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(slots=True)
class StructuredOutputsParams:
    """The form that an answer must have. Set one of the first six."""

    json: str | Json | type | None = None  # a schema, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    """How tokens are drawn. The defaults are vLLM's, and not those of the model's generation config."""

    n: int = 1
    max_tokens: int | None = DEFAULT_MAX_TOKENS
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | Json | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """An adapter, which is loaded when it is first used. Give a new name or id after its files have changed."""

    lora_name: str
    lora_int_id: int
    lora_path: str


def sampling_fields(params: SamplingParams | None) -> Json:
    """None takes the model's generation config."""
    if params is None:
        return {"max_tokens": DEFAULT_MAX_TOKENS}
    values = {field.name: getattr(params, field.name) for field in fields(SamplingParams)}
    del values["output_kind"]
    if params.logprobs is not None:
        values |= {"logprobs": True, "top_logprobs": params.logprobs}
    if form := params.structured_outputs:
        given = dict(form) if isinstance(form, Mapping) else asdict(form)
        if hasattr(given.get("json"), "model_json_schema"):
            given["json"] = given["json"].model_json_schema()
        values["structured_outputs"] = without_none(given)
    return without_none(values)


def prompt_fields(prompt: Prompt | Sequence[int]) -> Json:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt}
    given: Json = dict(prompt)
    text, token_ids = given.pop("prompt", None), given.pop("prompt_token_ids", None)
    media = dict(given.pop("multi_modal_data", None) or {})
    values = {"prompt": text if token_ids is None else token_ids, "cache_salt": given.pop("cache_salt", None)}
    if (images := media.pop("image", None)) is not None:
        values["images"] = [_picture_url(image) for image in (images if isinstance(images, list | tuple) else [images])]
    if unknown := [*without_none(given), *media]:
        raise ValueError(f"A prompt cannot have {unknown[0]!r}. It takes text or token ids, images and a cache_salt.")
    return without_none(values)


def with_picture_urls(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A chat message, with OpenAI's `image_url` parts in place of vLLM's `image_pil`."""
    if not isinstance(message, Mapping) or not isinstance(content := message.get("content"), list):
        return message
    parts = [
        {"type": "image_url", "image_url": _picture_url(part["image_pil"])}
        if isinstance(part, Mapping) and "image_pil" in part
        else part
        for part in content
    ]
    return {**message, "content": parts}


def _picture_url(picture: Any) -> str:
    if isinstance(picture, str):
        return picture
    if not hasattr(picture, "save"):
        raise TypeError(f"An image must be a PIL.Image or a URL, not a {type(picture).__name__}.")
    file = io.BytesIO()
    (picture if picture.mode in PNG_MODES else picture.convert("RGB")).save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def without_none(values: Mapping[str, Any]) -> Json:
    return {name: value for name, value in values.items() if value is not None}
