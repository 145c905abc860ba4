"""Finds out how a model writes tool calls and reasoning, by having its chat template render a sample of each."""

import json
import os
import re
from dataclasses import dataclass
from functools import cache

from baton_preprocess.chat.interface import ChatEncoder
from baton_preprocess.chat.openai_shapes import with_call_ids
from baton_preprocess.chat.template import QUESTION
from baton_shared.errors import RequestError
from baton_shared.markup.cursor import ParserState
from baton_shared.markup.parser import parse
from baton_shared.markup_formats import HERMES, MARKER, REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat, ToolFormat
from baton_shared.messages.detok import Markup
from baton_shared.messages.preprocess import Chat, TextPart, Tool, ToolCall, Turn
from baton_shared.settings.markup import MarkupSettings
from baton_shared.tokenizer.interface import Vocabulary

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOL = Tool("sample_tool", "sample_description", json.dumps(PARAMETERS))
ARGUMENTS = [{"city": "first_city", "days": 1}, {"city": "second_city", "days": 2}]
OPEN_MARKER = re.compile(r"[<\[][^<>\[\]]*$")


@dataclass(frozen=True)
class ModelFormats:
    tool_format: ToolFormat
    reasoning: ReasoningFormat | None
    renders_calls: bool  # the template renders past calls, in a format that Baton can parse
    renders_results: bool  # it renders their results
    renders_tools: bool  # it describes the request's tools
    parallel_calls: bool  # it takes more than one call in a turn


def recognise_formats(chats: ChatEncoder, vocabulary: Vocabulary, settings: MarkupSettings) -> ModelFormats:
    """A parser that the settings name is used whatever the template renders."""
    samples = Samples(chats, vocabulary)
    named = TOOL_FORMATS.get(settings.tool_call_parser)
    candidates = named or tuple(dict.fromkeys(each for formats in TOOL_FORMATS.values() for each in formats))
    recognised = max(filter(samples.parses_back, candidates), key=samples.likeness, default=None)
    known = recognised or (named[0] if named else None)
    if known is None and not samples.renders_calls(HERMES, 1):
        known = _format_in_vocabulary(candidates, vocabulary)
    tool_format = known or HERMES
    renders_calls = known is not None and samples.renders_calls(tool_format, 1)
    # What a template says about tools is of use only if the model's own format is the one that is parsed.
    sample = samples.with_calls(tool_format, 1) if known else ""
    renders_tools = str(TOOL.description) in sample
    reasoning = REASONING_FORMATS.get(settings.reasoning_parser)
    if settings.reasoning_parser == "auto":
        reasoning = _recognise_reasoning(chats.source + samples.with_reasoning(tool_format), vocabulary)
    return ModelFormats(
        tool_format,
        reasoning,
        renders_calls,
        renders_results=renders_calls or (renders_tools and "result_0" in sample),
        renders_tools=renders_tools,
        # Whatever the model may write has to be accepted back as history.
        parallel_calls=not renders_calls or samples.renders_calls(tool_format, 2),
    )


def turn_end_ids(chats: ChatEncoder, vocabulary: Vocabulary) -> set[int]:
    """The special token that the template writes after an assistant's final answer, if it writes one."""
    try:
        token_ids = chats.encode(Chat([QUESTION, Turn("assistant", [TextPart("sample_answer")])], False))
    except RequestError:
        return set()
    after = vocabulary.decode(token_ids).rpartition("sample_answer")[2].lstrip()
    return {token_id for token, token_id in vocabulary.special_ids.items() if after.startswith(token)}


def _format_in_vocabulary(candidates: tuple[ToolFormat, ...], vocabulary: Vocabulary) -> ToolFormat | None:
    """The only format whose opening has a token. LFM2's template leaves it to the client to write past calls."""
    markers = {each: MARKER.match(each.opening) for each in candidates}
    found = [each for each, marker in markers.items() if marker and marker[0].encode() in vocabulary.token_bytes]
    return found[0] if len(found) == 1 else None


def _recognise_reasoning(template: str, vocabulary: Vocabulary) -> ReasoningFormat | None:
    """By a marker in the template, or else in the vocabulary. A message's end, such as <|end|>, is too common."""
    markers = {each: each.opening if each.next_message else each.closing for each in REASONING_FORMATS.values()}
    in_template = (each for each, marker in markers.items() if marker in template)
    in_vocabulary = (each for each, marker in markers.items() if marker.encode() in vocabulary.token_bytes)
    return next(in_template, None) or next(in_vocabulary, None)


class Samples:
    """Sample conversations as the model would see them. One that the template refuses is an empty text."""

    def __init__(self, chats: ChatEncoder, vocabulary: Vocabulary) -> None:
        self._chats = chats
        self._vocabulary = vocabulary
        self._question = self._prompt(Chat([QUESTION], tools=[TOOL]))
        self._conversation = cache(self._render_conversation)

    def with_calls(self, tool_format: ToolFormat, count: int) -> str:
        return self._conversation(tool_format.call_id, count, None)

    def with_reasoning(self, tool_format: ToolFormat) -> str:
        return self._conversation(tool_format.call_id, 1, "sample_reasoning")

    def renders_calls(self, tool_format: ToolFormat, count: int) -> bool:
        prompt = self.with_calls(tool_format, count)
        return all(f"result_{index}" in prompt and str(ARGUMENTS[index]["city"]) in prompt for index in range(count))

    def parses_back(self, tool_format: ToolFormat) -> bool:
        answer = self._answer(tool_format)
        markers = MARKER.findall(tool_format.opening + tool_format.before_arguments)
        if TOOL.name not in answer or (markers and markers[0] not in answer):  # saves compiling the format's patterns
            return False
        markup = Markup(tool_format=tool_format, tools={TOOL.name: {"city": "string"}})
        calls = parse(markup, ParserState(), answer, "finished").calls
        return [(call.name, json.loads(call.arguments)) for call in calls[:1]] == [(TOOL.name, ARGUMENTS[0])]

    def likeness(self, tool_format: ToolFormat) -> tuple[bool, bool, bool]:
        """Whether the template starts a call as the format does: exactly, but for white space, and up to the name."""
        start = tool_format.write([(TOOL.name, ARGUMENTS[0])]).partition("first_city")[0]
        answer = self._answer(tool_format)
        up_to_name = start.partition(TOOL.name)[0] + TOOL.name
        return start in answer, "".join(start.split()) in "".join(answer.split()), up_to_name in answer

    def _answer(self, tool_format: ToolFormat) -> str:
        """The sample from the point where the model would have begun to write."""
        prompt = self.with_calls(tool_format, 1)
        question = os.path.commonprefix([prompt, self._question])  # noqa: RUF071 (these are texts, not paths)
        # The question may end in "<think>" where the answer starts with "<tool_call>".
        return prompt[len(OPEN_MARKER.sub("", question)) :]

    def _render_conversation(self, call_id: str, count: int, reasoning: str | None) -> str:
        calls = [ToolCall(f"call_{index}", TOOL.name, json.dumps(ARGUMENTS[index])) for index in range(count)]
        results = [Turn("tool", [TextPart(f"result_{index}")], tool_call_id=f"call_{index}") for index in range(count)]
        turns = [QUESTION, Turn("assistant", [], reasoning=reasoning, tool_calls=calls), *results]
        # Unless the format says otherwise, the ids are of Mistral's strict form, which every template takes.
        return self._prompt(with_call_ids(Chat(turns, tools=[TOOL]), call_id or "$hash"))

    def _prompt(self, chat: Chat) -> str:
        try:
            return self._vocabulary.decode(self._chats.encode(chat))
        except RequestError:
            return ""
