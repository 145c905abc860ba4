"""Shows the model every tool as a plain function, and remembers what each really is.

A namespace's tools get its name before theirs. A custom tool, which takes free text, gets one string parameter.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from baton_api.dialects.json_text import json_text
from baton_api.dialects.notices import note_skipped
from baton_api.dialects.responses.fields import ResponsesBody, ToolEntry, ToolPick
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, Tool

OWN_TYPES = ("function", "custom", "namespace")


@dataclass(frozen=True)
class Origin:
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
        self._origins: dict[str, Origin] = {}
        self._add(body.tools, None)
        for item in () if isinstance(body.input, str) else body.input:
            self._add(item.tools or (), None, may_repeat=True)

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def offer(self, chat: Chat) -> None:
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
        about = namespace.description if namespace else None  # Only its first tool carries this.
        for entry in entries:
            if entry.type not in OWN_TYPES:
                note_skipped(f"the hosted tool {entry.type}", "OpenAI defines or runs it")
            elif not entry.name:
                raise RequestError(f"tools: a tool of the type {entry.type} needs a name.", param="tools")
            elif entry.type == "namespace":
                if namespace:
                    raise RequestError("tools: a namespace cannot hold another.", param="tools")
                self._add(entry.tools or (), entry, may_repeat)
            else:
                origin = Origin(entry.name, namespace.name if namespace else None, entry.type == "custom")
                name = flat_name(origin.name, origin.namespace)
                if not (may_repeat and name in self._origins):
                    self._origins[name] = origin
                    self._tools.append(_as_function(entry, name, about))
                about = None


def _as_function(entry: ToolEntry, name: str, about: str | None) -> Tool:
    notes, parameters, strict = [about, entry.description], entry.parameters, bool(entry.strict)
    if entry.type == "custom":
        text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
        if entry.format and entry.format.syntax == "regex":
            text["pattern"], strict = f"^(?:{entry.format.definition or ''})$", True
        elif entry.format and entry.format.definition:
            notes.append(f"The input must follow this Lark grammar:\n{entry.format.definition}")
            note_skipped("the enforcement of custom tools' Lark grammars", "the model is only shown them")
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    schema = json_text(parameters) if parameters else None
    return Tool(name, "\n".join(filter(None, notes)) or None, schema, strict)
