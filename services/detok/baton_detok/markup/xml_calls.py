"""Reads tool calls in Qwen's XML, and streams their arguments as JSON.

<tool_call>
<function=f>
<parameter=p>
a string as it is, or any other value as JSON
</parameter>
</function>
</tool_call>
"""

import json
import re

import msgspec

from baton_detok.markup.reading import MAX_HELD, MAX_TAG, Mode, Reading

FUNCTION = "<function="
PARAMETER = re.compile(r"<parameter=([^<>]*)>$")
CALL_ENDS = ("</function>", "</tool_call>")
VALUE_ENDS = ("\n</parameter>", "</parameter>")  # sorted, and the longer is tried first
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # templates print past calls' values that way


def read_head(reading: Reading, character: str) -> None:
    state = reading.state
    held = state.held + character
    if not FUNCTION.startswith(held[: len(FUNCTION)]) or len(held) > MAX_TAG:
        reading.not_a_call(again=character)
    elif character == ">":
        state.mode, state.tool, state.parameter = Mode.XML_TAG, held[len(FUNCTION) : -1].strip(), None
        reading.begin_call(state.tool, "{")
    else:
        state.held = held


def read_tag(reading: Reading, character: str) -> None:
    state = reading.state
    state.held = state.held[-MAX_TAG:] + character
    if character != ">":
        return
    tag = reading.take_held()
    if tag.endswith(CALL_ENDS):
        reading.write_arguments("}")
        reading.begin_section(Mode.CONTENT)
    elif parameter := PARAMETER.search(tag):
        reading.write_arguments(("" if state.parameter is None else ", ") + _quoted(parameter[1].strip()) + ": ")
        state.mode, state.parameter, state.said = Mode.XML_VALUE, parameter[1].strip(), False
        if _may_be_null(reading) is False:
            state.mode = Mode.XML_STRING
            reading.write_arguments('"')


def read_value(reading: Reading, character: str) -> None:
    state = reading.state
    first, state.said = not state.said, True
    if first and character == "\n":
        return
    text, end = reading.until(VALUE_ENDS, character)
    if state.mode == Mode.XML_VALUE:
        state.value += text
        if end or len(state.value) > MAX_HELD:
            _release_value(reading, whole=end is not None)
    elif state.mode == Mode.XML_STRING:
        reading.write_arguments(_quoted(text)[1 : None if end else -1])
    else:
        reading.write_arguments(text)
    if end:
        state.mode = Mode.XML_TAG


def _release_value(reading: Reading, whole: bool) -> None:
    state = reading.state
    value, state.value = state.value, ""
    as_json = PYTHON_WORDS.get(value.strip(), value.strip())
    is_string = _may_be_null(reading) is not None
    if whole:
        reading.write_arguments(as_json if (as_json == "null" if is_string else _is_json(as_json)) else _quoted(value))
    elif not is_string and as_json.startswith(("{", "[")):
        state.mode = Mode.XML_JSON
        reading.write_arguments(value)
    else:
        state.mode = Mode.XML_STRING
        reading.write_arguments(_quoted(value)[:-1])


def _may_be_null(reading: Reading) -> bool | None:
    """None if the parameter is not known to be a string."""
    return reading.markup.tools.get(reading.state.tool, {}).get(reading.state.parameter or "")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.MsgspecError, RecursionError):
        return False
    return True
