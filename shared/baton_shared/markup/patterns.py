"""Makes the regular expressions that the parser looks for out of a format's record.

They are matched against text that may be incomplete. So that a result does not depend on where the text was cut, each
pattern ends in a fixed character or looks ahead at one: more text never changes a match that is complete.
"""

from functools import cached_property, lru_cache

import regex
from regex import Pattern

from baton_shared.markup_formats import MARKER, Literals, ReasoningFormat, Tags, ToolFormat

MAX_BLANK = 64  # characters of white space that are held back in case a marker follows
END = "\ud800"  # the parser appends this to the answer; decoded text never holds a surrogate

BLANK = rf"\s{{0,{MAX_BLANK}}}+"
NAME = r"(?P<name>[\w.-]{1,128}+)"
PLACEHOLDERS = {
    "$name": NAME,
    "$index": r"\d{1,9}+",
    "$key": rf'(?P<key>[^<>"\n{END}]{{1,512}}+)',
    "$is_string": "(?P<is_string>true|false)",
}
WORD = regex.compile(rf"{MARKER.pattern}|\$[a-z_]+|(?:(?!{MARKER.pattern})[^\s$])+")

# Hermes, Llama and Mistral write a call as one JSON object, whose keys they may spell and order in other ways.
OBJECT_START = '{"name": "$name"'
_TYPE = rf'"type"{BLANK}:{BLANK}"function"'
_NAME = rf'"name"{BLANK}:{BLANK}"{NAME}"'
_ARGUMENTS = '"(?:arguments|parameters)"'
OBJECT_HEAD = rf"\{{{BLANK}(?:{_TYPE}{BLANK},{BLANK})?{_NAME}{BLANK},{BLANK}{_ARGUMENTS}{BLANK}:{BLANK}"
OBJECT_FIRST_KEY = rf"(?=\{{{BLANK}(?:{_TYPE}|{_NAME}|{_ARGUMENTS}))"
OBJECT_TAIL = rf'(?:{BLANK},{BLANK}"\w{{1,64}}"{BLANK}:{BLANK}"[^"{END}]{{0,128}}"){{0,4}}{BLANK}\}}'
WHOLE_OBJECT = regex.compile(rf'(?P<object>\{{(?:[^{{}}"<{END}]++|"(?:[^"\\{END}]++|\\[^{END}])*+"|(?&object))*+\}})')


def loosely(text: str) -> str:
    """The pattern for a text of a record, with any white space between its markers and words."""
    placeholders = PLACEHOLDERS
    if "$any" in text:
        last_marker = regex.escape(MARKER.findall(text)[-1])
        placeholders = PLACEHOLDERS | {"$any": rf"(?:(?!{last_marker})[^{END}]){{0,64}}?"}
    words = WORD.findall(text)
    return BLANK.join(placeholders.get(word) or regex.escape(word) for word in words)


