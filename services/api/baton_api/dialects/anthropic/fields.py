"""The shape of a Messages request."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_api.dialects.conversation import MAX_MESSAGES, json_text
from baton_api.dialects.fields import NEEDS_CHOICES, ConversationBody, ReasoningEffort, TokenLimit
from baton_shared.messages.preprocess import Constraint

REQUIRED_BY_BLOCK_TYPE: dict[str, tuple[str, ...]] = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "thinking": ("thinking",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
    "search_result": (),
    "compaction": (),
}


class BlockSource(Struct):
    NO_EFFECT: ClassVar[set[str]] = {"media_type"}  # The format is read from the bytes.

    type: Literal["base64", "url", "text", "content"]
    data: str = ""
    url: str = ""
    content: "str | list[ContentBlock]" = ""


class ContentBlock(Struct):
    """Blocks of every type in one struct, since a history may hold types that only Anthropic's servers know."""

    READ_TYPES: ClassVar[set[str]] = set(REQUIRED_BY_BLOCK_TYPE)
    NO_EFFECT: ClassVar[set[str]] = {"cache_control", "citations", "caller"}

    type: str
    text: str | None = None
    source: BlockSource | str | None = None  # A search result's is its address.
    title: str | None = None
    context: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock]" = []
    is_error: bool = False
    tool_name: str | None = None

    def __post_init__(self) -> None:
        for name in REQUIRED_BY_BLOCK_TYPE.get(self.type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"A block of the type {self.type} needs `{name}`")


class SystemBlock(Struct, tag="text"):
    NO_EFFECT: ClassVar[set[str]] = {"cache_control", "citations"}

    text: str


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ToolDefinition(Struct):
    READ_TYPES: ClassVar[set[str]] = {"custom"}
    NO_EFFECT: ClassVar[set[str]] = {"cache_control", "eager_input_streaming"}

    name: str = ""
    type: str = "custom"  # Any other type is a tool that Anthropic defines or runs.
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = []
    strict: bool = False


class ToolPolicy(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountBody(ConversationBody, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = (
        ConversationBody.UNSUPPORTED
        | NEEDS_CHOICES
        | {"logprobs": [False], "container": [], "mcp_servers": [[]], "thread": [], "compaction": []}
    )
    NO_EFFECT: ClassVar[set[str]] = ConversationBody.NO_EFFECT | {
        "cache_control",
        "diagnostics",
        "speed",
        "inference_geo",
    }

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[SystemBlock] = []
    tools: list[ToolDefinition] = []
    tool_choice: ToolPolicy | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    context_management: dict[str, Any] | None = None

    def template_kwargs(self) -> dict[str, Any]:
        """As on Anthropic's API, thinking is off unless it is asked for, and an effort does not turn it on."""
        defaults: dict[str, Any] = {"enable_thinking": False, "thinking": False}
        if self.output_config and self.output_config.effort:
            defaults["reasoning_effort"] = self.output_config.effort
        return defaults | super().template_kwargs()

    def constraints(self) -> Iterator[Constraint]:
        yield from super().constraints()
        if wanted := (self.output_config and self.output_config.format) or self.output_format:
            yield Constraint("json_schema", json_text(wanted.schema), "output_config.format")


class MessagesBody(CountBody, kw_only=True):
    max_tokens: TokenLimit
