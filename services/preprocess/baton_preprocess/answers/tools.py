"""Checks a request's tools, and writes them into the conversation for a model whose template cannot."""

import re
from collections import defaultdict

from msgspec.structs import replace

from baton_preprocess.answers.argument_grammar import is_json_between_tags
from baton_preprocess.chat.openai_shapes import parse_arguments, tool_description
from baton_preprocess.grammars.checks import read_json_field
from baton_preprocess.grammars.schema import Schema
from baton_shared.errors import RequestError
from baton_shared.markup_formats import ToolFormat, to_json
from baton_shared.messages.detok import ValueKind
from baton_shared.messages.preprocess import Chat, TextPart, Tool, ToolCall, Turn

MAX_TOOLS = 512
TOOL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
INSTRUCTIONS = """You can call these tools:
{tools}

To call one, answer in exactly this form:
{example}

{results}If no tool is needed, answer as usual."""
RESULTS_AS_TEXT = "The result then comes back between <tool_response> and </tool_response>. "
PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


def check_tools(chat: Chat) -> None:
    if len(chat.tools) > MAX_TOOLS:
        raise RequestError(f"tools may hold at most {MAX_TOOLS} tools.", param="tools")
    names: set[str] = set()
    for index, tool in enumerate(chat.tools):
        where = f"tools[{index}]"
        if not TOOL_NAME.fullmatch(tool.name):
            raise RequestError(
                f"{where}: a name has 1 to 128 letters, digits, `_`, `-` or `.`, and does not start with `-` or `.`.",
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


def is_enforced(tool: Tool, chat: Chat) -> bool:
    return tool.strict or must_call(chat)


def tool_schema(tool: Tool, where: str) -> Schema:
    """Only a strict tool is refused for what cannot be enforced, so one unusual tool does not spoil a toolbox."""
    parameters = read_json_field(tool.parameters or '{"properties": {}}', where)
    if parameters.get("properties") == {} and parameters.keys() <= PLAIN_OBJECT_KEYS:  # the function takes nothing
        parameters["additionalProperties"] = False
    return Schema(parameters | {"type": "object"}, where, lenient=not tool.strict)


def value_kinds(tool: Tool, chat: Chat, where: str) -> dict[str, ValueKind]:
    """For a format with tags. The parser judges any other parameter's value by its looks."""
    schema, parts = tool_schema(tool, where), defaultdict(list)
    for branch in schema.branches(schema.root):
        for key, part in branch.properties.items():
            parts[key].append(part)
    kinds: dict[str, ValueKind] = {}
    for key, options in parts.items():
        types = {branch.type for part in options for branch in schema.branches(part)}
        is_json = {is_enforced(tool, chat) and is_json_between_tags(part, schema) for part in options}
        if is_json == {True}:
            kinds[key] = "json"
        elif is_json == {False} and types <= {"string", "null"}:
            kinds[key] = "string or null" if "null" in types else "string"
    return kinds


def with_tools_as_text(chat: Chat, tool_format: ToolFormat, results_as_text: bool) -> Chat:
    """The conversation with its tools described in its first turn."""
    if not chat.tools:
        return chat
    text = INSTRUCTIONS.format(
        tools="\n".join(to_json(tool_description(tool)["function"]) for tool in chat.tools),
        example=tool_format.write([("tool_name", {"parameter": "value"})]),
        results=RESULTS_AS_TEXT if results_as_text else "",
    )
    first = chat.turns[0]
    # No system turn is added: some templates have none, and others would drop their default one.
    parts = [*first.parts, TextPart("\n" + text)] if first.role == "system" else [TextPart(text + "\n"), *first.parts]
    return replace(chat, turns=[replace(first, parts=parts), *chat.turns[1:]], tools=[])


def with_calls_as_text(chat: Chat, tool_format: ToolFormat, results_as_text: bool) -> Chat:
    """The conversation with its calls as the assistant's text, and perhaps their results as the user's."""
    turns: list[Turn] = []
    after_result = False
    for turn in chat.turns:
        parts = turn.parts
        if turn.tool_calls:
            calls = tool_format.write([(call.name, parse_arguments(call)) for call in turn.tool_calls])
            parts = [*(part for part in parts if part != TextPart("")), TextPart(calls)]
        is_result = results_as_text and turn.role == "tool"
        if is_result:
            parts = [TextPart("<tool_response>"), *parts, TextPart("</tool_response>")]
        if after_result and turn.role in ("tool", "user"):
            parts = turns.pop().parts + parts  # many templates insist that users and the assistant take turns
        after_result = is_result
        turns.append(Turn("user", parts) if after_result else replace(turn, parts=parts, tool_calls=[]))
    return replace(chat, turns=turns)


def with_one_call_a_turn(chat: Chat) -> Chat:
    """For a template that takes no more. A call after a turn's first gets a turn of its own, just before its result."""
    turns: list[Turn] = []
    waiting: list[ToolCall] = []
    for turn in chat.turns:
        if turn.role != "tool":
            turns += [Turn("assistant", [], tool_calls=[call]) for call in waiting]  # these have no result
            waiting = turn.tool_calls[1:]
        elif call := next((call for call in waiting if call.id == turn.tool_call_id), None):
            waiting.remove(call)
            turns.append(Turn("assistant", [], tool_calls=[call]))
        turns.append(replace(turn, tool_calls=turn.tool_calls[:1]))
    return replace(chat, turns=turns + [Turn("assistant", [], tool_calls=[call]) for call in waiting])
