"""The shape of a Responses request."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_api.dialects.constraints import ANY_OBJECT
from baton_api.dialects.conversation import MAX_MESSAGES, json_text
from baton_api.dialects.fields import NEEDS_CHOICES, ConversationBody
from baton_api.generation.request import TopCount
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Constraint


class CustomFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ToolEntry(Struct, omit_defaults=True):
    READ_TYPES: ClassVar[set[str]] = {"function", "custom", "namespace"}  # OpenAI defines or runs the other tools.

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: CustomFormat | None = None
    tools: "list[ToolEntry]" = []


class ToolPick(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[dict[str, Any]] | None = None


class InputPart(Struct, omit_defaults=True):
    NO_EFFECT: ClassVar[set[str]] = {"annotations", "logprobs", "parsed"}

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None


class InputItem(Struct, omit_defaults=True):
    """Items of every type in one struct, since a message may leave its type out."""

    READ_TYPES: ClassVar[set[str]] = {
        *("message", "agent_message", "reasoning", "additional_tools", "tool_search_output", "item_reference"),
        *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    }
    NO_EFFECT: ClassVar[set[str]] = {"status", "phase", "parsed_arguments"}

    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] = []
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str = ""
    output: str | list[InputPart] = ""
    tools: list[ToolEntry] = []
    author: str | None = None  # of a message from another of Codex's agents


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool = False  # A schema is enforced either way.


class TextConfig(Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class ResponsesBody(ConversationBody, kw_only=True, omit_defaults=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = (
        ConversationBody.UNSUPPORTED
        | NEEDS_CHOICES
        | {
            "truncation": ["disabled"],
            "context_management": [[]],
            "prompt": [],
            "previous_input_messages": [[]],
        }
    )
    NO_EFFECT: ClassVar[set[str]] = ConversationBody.NO_EFFECT | {"client_metadata", "access_programs"}

    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    tools: list[ToolEntry] = []
    tool_choice: Literal["auto", "none", "required"] | ToolPick = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    include: list[str] = []
    top_logprobs: TopCount = 0
    enable_response_messages: bool = False  # vLLM's: also give the prompt and the answer as the model saw them
    store: bool | None = None  # None stores it if that can be done
    background: bool = False
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None

    # The response only repeats these.
    max_tool_calls: int | None = None  # It counts only hosted tools.
    metadata: dict[str, Any] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def input_items(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    @property
    def text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")

    def constraints(self) -> Iterator[Constraint]:
        yield from super().constraints()
        if self.text_format.type == "text":
            return
        schema = ANY_OBJECT if self.text_format.type == "json_object" else self.text_format.schema
        if schema is None:
            raise RequestError("text.format.schema is required.", param="text.format.schema")
        yield Constraint("json_schema", json_text(schema), "text.format")
