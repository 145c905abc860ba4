"""Builds turns from a dialect whose messages do not map to them one to one."""

from baton_shared.messages.preprocess import Turn


def append_turn(turns: list[Turn], turn: Turn) -> None:
    """What one role says in a row becomes one turn, as many templates insist. Each tool result stays by itself."""
    if not turns or turn.role == "tool" or turns[-1].role != turn.role:
        turns.append(turn)
        return
    last = turns[-1]
    last.parts += turn.parts
    last.tool_calls += turn.tool_calls
    if turn.reasoning:
        last.reasoning = (last.reasoning or "") + turn.reasoning
