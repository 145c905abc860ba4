"""Checks a request's tools, and writes them into the conversation for a model whose template cannot."""

import json
import re
from typing import Any

from msgspec.structs import replace

from baton_preprocess.answers.constraints import read_json_field
from baton_preprocess.answers.formats import CallFormat
from baton_preprocess.chat.openai_shapes import parse_arguments, tool_description
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, TextPart, Tool, Turn

MAX_TOOLS = 512
TOOL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
INSTRUCTIONS = """You can call these tools:
{tools}

To call one, answer in exactly this form:
{example}

The result then comes back between <tool_response> and </tool_response>. If no tool is needed, answer as usual."""


def check_tools(chat: Chat) -> None:
    if len(chat.tools) > MAX_TOOLS:
        raise RequestError(f"tools may hold at most {MAX_TOOLS} tools.", param="tools")
    names: set[str] = set()
    for index, tool in enumerate(chat.tools):
        where = f"tools[{index}]"
        if not TOOL_NAME.fullmatch(tool.name):
            raise RequestError(
                f"{where}: a name has 1 to 128 letters, digits, _, - or dots, and starts with neither of the last two.",
                param=where,
            )
        if tool.name in names:
            raise RequestError(f"{where}: an earlier tool is also named {tool.name}.", param=where)
        if not isinstance(read_json_field(tool.parameters or "{}", where), dict):
            raise RequestError(f"{where}: the parameters must be a JSON schema object.", param=where)
        names.add(tool.name)
    if chat.named_tool is not None and chat.named_tool not in names:
        raise RequestError(f"tool_choice names {chat.named_tool[:128]!r}, which is not in tools.", param="tool_choice")
    if chat.tool_choice == "required" and not names:
        raise RequestError("tool_choice is required, but there are no tools.", param="tool_choice")


def may_call(chat: Chat) -> bool:
    return bool(chat.tools) and (chat.tool_choice != "none" or chat.named_tool is not None)


def must_call(chat: Chat) -> bool:
    return chat.tool_choice == "required" or chat.named_tool is not None


def string_parameters(tool: Tool) -> dict[str, bool]:
    """The parameters whose values are strings, and for each whether it may be null instead."""
    schema = json.loads(tool.parameters or "{}")
    properties = schema.get("properties")
    types = {name: _types(each, schema) for name, each in (properties if isinstance(properties, dict) else {}).items()}
    return {name: "null" in found for name, found in types.items() if found - {"null"} == {"string"}}


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    if declared := schema.get("type"):
        return set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    if isinstance(values := schema.get("enum"), list):
        return {"string" if isinstance(value, str) else "null" if value is None else "other" for value in values}
    if isinstance(reference := schema.get("$ref"), str) and root:
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return _types(target, {})  # one reference deep, so a cycle ends
    options = schema.get("anyOf") or schema.get("oneOf")
    return {kind for option in options for kind in _types(option, root)} if isinstance(options, list) else set()


def with_tools_as_text(chat: Chat, calls: CallFormat) -> Chat:
    """The same conversation in nothing but the text of system, user and assistant turns."""
    turns: list[Turn] = []
    after_result = False
    for turn in chat.turns:
        parts = turn.parts
        if turn.tool_calls:
            written = [(call.name, json.dumps(parse_arguments(call), ensure_ascii=False)) for call in turn.tool_calls]
            parts = [*(part for part in parts if part != TextPart("")), TextPart(calls.write(written))]
        if turn.role == "tool":
            parts = [TextPart("<tool_response>"), *parts, TextPart("</tool_response>")]
        if after_result and turn.role in ("tool", "user"):
            parts = turns.pop().parts + parts  # many templates insist that users and the assistant take turns
        after_result = turn.role == "tool"
        turns.append(Turn("user", parts) if after_result else replace(turn, parts=parts, tool_calls=[]))
    if chat.tools:
        listed = "\n".join(json.dumps(tool_description(tool)["function"], ensure_ascii=False) for tool in chat.tools)
        text = INSTRUCTIONS.format(tools=listed, example=calls.write([("tool_name", '{"parameter": "value"}')]))
        first = turns[0]
        # No system turn is added: some templates have none, and others would drop their default one.
        parts = (
            [*first.parts, TextPart("\n" + text)] if first.role == "system" else [TextPart(text + "\n"), *first.parts]
        )
        turns[0] = replace(first, parts=parts)
    return replace(chat, turns=turns, tools=[])
