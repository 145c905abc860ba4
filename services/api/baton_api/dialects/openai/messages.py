"""OpenAI's chat messages, and their translation to the turns that preprocess takes."""

from typing import Annotated, Any, ClassVar, Literal, Protocol, TypeAlias

from msgspec import Meta, Struct

from baton_api.dialects.conversation import MAX_MESSAGES, json_text
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, ToolCall, Turn


class MediaUrl(Struct):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class AudioData(Struct):
    NO_EFFECT: ClassVar[set[str]] = {"format"}  # The format is read from the bytes.

    data: str  # base64


class TextContent(Struct, tag="text"):
    NO_EFFECT: ClassVar[set[str]] = {"cache_control", "annotations"}

    text: str


class InputTextContent(TextContent, tag="input_text"):
    """The Responses API's name for text, which a conversation that began there still has."""


class OutputTextContent(TextContent, tag="output_text"):
    """The Responses API's name for an answer's text."""


class RefusalContent(Struct, tag="refusal"):
    refusal: str


class ThinkingContent(Struct, tag="thinking"):
    """Reasoning, in a conversation that began on Anthropic's or Mistral's API."""

    thinking: str | list[TextContent]


class ImageContent(Struct, tag="image_url"):
    image_url: MediaUrl | str


class AudioUrlContent(Struct, tag="audio_url"):
    audio_url: MediaUrl | str


class AudioContent(Struct, tag="input_audio"):
    input_audio: AudioData


class VideoContent(Struct, tag="video_url"):
    """vLLM takes it. It is known here only so that the refusal can say why."""

    video_url: Any = None


VisibleContent: TypeAlias = (
    TextContent | InputTextContent | OutputTextContent | RefusalContent | ImageContent | AudioUrlContent | AudioContent
)


class FunctionCall(Struct):
    NO_EFFECT: ClassVar[set[str]] = {"parsed_arguments"}

    name: str
    arguments: str | dict[str, Any] | None = None


class MessageToolCall(Struct):
    NO_EFFECT: ClassVar[set[str]] = {"type", "index"}

    function: FunctionCall
    id: str = ""


class ChatMessage(Struct):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {"function_call": [], "audio": [], "images": [[]]}
    NO_EFFECT: ClassVar[set[str]] = {"id", "annotations", "parsed", "cache_control"}

    role: Annotated[str, Meta(pattern=r"^[\w-]{1,64}$")]  # The chat template decides which roles exist.
    content: str | list[VisibleContent | ThinkingContent | VideoContent | str] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] = []
    tool_call_id: str | None = None


Messages: TypeAlias = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


class TemplateFields(Protocol):
    """What a body says about applying the chat template."""

    add_generation_prompt: bool | None
    continue_final_message: bool

    def template_kwargs(self) -> dict[str, Any]: ...


def to_chat(messages: list[ChatMessage], fields: TemplateFields, add_special_tokens: bool, where: str) -> Chat:
    if fields.continue_final_message and fields.add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true.", param="continue_final_message"
        )
    return Chat(
        [_turn(message, f"{where}[{index}]") for index, message in enumerate(messages)],
        add_generation_prompt=not fields.continue_final_message and fields.add_generation_prompt is not False,
        continue_final_message=fields.continue_final_message,
        add_special_tokens=add_special_tokens,
        template_kwargs=fields.template_kwargs(),
    )


def _turn(message: ChatMessage, where: str) -> Turn:
    content = message.refusal if message.content is None else message.content
    if content is None and message.role not in ("assistant", "tool"):
        raise RequestError(f"{where}.content is required for the role {message.role}.", param=f"{where}.content")
    turn = Turn(
        "system" if message.role == "developer" else message.role,
        parts=[],
        name=message.name,
        reasoning=message.reasoning or message.reasoning_content,
        tool_calls=[_tool_call(call) for call in message.tool_calls],
        tool_call_id=message.tool_call_id,
    )
    for index, part in enumerate([content] if isinstance(content, str) else content or []):
        if isinstance(part, ThinkingContent):
            thought = part.thinking if isinstance(part.thinking, str) else "".join(it.text for it in part.thinking)
            turn.reasoning = (turn.reasoning or "") + thought
        elif isinstance(part, VideoContent):
            param = f"{where}.content[{index}].type"
            raise RequestError(f"{param}: Baton reads no video. Send some of its frames as images.", param=param)
        else:
            turn.parts.append(_part(part, f"{where}.content[{index}]"))
    return turn


def _part(part: VisibleContent | str, where: str) -> TextPart | MediaPart:
    match part:
        case str(text) | TextContent(text) | RefusalContent(text):
            return TextPart(text)
        case ImageContent(link):
            link = MediaUrl(link) if isinstance(link, str) else link
            return MediaPart("image", link.url, where, low_detail=link.detail == "low")
        case AudioUrlContent(link):
            return MediaPart("audio", link if isinstance(link, str) else link.url, where)
        case AudioContent(AudioData(data)):
            return MediaPart("audio", data if data.startswith("data:") else f"data:;base64,{data}", where)


def _tool_call(call: MessageToolCall) -> ToolCall:
    return ToolCall(call.id, call.function.name, json_text(call.function.arguments or {}))
