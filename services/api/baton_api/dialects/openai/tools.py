"""OpenAI's fields for tools and reasoning, and how an answer's calls look."""

from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

from baton_api.dialects.json_text import json_text
from baton_api.generation.events import new_call_id
from baton_shared.messages.detok import CallDelta
from baton_shared.messages.preprocess import Chat, Tool, ToolCall


class FunctionDefinition(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Struct):
    function: FunctionDefinition
    type: Literal["function"] = "function"


class FunctionName(Struct):
    name: str


class NamedChoice(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


class Thinking(Struct):
    type: Literal["enabled", "disabled"]


ToolChoice: TypeAlias = Literal["auto", "none", "required"] | NamedChoice
ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ToolFields(Protocol):
    tools: list[FunctionTool]
    tool_choice: ToolChoice
    parallel_tool_calls: bool


def to_tools(tools: list[FunctionTool]) -> list[Tool]:
    return [
        Tool(
            function.name,
            function.description,
            json_text(function.parameters) if function.parameters else None,
            strict=bool(function.strict),
        )
        for function in (tool.function for tool in tools)
    ]


def add_tools(chat: Chat, fields: ToolFields) -> None:
    chat.tools, chat.parallel_tool_calls = to_tools(fields.tools), fields.parallel_tool_calls
    if isinstance(fields.tool_choice, NamedChoice):
        chat.named_tool = fields.tool_choice.function.name
    else:
        chat.tool_choice = fields.tool_choice


def add_thinking(chat: Chat, effort: str | None, enabled: bool | None) -> None:
    """Templates know the switch by two names. What the client set in `chat_template_kwargs` wins."""
    variables: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
    if effort or enabled is not None:
        variables |= dict.fromkeys(("enable_thinking", "thinking"), effort != "none" if enabled is None else enabled)
    chat.template_kwargs = variables | chat.template_kwargs


def whole_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def call_delta(delta: CallDelta) -> dict[str, Any]:
    if delta.name is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    return {"index": delta.index} | whole_call(ToolCall(new_call_id(), delta.name, delta.arguments))
