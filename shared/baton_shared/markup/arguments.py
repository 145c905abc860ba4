"""Reads one call's arguments, in any format, and streams them as JSON."""

import msgspec
import regex

from baton_shared.markup.cursor import MAX_HELD, Cursor, Mode, ParserState
from baton_shared.markup.json_writer import JsonWriter
from baton_shared.markup.patterns import END, CallPatterns, closing_quote
from baton_shared.markup_formats import MARKER, Tags, to_json
from baton_shared.messages.detok import Markup

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template prints past calls' values so too
MAX_DEPTH = 1024  # of brackets; a call that goes deeper is closed there

AFTER_LITERALS = regex.compile(rf"[<`{END}]|\[[A-Z_]{{4,32}}\]")  # a marker, a code fence or the answer's end
BARE_WORD = regex.compile(rf"""[^,:=()\[\]{{}}"'<`\t\r\n{END}]++(?=(?s:.))""")
JSON_ESCAPE = regex.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
PYTHON_ESCAPE = regex.compile(r"\\(?:'|x(?P<code>[0-9a-fA-F]{2})|U(?P<code>000[1-9a-fA-F][0-9a-fA-F]{4}))")


class ArgumentReader:
    """Each `read_` method is a mode of the parser: it consumes some text, changes the mode, or does both."""

    __slots__ = ("_cursor", "_json", "_markup", "_patterns", "_state")

    def __init__(self, markup: Markup, state: ParserState, patterns: CallPatterns, json: JsonWriter) -> None:
        self._markup = markup
        self._state = state
        self._patterns = patterns
        self._json = json
        self._cursor = Cursor(state)

    def begin(self) -> None:
        """The call's head has been consumed, and the first character after it has arrived."""
        self._json.open(is_object=True)
        self._state.in_parameter = False
        if isinstance(self._patterns.format.arguments, Tags) and not self._state.held.startswith("{"):
            self._state.mode = Mode.TAGS
        else:
            self._cursor.skip(1)
            self._state.mode = Mode.LITERALS

    def read_literals(self) -> None:
        state, cursor, json = self._state, self._cursor, self._json
        character = state.held[0]
        if quote := cursor.take(self._patterns.quote):
            json.begin_string()
            state.mode, state.quote = Mode.STRING, quote[0]
        elif cursor.peek(AFTER_LITERALS) or json.depth > MAX_DEPTH:  # the model has left out a bracket
            self._close_literals()
        elif character != " " and (word := cursor.take(BARE_WORD)):
            text = word[0].rstrip(" ")
            json.item(_json_or_string(text))
            state.held = word[0][len(text) :] + state.held
        else:
            cursor.skip(1)
            self._read_punctuation(character)

    def _read_punctuation(self, character: str) -> None:
        json = self._json
        if character in "{[(":
            json.open(is_object=character == "{")
        elif character in "}])":
            if json.depth > self._outer_depth:
                json.close()
            if json.depth == self._outer_depth:
                self._close_literals()
        elif character == ",":
            json.comma()
        elif character in ":=":
            json.colon()
        elif character in " \t\r\n":
            json.blank(character)

    def read_string(self) -> None:
        state, cursor, json = self._state, self._cursor, self._json
        has_escapes = state.held[0] == "\\" and not MARKER.fullmatch(state.quote)
        if cursor.take(closing_quote(state.quote)) or cursor.peek(self._patterns.end_of_answer):
            json.end_string()
            state.mode = Mode.LITERALS
        elif has_escapes and (escape := cursor.take(JSON_ESCAPE)):
            json.text += escape[0]
        elif has_escapes and (escape := cursor.take(PYTHON_ESCAPE)):
            json.continue_string(chr(int(escape["code"], 16)) if escape["code"] else "'")
        else:
            json.continue_string(cursor.take_text())

    def read_tags(self) -> None:
        state, cursor = self._state, self._cursor
        if head := cursor.take(self._patterns.parameter_head):
            key = head["key"].strip()
            self._json.item(to_json(key))
            kind = self._markup.tools.get(state.tool, {}).get(key)
            stated = head.groupdict().get("is_string")
            if stated == "true" or (kind == "string" and not stated):
                self._json.begin_string()
                state.mode = Mode.TAG_STRING
            elif kind == "json":
                state.mode, state.in_parameter = Mode.LITERALS, True
            else:
                state.mode, state.is_string_or_null = Mode.TAG_VALUE, kind == "string or null" and not stated
        elif cursor.peek(self._patterns.end_marker):
            self._end_call()
        else:
            cursor.take_text()

    def read_tag_string(self) -> None:
        if self._take_parameter_end():
            self._json.end_string()
            self._state.mode = Mode.TAGS
        else:
            self._json.continue_string(self._cursor.take_text())

    def read_tag_value(self) -> None:
        state = self._state
        if self._take_parameter_end():
            value, state.value, state.mode = state.value, "", Mode.TAGS
            if state.is_string_or_null:
                self._json.item("null" if value.strip() in ("null", "None") else to_json(value))
            else:
                self._json.item(_json_or_string(value))
            return
        state.value += self._cursor.take_text()
        if len(state.value) > MAX_HELD:
            self._stream_long_value()

    def _stream_long_value(self) -> None:
        """A value that is too long to hold is taken for JSON if it starts with a bracket, and else for a string."""
        state = self._state
        value, state.value = state.value, ""
        if not state.is_string_or_null and value.lstrip().startswith(("{", "[")):
            state.mode, state.in_parameter, state.held = Mode.LITERALS, True, value.lstrip() + state.held
        else:
            self._json.begin_string()
            self._json.continue_string(value)
            state.mode = Mode.TAG_STRING

    def _take_parameter_end(self) -> bool:
        cursor, patterns = self._cursor, self._patterns
        if cursor.take(patterns.parameter_end) or cursor.peek(patterns.end_of_answer):
            return True
        # Under a grammar, the closing tag is never left out, so any other tag is a part of the value.
        return not self._markup.enforced_calls and cursor.peek(patterns.after_parameter) is not None

    @property
    def _outer_depth(self) -> int:
        """How many brackets were open before the literals began."""
        return 1 if self._state.in_parameter else 0

    def _close_literals(self) -> None:
        if not self._state.in_parameter:
            self._end_call()
            return
        while self._json.depth > self._outer_depth:
            self._json.close()
        self._state.mode, self._state.in_parameter = Mode.TAGS, False

    def _end_call(self) -> None:
        self._json.close_all()
        self._state.mode, self._state.has_text, self._state.trim = Mode.AFTER_CALL, False, True


def _json_or_string(text: str) -> str:
    """The text itself if it is JSON, and else a JSON string that holds it."""
    json = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        msgspec.json.decode(json, type=msgspec.Raw)
    except (msgspec.MsgspecError, RecursionError):
        return to_json(text)
    return json
