"""The parser's loop, and its modes outside tool calls."""

import re
from collections.abc import Callable

from baton_detok.markup import json_calls, xml_calls
from baton_detok.markup.reading import MAX_BLANK, MarkupState, Mode, Reading
from baton_shared.messages.detok import CALL_MARKERS, Markup, Piece

CLOSING_TAG = "</tool_call>"
INNER_MARKERS = {"hermes": (CLOSING_TAG,), "llama3": (), "mistral": ("[ARGS]", "[CALL_ID]")}
BETWEEN_CALLS = ",;]"
MARKER_START = re.compile(r"[<\[]")


def parse(markup: Markup, state: MarkupState, text: str, final: bool) -> Piece:
    """What `text` releases. `state` is changed in place."""
    if state.mode == Mode.CONTENT and state.said and not (state.blank or state.held) and _content_to_end(markup):
        return Piece(text)
    reading = Reading(markup, state)
    reading.piece.parsed = bool(text)
    if state.mode in (Mode.REASONING, Mode.CONTENT) and state.said and not state.held and not MARKER_START.search(text):
        reading.write(text)  # the same as a character at a time, for most tokens and much sooner
    else:
        _feed(reading, text)
    if final:
        _finish(reading)
    if state.mode == Mode.CONTENT and ((final and not state.calls) or (state.said and _content_to_end(markup))):
        reading.piece.text += state.blank
        state.blank = ""
    return reading.piece


def is_marker(special_token: str, markup: Markup) -> bool:
    """Whether the parser needs this token's text, even if special tokens are to be skipped."""
    syntax = markup.call_syntax
    markers = (CALL_MARKERS[syntax], *INNER_MARKERS[syntax]) if syntax else ()
    return special_token in markers or special_token in (markup.reasoning_tags or ())


def _content_to_end(markup: Markup) -> bool:
    """Whether nothing but content can follow content."""
    return markup.call_syntax is None or markup.constrained


def _feed(reading: Reading, text: str) -> None:
    for character in text:
        MODES[reading.state.mode](reading, character)
        if again := reading.again:
            reading.again = ""
            _feed(reading, again)


def _finish(reading: Reading) -> None:
    state = reading.state
    if state.mode == Mode.START:
        state.mode = Mode.CONTENT
        _feed(reading, reading.take_held())
    if state.calls:  # what is held is the cut end of a call, or the cut start of another
        return
    if state.mode in (Mode.REASONING, Mode.CONTENT):
        reading.write(reading.take_held())
    elif state.mode in (Mode.OPENED, Mode.JSON_HEAD, Mode.NAMED_HEAD, Mode.XML_HEAD):
        reading.not_a_call()


def _read_start(reading: Reading, character: str) -> None:
    state, tags = reading.state, reading.markup.reasoning_tags
    state.held += character
    if reading.markup.in_reasoning:
        reading.begin_section(Mode.REASONING)
        reading.again = reading.take_held()
    elif tags and state.held.lstrip() == tags[0]:
        reading.take_held()
        reading.begin_section(Mode.REASONING)
    elif not tags or not tags[0].startswith(state.held.lstrip()) or len(state.held) > MAX_BLANK:
        state.mode = Mode.CONTENT
        reading.again = reading.take_held()


def _read_reasoning(reading: Reading, character: str) -> None:
    assert reading.markup.reasoning_tags
    text, closed = reading.until(reading.markup.reasoning_tags[1:], character)
    reading.write(text)
    if closed:
        reading.state.blank = ""
        reading.begin_section(Mode.CONTENT)


def _read_content(reading: Reading, character: str) -> None:
    state, syntax = reading.state, reading.markup.call_syntax
    fresh = not state.said and not state.held
    if syntax is None or (state.said and reading.markup.constrained):
        reading.write(reading.take_held() + character)
    elif fresh and character == "{" and (state.calls or syntax == "llama3"):
        _begin_object(reading)
    elif not (fresh and state.calls and character in BETWEEN_CALLS):
        opening = CALL_MARKERS[syntax]
        text, marker = reading.until(sorted((opening, CLOSING_TAG)) if state.calls else (opening,), character)
        reading.write(text)
        if marker == opening:
            state.mode, state.opening = Mode.OPENED, opening


def _read_opened(reading: Reading, character: str) -> None:
    state, syntax = reading.state, reading.markup.call_syntax
    if character == "{":
        _begin_object(reading)
    elif (character.isspace() or character == "[") and len(state.opening) < MAX_BLANK:
        state.opening += character
    elif syntax == "hermes" and character == "<":
        state.mode, state.held = Mode.XML_HEAD, character
    elif syntax == "mistral" and (character.isalnum() or character in "_-"):
        state.mode, state.held = Mode.NAMED_HEAD, character
    else:
        reading.not_a_call(again=character)


def _begin_object(reading: Reading) -> None:
    reading.state.held = "{"
    json_calls.begin_json(reading, Mode.JSON_HEAD)


MODES: dict[Mode, Callable[[Reading, str], None]] = {
    Mode.START: _read_start,
    Mode.REASONING: _read_reasoning,
    Mode.CONTENT: _read_content,
    Mode.OPENED: _read_opened,
    Mode.JSON_HEAD: json_calls.read_head,
    Mode.NAMED_HEAD: json_calls.read_named_head,
    Mode.JSON_ARGUMENTS: json_calls.read_rest,
    Mode.JSON_TAIL: json_calls.read_rest,
    Mode.XML_HEAD: xml_calls.read_head,
    Mode.XML_TAG: xml_calls.read_tag,
    Mode.XML_VALUE: xml_calls.read_value,
    Mode.XML_STRING: xml_calls.read_value,
    Mode.XML_JSON: xml_calls.read_value,
}
