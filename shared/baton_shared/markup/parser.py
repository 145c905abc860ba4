"""Splits an answer into reasoning, content and tool calls as it arrives, with the same result wherever it was cut."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import msgspec
import regex
from regex import Match, Pattern

from baton_shared.markup.arguments import ArgumentReader
from baton_shared.markup.cursor import Cursor, Mode, NeedsMoreText, ParserState
from baton_shared.markup.json_writer import JsonWriter
from baton_shared.markup.patterns import (
    BLANK,
    END,
    MAX_BLANK,
    OBJECT_FIRST_KEY,
    WHOLE_OBJECT,
    call_patterns,
    reasoning_patterns,
)
from baton_shared.markup_formats import MARKER, to_json
from baton_shared.messages.detok import CallDelta, Markup, TextDelta

# "finished": the model ended its answer. "truncated": a limit or a stop string did. None: more text may follow.
Ending: TypeAlias = Literal["finished", "truncated"] | None

LEADING_BLANK = regex.compile(rf"{BLANK}(?=(?s:.))")
BARE_OBJECT = regex.compile(OBJECT_FIRST_KEY)


def parse(markup: Markup, state: ParserState, text: str, ending: Ending) -> TextDelta:
    """What `text` releases. `state` is changed in place."""
    if state.mode == Mode.CONTENT and state.has_text and not (state.blank or state.held) and _only_content(markup):
        return TextDelta(text)
    parser = Parser(markup, state)
    parser.delta.had_text = bool(text)
    parser.feed(text)
    if ending:
        parser.finish(ending)
    if state.mode == Mode.CONTENT and ((ending and not state.num_calls) or (state.has_text and _only_content(markup))):
        parser.delta.text += state.blank
        state.blank = ""
    return parser.delta


def _only_content(markup: Markup) -> bool:
    """Whether nothing but content can follow content."""
    has_messages = markup.reasoning is not None and bool(markup.reasoning.next_message)
    return markup.constrained or (markup.tool_format is None and not has_messages)


class Parser:
    """Reads one token's text. Each `_read_` method is a mode: it consumes some text, changes the mode, or does both."""

    __slots__ = ("_calls", "_cursor", "_json", "_markup", "_reasoning", "_state", "delta")

    def __init__(self, markup: Markup, state: ParserState) -> None:
        self._markup = markup
        self._state = state
        self._cursor = Cursor(state)
        self._json = JsonWriter(state.json)
        self._reasoning = reasoning_patterns(markup.reasoning) if markup.reasoning else None
        self._calls = call_patterns(markup.tool_format, not markup.enforced_calls) if markup.tool_format else []
        self.delta = TextDelta("")

    def feed(self, text: str) -> None:
        state = self._state
        state.held += text
        try:
            while state.held:
                if state.mode in ARGUMENT_MODES:
                    ARGUMENT_MODES[state.mode](self._argument_reader())
                elif state.held == END:
                    state.held = ""
                else:
                    TEXT_MODES[state.mode](self)
        except NeedsMoreText:
            pass
        self._release_arguments()

    def finish(self, ending: Ending) -> None:
        """A call that the model left open is closed. A truncated one stays incomplete, and is never content."""
        state = self._state
        if ending == "truncated" and state.mode in ARGUMENT_MODES:
            return
        if state.mode == Mode.AFTER_CALL or (ending == "truncated" and self._holds_markup()):
            state.held = ""
        self.feed(END)

    def _holds_markup(self) -> bool:
        state = self._state
        if state.num_calls or MARKER.search(state.held):
            return True
        in_header = self._reasoning is not None and self._reasoning.has_messages and state.mode != Mode.CONTENT
        return state.mode != Mode.REASONING and (in_header or self._markup.must_call)

    def _read_start(self) -> None:
        if self._markup.in_reasoning:
            self._begin_section(Mode.REASONING)
            return
        if self._reasoning and self._cursor.take(self._reasoning.opening, self._after_blank()):
            self._begin_section(Mode.REASONING)
        else:
            self._state.mode = Mode.BEFORE_CONTENT

    def _read_before_content(self) -> None:
        cursor, start = self._cursor, self._after_blank()
        messages = self._reasoning if self._reasoning and self._reasoning.has_messages else None
        if messages and cursor.take(messages.next_message, start):
            return
        if messages and cursor.take(messages.opening, start):
            self._begin_section(Mode.REASONING)
        elif not self._take_first_call(start, needs_marker=False):
            if messages and cursor.take(messages.any_header, start):
                self._state.trim = False
            self._state.mode = Mode.CONTENT

    def _read_reasoning(self) -> None:
        assert self._reasoning is not None
        tool_format = self._markup.tool_format
        may_call = tool_format is not None and tool_format.ends_reasoning and not self._markup.enforced_calls
        if self._cursor.take(self._reasoning.closing):
            self._state.blank = ""
            self._begin_section(Mode.BEFORE_CONTENT)
        elif may_call and self._take_first_call():
            self._state.blank = ""
        else:
            self.delta.reasoning += self._without_final_blank(self._cursor.take_text())

    def _read_content(self) -> None:
        if not _only_content(self._markup):
            if self._reasoning and self._reasoning.has_messages and self._cursor.take(self._reasoning.closing):
                self._begin_section(Mode.BEFORE_CONTENT)
                return
            if self._take_first_call():
                return
        self.delta.text += self._without_final_blank(self._cursor.take_text())

    def _read_after_call(self) -> None:
        state, cursor = self._state, self._cursor
        if state.held[0].isspace():
            cursor.skip(1)
        elif self._take_next_call():
            return
        elif cursor.take_any(self._calls[state.variant].closing):
            state.mode = Mode.CONTENT
        elif self._reasoning and cursor.take(self._reasoning.closing):
            state.mode = Mode.BEFORE_CONTENT
        elif not any(cursor.take_any(patterns.between_calls) for patterns in self._calls):
            state.mode = Mode.CONTENT

    def _take_next_call(self) -> bool:
        for variant, patterns in enumerate(self._calls):
            # In a list of calls that is still open, the marker that opened it stands for them all.
            is_marked = variant == self._state.variant and bool(patterns.format.closing)
            if self._take_call(variant, patterns.next_head, 0, is_marked):
                return True
            if patterns.is_object and self._take_object(variant, BARE_OBJECT, 0, is_marked):
                return True
        return False

    def _take_first_call(self, start: int = 0, needs_marker: bool = True) -> bool:
        if needs_marker and self._state.held[0] not in "<[":
            return False
        for variant, patterns in enumerate(self._calls):
            if self._take_call(variant, patterns.first_head, start):
                return True
            if patterns.is_object and self._take_object(variant, patterns.first_object, start):
                return True
        return False

    def _take_call(self, variant: int, head: Pattern[str], start: int, is_marked: bool = False) -> bool:
        """Begin a call whose name comes before its arguments, which can then be streamed."""
        match = self._cursor.peek(head, start)
        if match is None or not self._is_callable(match["name"], match, is_marked):
            return False
        self._cursor.skip(match.end())
        self._begin_call(variant, match["name"])
        self._argument_reader().begin()
        return True

    def _take_object(self, variant: int, before: Pattern[str], start: int, is_marked: bool = False) -> bool:
        """Read a call that is a JSON object of another shape than the usual one, once all of it has arrived."""
        match = self._cursor.peek(before, start)
        if match is None or (match["name"] and not self._is_callable(match["name"], match, is_marked)):
            return False
        whole = self._cursor.peek(WHOLE_OBJECT, match.end())
        call = _decode_call(whole[0]) if whole else None
        if whole is None or call is None or not self._is_callable(call[0], match, is_marked):
            return False
        self._cursor.skip(whole.end())
        self._begin_call(variant, call[0])
        self._json.text += to_json(call[1])
        self._begin_section(Mode.AFTER_CALL)
        return True

    def _is_callable(self, name: str, head: Match[str], is_marked: bool) -> bool:
        """With no marker before it, only a tool's name tells a call from an answer in JSON."""
        return is_marked or name in self._markup.tools or MARKER.search(head[0]) is not None

    def _begin_call(self, variant: int, name: str) -> None:
        self._release_arguments()
        state = self._state
        state.variant, state.tool = variant, name
        state.num_calls += 1
        if self._is_call_wanted():
            self.delta.calls.append(CallDelta(state.num_calls - 1, name, ""))

    def _release_arguments(self) -> None:
        text, self._json.text = self._json.text, ""
        if not text or not self._is_call_wanted():
            return
        if self.delta.calls:
            self.delta.calls[-1].arguments += text
        else:
            self.delta.calls.append(CallDelta(self._state.num_calls - 1, None, text))

    def _is_call_wanted(self) -> bool:
        return self._markup.parallel_calls or self._state.num_calls == 1

    def _argument_reader(self) -> ArgumentReader:
        return ArgumentReader(self._markup, self._state, self._calls[self._state.variant], self._json)

    def _begin_section(self, mode: Mode) -> None:
        self._state.mode, self._state.has_text, self._state.trim = mode, False, True

    def _after_blank(self) -> int:
        """Where the held text's first visible character is."""
        blank = self._cursor.peek(LEADING_BLANK)
        return blank.end() if blank else 0

    def _without_final_blank(self, text: str) -> str:
        """The text to release. White space at its end is held back, since a marker after it would make it needless."""
        state = self._state
        if state.trim and not state.has_text:
            text = text.lstrip()
        if not text:
            return ""
        state.has_text = state.has_text or not text.isspace()
        text = state.blank + text
        end = max(len(text.rstrip()), len(text) - MAX_BLANK)
        state.blank = text[end:]
        return text[:end]


def _decode_call(text: str) -> tuple[str, dict[str, Any]] | None:
    """The name and the arguments. Some models write the arguments as a string of JSON, or leave them out."""
    try:
        call = msgspec.json.decode(text)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except (msgspec.MsgspecError, RecursionError):
        return None
    return (name, arguments) if isinstance(name, str) and isinstance(arguments, dict) else None


TEXT_MODES: dict[Mode, Callable[[Parser], None]] = {
    Mode.START: Parser._read_start,
    Mode.BEFORE_CONTENT: Parser._read_before_content,
    Mode.REASONING: Parser._read_reasoning,
    Mode.CONTENT: Parser._read_content,
    Mode.AFTER_CALL: Parser._read_after_call,
}
ARGUMENT_MODES: dict[Mode, Callable[[ArgumentReader], None]] = {
    Mode.LITERALS: ArgumentReader.read_literals,
    Mode.STRING: ArgumentReader.read_string,
    Mode.TAGS: ArgumentReader.read_tags,
    Mode.TAG_STRING: ArgumentReader.read_tag_string,
    Mode.TAG_VALUE: ArgumentReader.read_tag_value,
}
