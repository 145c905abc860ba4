"""OpenAI's chat messages, and their translation to the turns that preprocess takes."""

from typing import Annotated, Any, Literal, Protocol, TypeAlias

from msgspec import Meta, Struct

from baton_api.dialects.json_text import json_text
from baton_api.generation.request import require_sendable
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, ToolCall, Turn

MAX_MESSAGES = 10_000


class Link(Struct):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class AudioData(Struct):
    data: str  # base64
    format: str | None = None  # The bytes are trusted, not this label.


class TextContent(Struct, tag="text"):
    text: str


class RefusalContent(Struct, tag="refusal"):
    refusal: str


class ImageContent(Struct, tag="image_url"):
    image_url: Link | str


class AudioLinkContent(Struct, tag="audio_url"):
    audio_url: Link | str


class AudioContent(Struct, tag="input_audio"):
    input_audio: AudioData


Content: TypeAlias = TextContent | RefusalContent | ImageContent | AudioLinkContent | AudioContent


class Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class FunctionCall(Struct):
    function: Function
    id: str | None = None


class Message(Struct):
    """Clients send answers back as they got them, so a field that is not listed here is passed over."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Content | str] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[FunctionCall] | None = None
    tool_call_id: str | None = None
    function_call: dict[str, Any] | None = None
    audio: dict[str, Any] | None = None


Messages: TypeAlias = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class TemplateFields(Protocol):
    """What a body says about applying the chat template."""

    add_generation_prompt: bool | None
    continue_final_message: bool
    chat_template_kwargs: dict[str, Any]


def to_chat(messages: list[Message], fields: TemplateFields, add_special_tokens: bool) -> Chat:
    if fields.continue_final_message and fields.add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true.", param="continue_final_message"
        )
    require_sendable(fields.chat_template_kwargs, "chat_template_kwargs")
    return Chat(
        [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)],
        add_generation_prompt=not fields.continue_final_message and fields.add_generation_prompt is not False,
        continue_final_message=fields.continue_final_message,
        add_special_tokens=add_special_tokens,
        template_kwargs=fields.chat_template_kwargs,
    )


def _turn(message: Message, where: str) -> Turn:
    for name in ("function_call", "audio"):
        if getattr(message, name) is not None:
            raise RequestError(f"{where}.{name} is not supported.", param=f"{where}.{name}")
    content = message.refusal if message.content is None else message.content
    if content is None and message.role not in ("assistant", "tool"):
        raise RequestError(f"{where}.content is required for the role {message.role}.", param=f"{where}.content")
    parts = [content] if isinstance(content, str) else content or []
    return Turn(
        "system" if message.role == "developer" else message.role,
        [_part(part, f"{where}.content[{index}]") for index, part in enumerate(parts)],
        name=message.name,
        reasoning=message.reasoning or message.reasoning_content,
        tool_calls=[_tool_call(call) for call in message.tool_calls or ()],
        tool_call_id=message.tool_call_id,
    )


def _part(part: Content | str, where: str) -> TextPart | MediaPart:
    match part:
        case str(text) | TextContent(text) | RefusalContent(text):
            return TextPart(text)
        case ImageContent(link):
            link = Link(link) if isinstance(link, str) else link
            return MediaPart("image", link.url, where, low_detail=link.detail == "low")
        case AudioLinkContent(link):
            return MediaPart("audio", link if isinstance(link, str) else link.url, where)
        case AudioContent(AudioData(data)):
            return MediaPart("audio", data if data.startswith("data:") else f"data:;base64,{data}", where)


def _tool_call(call: FunctionCall) -> ToolCall:
    return ToolCall(call.id or "", call.function.name, json_text(call.function.arguments or {}))
