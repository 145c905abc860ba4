"""Tools and their calls in OpenAI's shapes, which both Jinja templates and mistral-common expect."""

import re
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.structs import replace

from baton_shared.messages.preprocess import Chat, Tool, ToolCall

MISTRAL_CALL_ID = re.compile(r"[a-zA-Z0-9]{9}")


def tool_description(tool: Tool) -> dict[str, Any]:
    """No field is left out, since some templates take each for granted."""
    parameters = msgspec.json.decode(tool.parameters or '{"type": "object", "properties": {}}')
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def call_description(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": parse_arguments(call)}}


def parse_arguments(call: ToolCall) -> dict[str, Any]:
    """Templates want an object. Arguments that `max_tokens` cut short are not one, yet they come back as history."""
    try:
        return msgspec.json.decode(call.arguments or "{}", type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError):
        return {"arguments": call.arguments}


def with_mistral_call_ids(chat: Chat) -> Chat:
    """Mistral's models were trained on ids of nine letters or digits, and their templates refuse any other."""
    turns = [
        replace(
            turn,
            tool_calls=[replace(call, id=_mistral_id(call.id)) for call in turn.tool_calls],
            tool_call_id=_mistral_id(turn.tool_call_id or "") if turn.role == "tool" else None,
        )
        for turn in chat.turns
    ]
    return replace(chat, turns=turns)


def _mistral_id(given: str) -> str:
    return given if MISTRAL_CALL_ID.fullmatch(given) else blake2b(given.encode()).hexdigest()[:9]
