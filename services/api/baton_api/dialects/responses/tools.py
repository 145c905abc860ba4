"""Shows the model every tool as a plain function, and remembers each tool's own name and type.

A tool in a namespace is called NAMESPACE__NAME. A custom tool, which takes free text, gets one string parameter.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from baton_api.dialects.conversation import json_text
from baton_api.dialects.responses.fields import ResponsesBody, ToolEntry, ToolPick
from baton_api.http.fields import log_skipped
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, Tool

FUNCTION_FIELDS = ("type", "name", "description", "parameters", "strict")


@dataclass(frozen=True)
class ToolOrigin:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json_text({"input": text})


def custom_input(arguments: str) -> str:
    """If the model did not keep to the one parameter, the tool gets what it wrote, and can say what is wrong."""
    try:
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except (msgspec.MsgspecError, ValueError):
        return arguments
    return text


class Toolbox:
    def __init__(self, body: ResponsesBody) -> None:
        self._body = body
        self._tools: list[Tool] = []
        self._origins: dict[str, ToolOrigin] = {}
        self._add(body.tools, None)
        for item in body.input_items:
            self._add(item.tools, None, may_repeat=True)

    def origin(self, name: str) -> ToolOrigin:
        return self._origins.get(name) or ToolOrigin(name)

    def describe(self) -> list[ToolEntry | dict[str, Any]]:
        """The tools as a response lists them. A function has all of its fields, even those that were left out."""
        return [
            {name: getattr(tool, name) for name in FUNCTION_FIELDS} if tool.type == "function" else tool
            for tool in self._body.tools
            if tool.type in ToolEntry.READ_TYPES
        ]

    def add_to(self, chat: Chat) -> None:
        choice = self._body.tool_choice
        chat.tools, chat.parallel_tool_calls = self._tools, self._body.parallel_tool_calls
        if not isinstance(choice, ToolPick):
            chat.tool_choice = choice
        elif choice.type == "allowed_tools":
            allowed = {str(each.get("name")) for each in choice.tools or ()}
            origins = self._origins
            chat.tools = [it for it in self._tools if allowed & {origins[it.name].name, origins[it.name].namespace}]
            chat.tool_choice = choice.mode or "auto"
        elif choice.name is None:
            raise RequestError("tool_choice.name is required.", param="tool_choice.name")
        else:
            chat.named_tool = flat_name(choice.name, choice.namespace)

    def _add(self, entries: Iterable[ToolEntry], namespace: ToolEntry | None, may_repeat: bool = False) -> None:
        about = namespace.description if namespace else None  # It is shown once, with the namespace's first tool.
        for entry in entries:
            if entry.type not in ToolEntry.READ_TYPES:
                log_skipped(f"the hosted tool {entry.type}", "OpenAI defines or runs it")
            elif not entry.name:
                raise RequestError(f"tools: a tool of the type {entry.type} needs a name.", param="tools")
            elif entry.type == "namespace":
                if namespace:
                    raise RequestError("tools: a namespace cannot hold another.", param="tools")
                self._add(entry.tools, entry, may_repeat)
            else:
                origin = ToolOrigin(entry.name, namespace.name if namespace else None, entry.type == "custom")
                name = flat_name(origin.name, origin.namespace)
                if not (may_repeat and name in self._origins):
                    self._origins[name] = origin
                    self._tools.append(_as_function(entry, name, about))
                about = None


def _as_function(entry: ToolEntry, name: str, about: str | None) -> Tool:
    notes, parameters, strict = [about, entry.description], entry.parameters, entry.strict
    if entry.type == "custom":
        text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
        if entry.format and entry.format.syntax == "regex":
            text["pattern"], strict = f"^(?:{entry.format.definition or ''})$", True
        elif entry.format and entry.format.definition:
            notes.append(f"The input must follow this Lark grammar:\n{entry.format.definition}")
            log_skipped("the enforcement of custom tools' Lark grammars", "the model is only shown them")
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    schema = json_text(parameters) if parameters else None
    return Tool(name, "\n".join(filter(None, notes)) or None, schema, strict)
