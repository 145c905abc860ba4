"""The parser's state between tokens, and what each of its modes uses to hold text back and to release it."""

from collections.abc import Sequence
from enum import IntEnum, auto

from msgspec import Struct

from baton_detok.stops import unfinished_from
from baton_shared.messages.detok import CallDelta, Markup, Piece

MAX_BLANK = 64  # characters of white space that are held back, in case a tag follows
MAX_TAG = 512  # characters of a tag that has a name in it
MAX_HELD = 32_768  # characters of a call or a value that can be read only when it is whole


class Mode(IntEnum):
    START = auto()  # reasoning may yet begin
    REASONING = auto()
    CONTENT = auto()
    OPENED = auto()  # a call's marker has been read
    JSON_HEAD = auto()  # {"name": "f", "arguments":
    NAMED_HEAD = auto()  # f[ARGS]
    JSON_ARGUMENTS = auto()
    JSON_TAIL = auto()  # whatever follows the arguments within the call's object
    XML_HEAD = auto()  # <function=f>
    XML_TAG = auto()  # <parameter=p> or </function>
    XML_VALUE = auto()  # held until it is whole, to see what type it has
    XML_STRING = auto()
    XML_JSON = auto()  # a value that is too long to hold


class MarkupState(Struct, array_like=True, omit_defaults=True, gc=False):
    mode: Mode = Mode.START
    said: bool = False  # there has been more than white space since the start, or since the last tag or call
    trim: bool = False  # white space is dropped until then
    blank: str = ""  # the white space that the text so far ends in
    held: str = ""
    calls: int = 0
    opening: str = ""  # the marker of a call that is not certain yet
    depth: int = 0  # of JSON brackets
    in_string: bool = False
    escaped: bool = False
    wrapped: bool = False  # the arguments are within the call's own object
    tool: str = ""
    parameter: str | None = None  # the latest of an XML call
    value: str = ""


class Reading:
    """One token's turn at the parser. `again` is text that a mode hands back, for the next mode to read."""

    __slots__ = ("again", "markup", "piece", "state")

    def __init__(self, markup: Markup, state: MarkupState) -> None:
        self.markup = markup
        self.state = state
        self.piece = Piece("")
        self.again = ""

    def take_held(self) -> str:
        held, self.state.held = self.state.held, ""
        return held

    def until(self, sorted_markers: Sequence[str], character: str) -> tuple[str, str | None]:
        """The text that is now known to be no marker, and the marker that this character completes."""
        held = self.take_held() + character
        for marker in sorted_markers:
            if held.endswith(marker):
                return held[: -len(marker)], marker
        keep_from = unfinished_from(sorted_markers, held)
        self.state.held = held[keep_from:]
        return held[:keep_from], None

    def write(self, text: str) -> None:
        """Release reasoning or content, but for white space that a tag or a call could make needless."""
        state = self.state
        if state.trim and not state.said:
            text = text.lstrip()
        if not text:
            return
        state.said = state.said or not text.isspace()
        text = state.blank + text
        end = max(len(text.rstrip()), len(text) - MAX_BLANK)
        state.blank = text[end:]
        if state.mode == Mode.REASONING:
            self.piece.reasoning += text[:end]
        else:
            self.piece.text += text[:end]

    def begin_section(self, mode: Mode) -> None:
        """After a tag or a call."""
        self.state.mode, self.state.said, self.state.trim = mode, False, True

    def not_a_call(self, again: str = "") -> None:
        """What looked like the start of a call is content after all."""
        opening, self.state.opening = self.state.opening, ""
        self.state.mode = Mode.CONTENT
        self.write(opening + self.take_held())
        self.again = again

    def begin_call(self, name: str, arguments: str) -> None:
        self.state.calls += 1
        self.state.opening = self.state.held = ""
        if self.markup.parallel_calls or self.state.calls == 1:
            self.piece.calls.append(CallDelta(self.state.calls - 1, name, arguments))

    def write_arguments(self, text: str) -> None:
        if not text or (self.state.calls > 1 and not self.markup.parallel_calls):
            return
        if self.piece.calls:
            self.piece.calls[-1].arguments += text
        else:
            self.piece.calls.append(CallDelta(self.state.calls - 1, None, text))
