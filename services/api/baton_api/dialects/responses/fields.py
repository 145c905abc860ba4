"""The shape of a Responses request."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_api.dialects.openai.messages import MAX_MESSAGES
from baton_api.dialects.openai.tools import ReasoningEffort
from baton_api.generation.request import SamplingOptions


class CustomFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ToolEntry(Struct, omit_defaults=True):
    type: str  # function, custom or namespace; any other is one that OpenAI defines or runs
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[ToolEntry] | None" = None


class ToolPick(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[dict[str, Any]] | None = None


class ItemPart(Struct):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None


class Item(Struct):
    """Items of every type, since a message may leave its type out. Clients send output items back as they got them."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[ItemPart] | None = None
    tools: list[ToolEntry] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # A schema is enforced either way.


class TextConfig(Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(Struct):
    effort: ReasoningEffort | None = None
    summary: str | None = None


class ResponsesBody(SamplingOptions, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "context_management": [[]],
        "prompt": [],
        "moderation": [],
    }

    prompt_logprobs: None = None  # The answer has no place for them.
    model: str | None = None
    input: str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    stream: bool = False
    tools: list[ToolEntry] = []
    tool_choice: Literal["auto", "none", "required"] | ToolPick = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] = []
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: str = ""

    # These cannot change the answer.
    store: bool | None = None  # Nothing is stored, and the response says so.
    max_tool_calls: int | None = None  # It counts only hosted tools.
    metadata: dict[str, Any] | None = None
    client_metadata: dict[str, Any] | None = None
    access_programs: dict[str, Any] | None = None
    stream_options: dict[str, Any] | None = None
    user: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
