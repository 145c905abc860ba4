"""The parser's state between tokens, and the cursor with which it consumes the text that has arrived."""

from collections.abc import Iterable
from enum import IntEnum, auto

import regex
from msgspec import Struct, field
from regex import Match, Pattern

from baton_shared.markup.json_writer import JsonState
from baton_shared.markup.patterns import END

MAX_HELD = 32_768  # characters of a call or a value that can be read only when it is whole

# In reasoning, content and strings, every marker starts with one of these characters.
PLAIN_TEXT = regex.compile(rf"""(?s:.)[^<\[\n\\"'{END}]*""")


class Mode(IntEnum):
    START = auto()  # reasoning may begin
    BEFORE_CONTENT = auto()  # a call that has no marker may begin, and so may a message's header
    REASONING = auto()
    CONTENT = auto()
    AFTER_CALL = auto()
    # The modes within a call's arguments:
    LITERALS = auto()  # JSON or a language like it, outside its strings
    STRING = auto()  # one of those strings
    TAGS = auto()  # between two parameters that have tags
    TAG_STRING = auto()  # such a parameter's value, known to be a string
    TAG_VALUE = auto()  # one that is held until it is whole, to see what type it has


class ParserState(Struct, array_like=True, omit_defaults=True, gc=False):
    mode: Mode = Mode.START
    held: str = ""  # text that has arrived and is not consumed, since it may be the start of a marker
    has_text: bool = False  # there has been more than white space since the start, or since the last marker or call
    trim: bool = False  # white space is dropped until then
    blank: str = ""  # the white space at the end of the text so far, which a marker would make needless
    num_calls: int = 0
    variant: int = 0  # the form of the latest call: 0 is the tool format itself, and 1 is its first variant
    tool: str = ""
    json: JsonState = field(default_factory=JsonState)
    quote: str = ""  # what opened the current string
    value: str = ""  # the text so far in `TAG_VALUE`
    is_string_or_null: bool = False  # whether that value's schema allows nothing else
    in_parameter: bool = False  # the literals are the value of one parameter, and not all the arguments


class NeedsMoreText(Exception):
    """The text so far is the start of a pattern, so nothing can be decided until more arrives."""


class Cursor:
    __slots__ = ("_state",)

    def __init__(self, state: ParserState) -> None:
        self._state = state

    def peek(self, pattern: Pattern[str], start: int = 0) -> Match[str] | None:
        """A pattern that is still incomplete after `MAX_HELD` characters does not match."""
        held = self._state.held
        match = pattern.match(held, start, MAX_HELD, partial=True)
        if match is None or not match.partial:
            return match
        if len(held) < MAX_HELD and not held.endswith(END):
            raise NeedsMoreText
        return None

    def take(self, pattern: Pattern[str], start: int = 0) -> Match[str] | None:
        """Consume a match, and the `start` characters before it."""
        if match := self.peek(pattern, start):
            self.skip(match.end())
        return match

    def take_any(self, patterns: Iterable[Pattern[str]]) -> bool:
        return any(self.take(pattern) for pattern in patterns)

    def take_text(self) -> str:
        """The next character, and all those after it that cannot start a marker."""
        match = PLAIN_TEXT.match(self._state.held)
        assert match is not None
        self.skip(match.end())
        return match[0]

    def skip(self, count: int) -> None:
        self._state.held = self._state.held[count:]
