"""What the dialects share in translating a conversation to the turns that preprocess takes."""

import base64

import msgspec

from baton_shared.messages.preprocess import Turn

MAX_MESSAGES = 10_000
PACKED_REASONING_PREFIX = "baton1:"  # Clients store what follows it, so the format has a version number.


def json_text(value: object) -> str:
    """Clients send schemas and tool arguments as JSON values or as text, so a string is taken to be JSON already."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def append_turn(turns: list[Turn], turn: Turn) -> None:
    """Consecutive messages of one role become one turn, as many templates insist. Tool results stay apart."""
    if not turns or turn.role == "tool" or turns[-1].role != turn.role:
        turns.append(turn)
        return
    last = turns[-1]
    last.parts += turn.parts
    last.tool_calls += turn.tool_calls
    if turn.reasoning:
        last.reasoning = (last.reasoning or "") + turn.reasoning


def pack_reasoning(text: str) -> str:
    """For a field that clients send back unopened. The text is encoded, not encrypted."""
    return PACKED_REASONING_PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Empty for what another server packed."""
    if not packed or not packed.startswith(PACKED_REASONING_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(PACKED_REASONING_PREFIX)).decode()
    except ValueError:
        return ""