class CallPatterns:
    """For one `ToolFormat`, without its variants. Each pattern is compiled when it is first needed."""

    def __init__(self, tool_format: ToolFormat) -> None:
        self.format = tool_format
        self.is_object = OBJECT_START in tool_format.call
        self._before_object = tool_format.call.partition(OBJECT_START)[0]
        self._end_markers = MARKER.findall(tool_format.after_arguments + tool_format.closing)

    @cached_property
    def first_head(self) -> Pattern[str]:
        """All that comes before the arguments of the first call."""
        return regex.compile(self._opening + self._head)

    @cached_property
    def next_head(self) -> Pattern[str]:
        return regex.compile(self._head)

    @cached_property
    def first_object(self) -> Pattern[str]:
        """All that comes before an object that may be the first call."""
        return regex.compile(self._opening + loosely(self._before_object) + BLANK + OBJECT_FIRST_KEY)

    @cached_property
    def closing(self) -> list[Pattern[str]]:
        return _compile_texts([self.format.closing])

    @cached_property
    def between_calls(self) -> list[Pattern[str]]:
        """The texts that follow a call's arguments: each whole, and each of their markers alone."""
        after = self.format.after_arguments.removeprefix("}") if self.is_object else self.format.after_arguments
        patterns = _compile_texts([after, self.format.separator, *self._end_markers])
        return [regex.compile(OBJECT_TAIL), *patterns] if self.is_object else patterns

    @cached_property
    def end_marker(self) -> Pattern[str]:
        """Any marker that shows that the call is over."""
        return regex.compile("|".join(map(regex.escape, [*self._end_markers, END])))

    @cached_property
    def end_of_answer(self) -> Pattern[str]:
        """The answer's end, with the markers that end a call if they come just before it."""
        markers = "|".join(map(regex.escape, self._end_markers))
        return regex.compile(rf"\n?(?:(?:{markers}){BLANK}){{0,4}}{END}" if markers else END)

    @cached_property
    def quote(self) -> Pattern[str]:
        arguments = self.format.arguments
        own = [arguments.quote] if isinstance(arguments, Literals) and MARKER.fullmatch(arguments.quote) else []
        return regex.compile("|".join([*map(regex.escape, own), "'''", '"""', "'(?=[^']|'[^'])", '"(?=[^"]|"[^"])']))

    @cached_property
    def parameter_head(self) -> Pattern[str]:
        """All that comes before a value between tags. A line break that the format has there is no part of it."""
        before_value = self._parameter.partition("$value")[0]
        return regex.compile(loosely(before_value) + (r"(?:\n|(?=[^\n]))" if before_value.endswith("\n") else ""))

    @cached_property
    def parameter_end(self) -> Pattern[str]:
        after_value = self._parameter.partition("$value")[2]
        return regex.compile((r"\n?" if after_value.startswith("\n") else "") + loosely(after_value))

    @cached_property
    def after_parameter(self) -> Pattern[str]:
        """What can only come after a value, and so ends one whose closing tag the model has left out."""
        return regex.compile(rf"\n?(?:{self.parameter_head.pattern}|{loosely(self.format.after_arguments)})")

    @property
    def _parameter(self) -> str:
        assert isinstance(self.format.arguments, Tags)
        return self.format.arguments.parameter

    @property
    def _opening(self) -> str:
        optional = f"(?:{loosely(self.format.optional_marker)}{BLANK})?" if self.format.optional_marker else ""
        return optional + (loosely(self.format.opening) + BLANK if self.format.opening else "")

    @property
    def _head(self) -> str:
        # JSON's brace is taken in every format, since a grammar falls back on JSON for an unusual schema.
        arguments, starts = self.format.arguments, "{"
        if arguments:
            starts += arguments.parameter[0] if isinstance(arguments, Tags) else arguments.brackets[0]
        if self.is_object:
            head = (loosely(self._before_object) + BLANK if self._before_object else "") + OBJECT_HEAD
        else:
            head = loosely(self.format.before_arguments) + BLANK
        return f"{head}(?=[{regex.escape(starts)}])"


class ReasoningPatterns:
    def __init__(self, reasoning: ReasoningFormat) -> None:
        self.opening = regex.compile(loosely(reasoning.opening))
        self.closing = regex.compile(loosely(reasoning.closing))
        self.has_messages = bool(reasoning.next_message)
        if self.has_messages:
            self.next_message = regex.compile(loosely(reasoning.next_message))
            header_end = regex.escape(MARKER.findall(reasoning.opening)[-1])
            self.any_header = regex.compile(rf"{header_end}|(?:<\||to=)[^\n{END}]{{0,200}}?{header_end}")


@lru_cache(64)
def call_patterns(tool_format: ToolFormat, with_variants: bool) -> list[CallPatterns]:
    variants = tool_format.variants if with_variants else ()
    return [CallPatterns(each) for each in (tool_format, *variants)]


reasoning_patterns = lru_cache(64)(ReasoningPatterns)


@lru_cache(64)
def closing_quote(quote: str) -> Pattern[str]:
    """LFM's template does not escape an apostrophe, so one ends a string only where a string can end."""
    return regex.compile(rf"'(?={BLANK}[,:)\]}}<{END}])" if quote == "'" else regex.escape(quote))


def _compile_texts(texts: list[str]) -> list[Pattern[str]]:
    return [regex.compile(loosely(text)) for text in texts if text.strip()]
