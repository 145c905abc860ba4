"""The shape of a Messages request. Within it, a field that is not listed, such as `cache_control`, changes nothing."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import Meta, Struct

from baton_api.dialects.openai.messages import MAX_MESSAGES
from baton_api.dialects.openai.tools import ReasoningEffort
from baton_api.generation.request import SamplingOptions


class EncodedSource(Struct, tag="base64"):
    data: str


class LinkedSource(Struct, tag="url"):
    url: str


class PlainSource(Struct, tag="text"):
    data: str


class TextBlock(Struct, tag="text"):
    text: str


class ImageBlock(Struct, tag="image"):
    source: EncodedSource | LinkedSource


class DocumentBlock(Struct, tag="document"):
    source: PlainSource | EncodedSource | LinkedSource
    title: str | None = None
    context: str | None = None


class ToolReferenceBlock(Struct, tag="tool_reference"):
    tool_name: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


Shown: TypeAlias = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Shown] | None = None
    is_error: bool | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Shown | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock]


class ToolDefinition(Struct):
    name: str = ""
    type: str | None = None  # anything but "custom" is a tool that Anthropic defines or runs
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None


class ToolPolicy(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountBody(SamplingOptions, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {"container": [], "mcp_servers": [[]]}

    prompt_logprobs: None = None  # The answer has no place for them.
    model: str | None = None
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[TextBlock] = []
    tools: list[ToolDefinition] = []
    tool_choice: ToolPolicy | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    context_management: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    # These cannot change the answer.
    metadata: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None
    diagnostics: dict[str, Any] | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None


class MessagesBody(CountBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)]
    stop_sequences: list[str] = []
    stream: bool = False
    cache_salt: str = ""
