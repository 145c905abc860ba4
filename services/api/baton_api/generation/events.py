"""The one stream of events that every dialect translates from, and the `Answer` that joins them when not streaming.

Each choice yields a `Start`, a `Token` for each token and an `End`. Its last token and its `End` come in one batch,
unless its engine was lost and no other has room for another token. Then the `End` comes alone.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from msgspec import Struct

from baton_shared.messages.detok import CallDelta
from baton_shared.messages.engine import FinishReason
from baton_shared.messages.preprocess import ToolCall


class Candidate(Struct, gc=False):
    """One token that could stand at a position."""

    id: int
    utf8: bytes  # exact, so possibly part of a character
    special: bool
    logprob: float | None  # None only for a prompt's first token
    rank: int | None


class TokenLogprobs(Struct, gc=False):
    chosen: Candidate
    top: list[Candidate]  # the best first


class Token(Struct, gc=False):
    choice: int
    id: int
    text: str  # what this token released: none while a character or a stop string is incomplete
    logprobs: TokenLogprobs | None = None
    reasoning: str = ""  # comes before `text`
    calls: Sequence[CallDelta] = ()  # come after it


class Echo(Struct):
    """The prompt, read back."""

    text: str  # as the client sent it; the tokens' text may start with more, such as a BOS
    tokens: list[Token]  # with logprobs if the request asked for those of the prompt


class Start(Struct):
    choice: int
    prompt_token_ids: list[int]
    cached_tokens: int
    seed: int
    echo: Echo | None


class End(Struct, gc=False):
    choice: int
    reason: FinishReason
    stop: str | int | None = None  # the request's stop string or stop token; None for the model's own end token
    awaits_tool_results: bool = False  # the answer has tool calls, and the model ended it itself
    text: str = ""  # only if it comes alone: the content that was held back, as there is no last token to release it


Event: TypeAlias = Start | Token | End


@dataclass
class Answer:
    """All of one choice."""

    start: Start
    tokens: list[Token] = field(default_factory=list)
    end: End = field(init=False)

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens) + self.end.text

    @property
    def reasoning(self) -> str:
        return "".join(token.reasoning for token in self.tokens)

    @cached_property
    def tool_calls(self) -> list[ToolCall]:
        calls: list[ToolCall] = []
        for delta in (delta for token in self.tokens for delta in token.calls):
            if delta.name is not None:
                calls.append(ToolCall(new_call_id(), delta.name, ""))
            calls[delta.index].arguments += delta.arguments
        return calls


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def add_to_answers(answers: dict[int, Answer], events: list[Event]) -> None:
    for event in events:
        if isinstance(event, Token):
            answers[event.choice].tokens.append(event)
        elif isinstance(event, Start):
            answers[event.choice] = Answer(event)
        else:
            answers[event.choice].end = event
