"""Tools and their calls in OpenAI's shapes, which both Jinja templates and mistral-common expect."""

import re
from hashlib import blake2b
from string import Template
from typing import Any

import msgspec
from msgspec.structs import replace

from baton_shared.markup_formats import to_json
from baton_shared.messages.preprocess import Chat, Tool, ToolCall

NINE_CHARACTERS = re.compile(r"[a-zA-Z0-9]{9}")


def tool_description(tool: Tool, choice_defaults_as_text: bool = False) -> dict[str, Any]:
    """No field is left out, since some templates take each for granted."""
    parameters = msgspec.json.decode(tool.parameters or '{"type": "object", "properties": {}}')
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    if choice_defaults_as_text and isinstance(properties, dict):
        for each in properties.values():
            is_choice = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
            if is_choice and not isinstance(each.get("default", ""), str):
                each["default"] = to_json(each["default"])
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def call_description(call: ToolCall, arguments_as_text: bool) -> dict[str, Any]:
    arguments = to_json(parse_arguments(call)) if arguments_as_text else parse_arguments(call)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def parse_arguments(call: ToolCall) -> dict[str, Any]:
    """Arguments that `max_tokens` cut short are no JSON object, yet they come back as history."""
    try:
        return msgspec.json.decode(call.arguments or "{}", type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError):
        return {"arguments": call.arguments}


def with_call_ids(chat: Chat, form: str) -> Chat:
    """The conversation with its ids in the form that the model was trained on, which is a `ToolFormat.call_id`."""
    turns = []
    new_ids: dict[str | None, str] = {}
    num_calls = 0
    for turn in chat.turns:
        calls = []
        for call in turn.tool_calls:
            new_ids[call.id] = Template(form).substitute(name=call.name, index=num_calls, hash=_hash(call.id))
            calls.append(replace(call, id=new_ids[call.id]))
            num_calls += 1
        result_id = new_ids.get(turn.tool_call_id) or _hash(turn.tool_call_id or "")
        turns.append(replace(turn, tool_calls=calls, tool_call_id=result_id if turn.role == "tool" else None))
    return replace(chat, turns=turns)


def _hash(call_id: str) -> str:
    """Nine letters or digits. An id that has that form already stays as it is."""
    return call_id if NINE_CHARACTERS.fullmatch(call_id) else blake2b(call_id.encode()).hexdigest()[:9]
