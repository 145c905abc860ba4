"""OpenAI's chat fields for tools, and how an answer's calls look."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from baton_api.dialects.conversation import json_text
from baton_api.generation.events import new_call_id
from baton_api.validation import shorten
from baton_shared.errors import RequestError
from baton_shared.messages.detok import CallDelta
from baton_shared.messages.preprocess import Chat, Tool, ToolCall


class FunctionDefinition(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionTool(Struct):
    function: FunctionDefinition
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    tools: list[FunctionTool]
    mode: Literal["auto", "required"] = "auto"


class ToolSelection(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionDefinition | None = None
    allowed_tools: AllowedTools | None = None


ToolChoice: TypeAlias = Literal["auto", "none", "required", "any"] | ToolSelection  # Mistral says `any` for `required`.


def to_tools(tools: list[FunctionTool]) -> list[Tool]:
    return [
        Tool(
            function.name,
            function.description,
            json_text(function.parameters) if function.parameters else None,
            strict=function.strict,
        )
        for function in (tool.function for tool in tools)
    ]


def add_tools(chat: Chat, tools: list[FunctionTool], choice: ToolChoice, parallel_calls: bool) -> None:
    chat.tools, chat.parallel_tool_calls = to_tools(tools), parallel_calls
    if isinstance(choice, str):
        chat.tool_choice = "required" if choice == "any" else choice
    elif choice.type == "function" and choice.function:
        chat.named_tool = choice.function.name
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        allowed = {tool.function.name for tool in choice.allowed_tools.tools}
        if unknown := allowed - {tool.name for tool in chat.tools}:
            problem = f"tool_choice allows {shorten(min(unknown))}, which is not in tools."
            raise RequestError(problem, param="tool_choice")
        chat.tools = [tool for tool in chat.tools if tool.name in allowed]
        chat.tool_choice = choice.allowed_tools.mode
    else:
        raise RequestError(f"tool_choice.{choice.type} is required.", param=f"tool_choice.{choice.type}")


def whole_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def call_delta(delta: CallDelta) -> dict[str, Any]:
    if delta.name is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    return {"index": delta.index} | whole_call(ToolCall(new_call_id(), delta.name, delta.arguments))
