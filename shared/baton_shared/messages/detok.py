"""What the API and a detok worker say to each other. Detok is a pure function: (state, ids) -> (deltas, state)."""

from typing import Literal, TypeAlias

from msgspec import Struct

from baton_shared.markup_formats import ReasoningFormat, ToolFormat
from baton_shared.messages.session import AlwaysFromWorker, AlwaysToWorker, Message

CONTEXT_TOKENS = 8  # how much of the prompt's end detok needs, to space the answer's first word

# What a parameter's value is known to be, in a format whose strings have no quotes.
ValueKind: TypeAlias = Literal["string", "string or null", "json"]


class Markup(Struct, frozen=True, omit_defaults=True):
    """What an answer may hold besides content. Preprocess works it out, and the API passes it on unopened."""

    reasoning: ReasoningFormat | None = None
    in_reasoning: bool = False  # the prompt has opened the reasoning
    tool_format: ToolFormat | None = None
    tools: dict[str, dict[str, ValueKind]] = {}  # by the tool's name and then, for `Tags`, by the parameter's
    parallel_calls: bool = True  # if not, calls after the first are dropped
    enforced_calls: bool = False  # a grammar shapes the calls, so nothing that it would not allow is a call
    must_call: bool = False  # that grammar allows no content
    constrained: bool = False  # a grammar shapes the content, so all of it is content, to the byte


class TextOptions(Struct, frozen=True, omit_defaults=True):
    stop: list[str] = []
    include_stop: bool = False  # keep the stop string, or the stopping token's text
    min_tokens: int = 0  # a stop string that ends within this many tokens does not count
    skip_special_tokens: bool = True
    return_token_bytes: bool = False  # fill `TextDelta.token_bytes`
    markup: Markup | None = None  # from `Prepared`


class Job(Struct, array_like=True, omit_defaults=True, gc=False):
    """The next tokens of one sequence."""

    options: TextOptions
    token_ids: list[int]
    state: bytes = b""  # from the last `Result`; opaque, and of bounded size
    context_ids: list[int] = []  # with no state yet: the last tokens of a prompt whose text the answer continues
    final: bool = False  # no token follows, so the last delta releases all that was held back
    ends_on_stop_token: bool = False  # the last token is a stop token
    top_ids: list[list[int]] = []  # for each token, the ids of its top logprobs, whose bytes are wanted too


class TokenBytes(Struct, array_like=True, gc=False):
    """One token by itself, for logprobs."""

    utf8: bytes  # exact, so possibly part of a character
    special: bool


class CallDelta(Struct, array_like=True, gc=False):
    """A part of one tool call. A call's `arguments` join to a JSON object, unless the answer is cut short."""

    index: int  # calls count from 0, and each ends before the next begins
    name: str | None  # in a call's first delta, and only there
    arguments: str


class TextDelta(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one token released. The deltas are the same however the tokens are split into jobs."""

    text: str
    token_bytes: list[TokenBytes] = []  # the token, then its `top_ids`
    reasoning: str = ""  # comes before `text`
    calls: list[CallDelta] = []  # come after it
    had_text: bool = False  # the token had text, even if all of it was markup or is held back by the parser


class Result(Struct, array_like=True, omit_defaults=True, gc=False):
    deltas: list[TextDelta]  # one for each token, up to a stop string; a final job with no tokens may get one too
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
