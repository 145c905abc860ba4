"""Turns a sequence's next ids into text: a pure function of a job, whose state holds the little that is held back."""

from bisect import bisect_right
from codecs import utf_8_decode

import msgspec
from msgspec import Struct

from baton_shared.markup.cursor import Mode, ParserState
from baton_shared.markup.parser import Ending, parse
from baton_shared.markup_formats import format_texts
from baton_shared.messages.detok import Job, Result, TextDelta, TextOptions, TokenBytes
from baton_shared.tokenizer.interface import Vocabulary


class DetokState(Struct, array_like=True, omit_defaults=True, gc=False):
    num_tokens: int = 0
    has_text: bool = False  # some text precedes the next token, so a space at its start is real
    partial: bytes = b""  # the first bytes of a character
    maybe_stop: str = ""  # the end of the text, if it could be the start of a stop string
    markup: ParserState | None = None


_encode_state = msgspec.msgpack.Encoder().encode
_decode_state = msgspec.msgpack.Decoder(DetokState).decode


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._special = frozenset(vocabulary.special_ids.values())
        self._drops_first_space = vocabulary.drops_first_space

    def run(self, job: Job) -> Result:
        options = job.options
        state = _decode_state(job.state) if job.state else self._start(job)
        stops = sorted(options.stop)
        deltas, stop = [], None
        ending: Ending = None
        if job.final:
            ending = "finished" if job.ends_on_stop_token else "truncated"
        for index, token_id in enumerate(job.token_ids, 1):
            is_last = index == len(job.token_ids)
            hides_stop_token = is_last and job.ends_on_stop_token and not options.include_stop
            state.num_tokens += 1
            utf8 = b"" if hides_stop_token else self._visible_bytes(token_id, options)
            delta, stop = self._decode(state, utf8, options, stops, ending if is_last else None)
            if options.return_token_bytes:
                top_ids = job.top_ids[index - 1] if job.top_ids else []
                delta.token_bytes = [
                    TokenBytes(self._bytes(each), each in self._special) for each in (token_id, *top_ids)
                ]
            deltas.append(delta)
            if stop is not None:
                break
        if job.final and not job.token_ids:
            delta, stop = self._decode(state, b"", options, stops, ending)
            deltas = [delta] if delta != TextDelta("") else []
        return Result(deltas, _encode_state(state), stop)

    def _start(self, job: Job) -> DetokState:
        context = b"".join(self._visible_bytes(token_id, job.options) for token_id in job.context_ids)
        # A prompt of ids may end within a character, which the answer then completes.
        partial = context[utf_8_decode(context, "replace", False)[1] :]
        markup = job.options.markup
        if markup and markup.constrained:  # A grammar decides whether the answer starts with a space, so keep it.
            return DetokState(has_text=True)
        continues_reasoning = context and markup and markup.in_reasoning
        markup_state = ParserState(Mode.REASONING) if continues_reasoning else None
        return DetokState(has_text=bool(context), partial=partial, markup=markup_state)

    def _bytes(self, token_id: int) -> bytes:
        return self._token_bytes[token_id] if 0 <= token_id < len(self._token_bytes) else b""

    def _visible_bytes(self, token_id: int, options: TextOptions) -> bytes:
        utf8 = self._bytes(token_id)
        if options.skip_special_tokens and token_id in self._special:
            markup = options.markup
            is_marker = markup and utf8.decode() in format_texts(markup.tool_format, markup.reasoning)
            return utf8 if is_marker else b""
        return utf8

    def _decode(
        self, state: DetokState, utf8: bytes, options: TextOptions, stops: list[str], ending: Ending
    ) -> tuple[TextDelta, str | None]:
        """What one token's bytes release, and the stop string if they complete one."""
        final = ending is not None
        if utf8 and not state.has_text:
            state.has_text = True
            if self._drops_first_space:
                utf8 = utf8.removeprefix(b" ")
        utf8 = state.partial + utf8
        text, used = utf_8_decode(utf8, "replace", final)
        state.partial = utf8[used:]
        stop = None
        if stops:
            text, stop = _cut_at_stop(state, text, options, stops, final)
        if options.markup is None:
            return TextDelta(text), stop
        state.markup = state.markup or ParserState()
        return parse(options.markup, state.markup, text, ending if stop is None else "truncated"), stop


def _cut_at_stop(
    state: DetokState, new: str, options: TextOptions, stops: list[str], final: bool
) -> tuple[str, str | None]:
    """The text that can be released, and the stop string if one has matched."""
    num_held, text = len(state.maybe_stop), state.maybe_stop + new
    if new and state.num_tokens > options.min_tokens and (found := _first_stop(stops, text, num_held)):
        start, stop = found
        state.maybe_stop = ""
        return text[num_held : start + len(stop)] if options.include_stop else text[:start], stop
    keep_from = len(text) if final else _partial_stop_start(stops, text)
    state.maybe_stop = text[keep_from:]
    # A stop string that stays in the text need not be held back.
    return new if options.include_stop else text[:keep_from], None


def _first_stop(stops: list[str], text: str, num_held: int) -> tuple[int, str] | None:
    """The start and text of the stop string that ends first after `num_held` characters. The longest wins a tie."""
    found = [
        (start + len(stop), start, stop)
        for stop in stops
        if stop and (start := text.find(stop, max(0, num_held - len(stop) + 1))) >= 0
    ]
    return min(found)[1:] if found else None


def _partial_stop_start(sorted_strings: list[str], text: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of one of the strings.

    The caller keeps only that suffix, so the time for a token does not grow with the answer.
    """
    for start in range(len(text)):
        end = text[start:]
        after = bisect_right(sorted_strings, end)
        if after < len(sorted_strings) and sorted_strings[after].startswith(end):
            return start
    return len(text)
