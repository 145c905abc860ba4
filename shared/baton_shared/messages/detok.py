"""What the API and a detok worker say to each other. Detok is a pure function: (state, ids) -> (pieces, state)."""

from typing import TypeAlias

from msgspec import Struct

from baton_shared.messages.session import AlwaysFromWorker, AlwaysToWorker, Message

CONTEXT_TOKENS = 8  # how much of the prompt's end detok needs, to space the answer's first word


class TextOptions(Struct, frozen=True, omit_defaults=True):
    stop: list[str] = []
    include_stop: bool = False  # keep the stop string, or the stopping token's text
    min_tokens: int = 0  # a stop string that ends within this many tokens does not count
    skip_special_tokens: bool = True
    spell_tokens: bool = False  # fill `Piece.spellings`


class Job(Struct, array_like=True, omit_defaults=True, gc=False):
    """The next tokens of one sequence."""

    options: TextOptions
    token_ids: list[int]
    state: bytes = b""  # from the last `Result`; opaque, and of bounded size
    context_ids: list[int] = []  # with no state yet: the last tokens of a prompt whose text the answer continues
    final: bool = False  # no token follows, so the last piece releases all that was held back
    ends_on_stop_token: bool = False  # the last token is a stop token
    top_ids: list[list[int]] = []  # for each token, more ids to spell


class Spelling(Struct, array_like=True, gc=False):
    """One token by itself, for logprobs."""

    utf8: bytes  # exact, so possibly part of a character
    special: bool


class Piece(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one token released. The pieces are the same however the tokens are split into jobs."""

    text: str
    spellings: list[Spelling] = []  # the token, then its `top_ids`


class Result(Struct, array_like=True, omit_defaults=True, gc=False):
    pieces: list[Piece]  # one for each token, up to the one that completed a stop string
    state: bytes
    stop: str | None = None  # the stop string that matched
    error: str | None = None  # this job failed; the others of its call did not


class Detokenize(Message):
    """The answer is `Detokenized`, with a result for each job."""

    id: int
    jobs: list[Job]
    isolate: bool = False  # work on it alone, and announce that with `Isolating`


class Detokenized(Message):
    id: int
    results: list[Result]


ToDetok: TypeAlias = AlwaysToWorker | Detokenize
FromDetok: TypeAlias = AlwaysFromWorker | Detokenized
