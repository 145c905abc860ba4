"""Writes a call's arguments as JSON, piece by piece, and supplies whatever the model left out of it.

Valid JSON comes out as it went in, white space included. Anything else comes out valid once `close_all` has run.
"""

from enum import IntEnum, auto

from msgspec import Struct

from baton_shared.markup.patterns import MAX_BLANK
from baton_shared.markup_formats import to_json


class Expect(IntEnum):
    KEY = auto()
    COLON = auto()
    VALUE = auto()
    COMMA = auto()


class JsonState(Struct, array_like=True, omit_defaults=True, gc=False):
    closers: str = ""  # the bracket that each open object or array needs, outermost first
    expect: Expect = Expect.VALUE
    gap: str = ""  # white space and a comma, held back since no comma may come before a closing bracket


class JsonWriter:
    __slots__ = ("_state", "text")

    def __init__(self, state: JsonState) -> None:
        self._state = state
        self.text = ""  # written since the parser last took it

    @property
    def depth(self) -> int:
        return len(self._state.closers)

    def open(self, is_object: bool) -> None:
        state = self._state
        self._begin_item()
        if state.expect == Expect.KEY:  # only a string can be a key
            self.text += '"": '
        self.text += "{" if is_object else "["
        state.closers += "}" if is_object else "]"
        self._expect_member()

    def close(self) -> None:
        state = self._state
        self._complete_member()
        self.text += state.gap.replace(",", "") + state.closers[-1]
        state.closers, state.gap = state.closers[:-1], ""
        state.expect = Expect.COMMA if state.closers else Expect.VALUE

    def close_all(self) -> None:
        self._state.gap = ""
        while self._state.closers:
            self.close()

    def blank(self, character: str) -> None:
        if len(self._state.gap) < MAX_BLANK:
            self._state.gap += character

    def comma(self) -> None:
        self._complete_member()
        if self._state.expect == Expect.COMMA:
            self._state.gap += ","
            self._expect_member()

    def colon(self) -> None:
        state = self._state
        if state.expect == Expect.COLON:
            self.text += state.gap + ":"
            state.gap, state.expect = "", Expect.VALUE

    def item(self, json: str) -> None:
        """A whole key or value. A key that is not a string becomes one."""
        self._begin_item()
        self.text += to_json(json) if self._state.expect == Expect.KEY and not json.startswith('"') else json
        self._end_item()

    def begin_string(self) -> None:
        self._begin_item()
        self.text += '"'

    def continue_string(self, text: str) -> None:
        self.text += to_json(text)[1:-1]

    def end_string(self) -> None:
        self.text += '"'
        self._end_item()

    def _begin_item(self) -> None:
        state = self._state
        if state.expect == Expect.COMMA:
            state.gap = ", "
            self._expect_member()
        elif state.expect == Expect.COLON:
            state.gap, state.expect = ": ", Expect.VALUE
        self.text += state.gap
        state.gap = ""

    def _end_item(self) -> None:
        self._state.expect = Expect.COLON if self._state.expect == Expect.KEY else Expect.COMMA

    def _expect_member(self) -> None:
        self._state.expect = Expect.KEY if self._state.closers.endswith("}") else Expect.VALUE

    def _complete_member(self) -> None:
        """A key that has no value gets null."""
        state = self._state
        if state.expect in (Expect.COLON, Expect.VALUE) and state.closers.endswith("}"):
            self.item("null")
