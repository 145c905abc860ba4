"""Expands the placeholder that a chat template writes for each part, while one that a user typed stays plain text."""

import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from baton_preprocess.chat.template import TemplateEncoder
from baton_preprocess.media.processors.interface import Cut, Model
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.preprocess import Chat, TextPart
from baton_shared.messages.prompt import MediaUnit, Prompt

# Put inside a typed placeholder. The text on either side is tokenized separately, so no special token forms.
BREAK = secrets.token_hex(16)


class Placeholders:
    def __init__(self, model: Model, name: str, around: tuple[str, str] = ("", ""), row_token: str = "") -> None:
        """`around` is what the family's templates write on either side of a placeholder. `row_token` is the token that
        a row of the tower's output replaces, where that is not the placeholder itself.
        """
        self.name, self._row_token = name, row_token or name
        self._written = name.join(around)
        self._tokenizer, self._chats = model.tokenizer, model.chats
        ids = model.tokenizer.encode_rendered(self._row_token, False)
        if len(ids) != 1:
            raise StartupError(
                f"The tokenizer of {model.folder.name} has no {self._row_token} token, so it is not this model's."
            )
        self.id = ids[0]

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        """For a family whose tower's rows replace tokens."""
        ids = self.encode(chat, cuts)
        frames: list[bytes] = []
        return Prompt(ids, place_in_order(ids, self.id, cuts, frames)), frames

    def encode(self, chat: Chat, cuts: Sequence[Cut]) -> list[int]:
        if chat.has_placeholders:
            text = "".join(part.text for part in chat.turns[0].parts if isinstance(part, TextPart))
            if (count := text.count(self.name)) != len(cuts):
                problem = f"The prompt has {len(cuts)} images and holds {self.name} {count} times."
                raise RequestError(f"{problem} Write {self._written} once for each.", param="prompt")
        elif chat.untemplated:
            parts = self._broken(chat.turns[0].parts)
            text = "".join(part.text if isinstance(part, TextPart) else self._written for part in parts)
        elif isinstance(self._chats, TemplateEncoder):
            text = self._chats.render(self._broken(chat))
        else:
            return self._chats.encode(chat)  # which explains that there is no template
        first, *rest = text.split(self.name)
        if len(rest) != len(cuts) or any(self._row_token in stretch for stretch in (first, *rest)):
            raise RequestError(
                f"The messages have {len(cuts)} images, but the model's chat template wrote {self.name}"
                f" {len(rest)} times. Put images in user messages.",
                param="messages",
            )
        text = first + "".join(cut.text + after for cut, after in zip(cuts, rest, strict=True))
        ids: list[int] = []
        for index, stretch in enumerate(text.split(BREAK)):
            ids += self._tokenizer.encode_rendered(stretch, chat.add_special_tokens and not index)
        return ids

    def _broken(self, value: Any) -> Any:
        """A copy, with a break in every placeholder: a template may print any string of a chat."""
        if isinstance(value, str):
            for token in (self.name, self._row_token):
                value = value.replace(token, token[0] + BREAK + token[1:])
            return value
        if isinstance(value, list):
            return [self._broken(each) for each in value]
        if isinstance(value, dict):
            return {self._broken(key): self._broken(each) for key, each in value.items()}
        if isinstance(value, msgspec.Struct):
            return type(value)(*map(self._broken, msgspec.structs.astuple(value)))
        return value


def place_in_order(ids: list[int], placeholder_id: int, cuts: Sequence[Cut], frames: list[bytes]) -> list[MediaUnit]:
    """Give each piece as many of the next placeholders as it has rows. Other tokens may stand between them."""
    units, free = [], np.flatnonzero(np.array(ids) == placeholder_id)
    for piece in (piece for cut in cuts for piece in cut.pieces):
        own, free = free[: piece.rows], free[piece.rows :]
        runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
        units.append(piece.place(frames, [(int(run[0]), int(run[-1]) + 1) for run in runs]))
    return units
