"""Puts a line of text in place of the media in tool results that the model cannot be shown.

An agent's tools return pictures unasked, and its user cannot take them out of the history again.
"""

from msgspec.structs import replace

from baton_shared.messages.preprocess import Chat, MediaPart, unreadable

DESCRIPTIONS = {"image": "an image", "audio": "a recording"}


def fit_tool_media(chat: Chat, limits: dict[str, int]) -> Chat:
    """`limits` has the most parts of each kind that a prompt may hold. The latest of the tools' parts are kept."""
    remaining = dict.fromkeys(DESCRIPTIONS, 0) | limits
    for part in (part for turn in chat.turns if turn.role != "tool" for part in turn.parts):
        if isinstance(part, MediaPart):
            remaining[part.kind] -= 1
    turns = [replace(turn, parts=list(turn.parts)) if turn.role == "tool" else turn for turn in chat.turns]
    for parts in (turn.parts for turn in reversed(turns) if turn.role == "tool"):
        for index, part in enumerate(parts):
            if isinstance(part, MediaPart):
                remaining[part.kind] -= 1
                if remaining[part.kind] < 0:
                    parts[index] = unreadable(DESCRIPTIONS[part.kind])
    return replace(chat, turns=turns)
