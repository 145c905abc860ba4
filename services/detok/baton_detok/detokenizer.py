"""Turns a sequence's next ids into text: a pure function of a job, whose state holds the little that is held back."""

from codecs import utf_8_decode

import msgspec
from msgspec import Struct

from baton_detok.markup.parser import is_marker, parse
from baton_detok.markup.reading import MarkupState, Mode
from baton_detok.stops import first_stop, unfinished_from
from baton_shared.messages.detok import Job, Piece, Result, Spelling, TextOptions
from baton_shared.tokenizer.interface import Vocabulary


class State(Struct, array_like=True, omit_defaults=True, gc=False):
    tokens: int = 0
    begun: bool = False  # some text precedes the next token, so a space at its start is real
    partial: bytes = b""  # the first bytes of a character
    maybe_stop: str = ""  # the end of the text, if it could be the start of a stop string
    markup: MarkupState | None = None


_encode_state = msgspec.msgpack.Encoder().encode
_decode_state = msgspec.msgpack.Decoder(State).decode


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._special = frozenset(vocabulary.special_ids.values())
        self._drops_first_space = vocabulary.drops_first_space

    def run(self, job: Job) -> Result:
        options = job.options
        state = _decode_state(job.state) if job.state else self._start(job)
        stops = sorted(options.stop)
        pieces, stop = [], None
        for index, token_id in enumerate(job.token_ids, 1):
            is_last = index == len(job.token_ids)
            silent = is_last and job.ends_on_stop_token and not options.include_stop
            state.tokens += 1
            utf8 = b"" if silent else self._visible_bytes(token_id, options)
            piece, stop = self._advance(state, utf8, options, stops, final=is_last and job.final)
            if options.spell_tokens:
                top_ids = job.top_ids[index - 1] if job.top_ids else []
                piece.spellings = [Spelling(self._bytes(each), each in self._special) for each in (token_id, *top_ids)]
            pieces.append(piece)
            if stop is not None:
                break
        if job.final and not job.token_ids:
            piece, stop = self._advance(state, b"", options, stops, final=True)
            pieces = [piece] if piece != Piece("") else []
        return Result(pieces, _encode_state(state), stop)

    def _start(self, job: Job) -> State:
        context = b"".join(self._visible_bytes(token_id, job.options) for token_id in job.context_ids)
        # A prompt of ids may end within a character, which the answer then completes.
        partial = context[utf_8_decode(context, "replace", False)[1] :]
        markup = job.options.markup
        if markup and markup.constrained:  # the grammar began with the answer, and has a say in its first space too
            return State(begun=True)
        continues_reasoning = context and markup and markup.in_reasoning
        markup_state = MarkupState(Mode.REASONING) if continues_reasoning else None
        return State(begun=bool(context), partial=partial, markup=markup_state)

    def _bytes(self, token_id: int) -> bytes:
        return self._token_bytes[token_id] if 0 <= token_id < len(self._token_bytes) else b""

    def _visible_bytes(self, token_id: int, options: TextOptions) -> bytes:
        utf8 = self._bytes(token_id)
        if options.skip_special_tokens and token_id in self._special:
            return utf8 if options.markup and is_marker(utf8.decode(), options.markup) else b""
        return utf8

    def _advance(
        self, state: State, utf8: bytes, options: TextOptions, stops: list[str], final: bool
    ) -> tuple[Piece, str | None]:
        if utf8 and not state.begun:
            state.begun = True
            if self._drops_first_space:
                utf8 = utf8.removeprefix(b" ")
        utf8 = state.partial + utf8
        text, used = utf_8_decode(utf8, "replace", final)
        state.partial = utf8[used:]
        stop = None
        if stops:
            text, stop = _cut_at_stop(state, text, options, stops, final)
        if options.markup is None:
            return Piece(text), stop
        state.markup = state.markup or MarkupState()
        return parse(options.markup, state.markup, text, final or stop is not None), stop


def _cut_at_stop(state: State, new: str, options: TextOptions, stops: list[str], final: bool) -> tuple[str, str | None]:
    """The text that can be released, and the stop string if one has matched."""
    seen, text = len(state.maybe_stop), state.maybe_stop + new
    if new and state.tokens > options.min_tokens and (found := first_stop(stops, text, seen)):
        start, stop = found
        state.maybe_stop = ""
        return text[seen : start + len(stop)] if options.include_stop else text[:start], stop
    keep_from = len(text) if final else unfinished_from(stops, text)
    state.maybe_stop = text[keep_from:]
    # A stop string that stays in the text need not be held back.
    return new if options.include_stop else text[:keep_from], None
