"""Reads the tool calls whose arguments are JSON, and streams those as they are written.

Hermes    <tool_call>{"name": "f", "arguments": {...}}</tool_call>
Llama 3   {"name": "f", "parameters": {...}}
Mistral   [TOOL_CALLS][{"name": "f", "arguments": {...}}]   or   [TOOL_CALLS]f[ARGS]{...}
"""

import json
import re

import msgspec

from baton_detok.markup.reading import MAX_HELD, MAX_TAG, MarkupState, Mode, Reading

_NAME = r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"'
NAME = re.compile(_NAME)
HEAD = re.compile(_NAME + r'\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
FIRST_KEY = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"')
NAMED_HEAD = re.compile(r"([\w.-]+)\s*(?:\[CALL_ID\]\s*\w*)?(?:\[ARGS\])?\s*\{")


def begin_json(reading: Reading, mode: Mode) -> None:
    state = reading.state
    state.mode, state.depth, state.in_string, state.escaped = mode, 1, False, False


def read_head(reading: Reading, character: str) -> None:
    """In the usual order of keys, the call is certain once its arguments open. In any other, once it is whole."""
    state = reading.state
    if _is_tag(state, character) or len(state.held) >= MAX_HELD:
        reading.not_a_call(again=character)
        return
    state.held += character
    _follow(state, character)
    if state.in_string:
        return
    if character == '"':
        named = NAME.match(state.held)
        if not FIRST_KEY.match(state.held) or (named and not _is_callable(reading, named[1])):
            reading.not_a_call()
    elif character == "{" and (head := HEAD.fullmatch(state.held)):
        _begin_arguments(reading, head[1], wrapped=True)
    elif state.depth == 0:
        _read_whole(reading)


def read_named_head(reading: Reading, character: str) -> None:
    state = reading.state
    state.held += character
    if head := NAMED_HEAD.fullmatch(state.held):
        _begin_arguments(reading, head[1], wrapped=False)
    elif character == "{" or len(state.held) > MAX_TAG:
        reading.not_a_call()


def read_rest(reading: Reading, character: str) -> None:
    """The arguments, and then the end of the object around them."""
    state = reading.state
    if _is_tag(state, character):  # the model has left out a bracket
        reading.begin_section(Mode.CONTENT)
        reading.again = character
        return
    _follow(state, character)
    if state.mode == Mode.JSON_ARGUMENTS:
        reading.write_arguments(character)
    if state.depth == 0:
        if state.mode == Mode.JSON_ARGUMENTS and state.wrapped:
            begin_json(reading, Mode.JSON_TAIL)
        else:
            reading.begin_section(Mode.CONTENT)


def _begin_arguments(reading: Reading, name: str, wrapped: bool) -> None:
    reading.begin_call(name, "{")
    reading.state.wrapped = wrapped
    begin_json(reading, Mode.JSON_ARGUMENTS)


def _read_whole(reading: Reading) -> None:
    try:
        call = msgspec.json.decode(reading.state.held)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
        text = json.dumps(arguments, ensure_ascii=False)
    except (msgspec.MsgspecError, RecursionError):
        reading.not_a_call()
        return
    if isinstance(name, str) and isinstance(arguments, dict) and _is_callable(reading, name):
        reading.begin_call(name, text)
        reading.begin_section(Mode.CONTENT)
    else:
        reading.not_a_call()


def _is_callable(reading: Reading, name: str) -> bool:
    """With no marker before it, only a tool's name tells a call from an answer in JSON."""
    return bool(reading.state.opening or reading.state.calls) or name in reading.markup.tools


def _is_tag(state: MarkupState, character: str) -> bool:
    return character == "<" and not state.in_string


def _follow(state: MarkupState, character: str) -> None:
    if state.in_string:
        state.in_string = state.escaped or character != '"'
        state.escaped = not state.escaped and character == "\\"
    elif character == '"':
        state.in_string = True
    elif character in "{[":
        state.depth += 1
    elif character in "}]":
        state.depth -= 1
