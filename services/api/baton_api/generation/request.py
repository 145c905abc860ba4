"""The one request type that every dialect translates to. It checks all that can be checked without a worker."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from baton_api.validation import convert
from baton_shared.errors import RequestError
from baton_shared.messages.detok import TextOptions
from baton_shared.messages.engine import MAX_BAD_WORDS, MAX_LOGPROB_TOKEN_IDS, Sampling
from baton_shared.messages.preprocess import Chat, Constraint, Text
from baton_shared.messages.prompt import Prompt

# Below these, --max-concurrent-sequences is the limit.
MAX_CHOICES = MAX_PROMPTS = 65_536
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_STOP_TOKENS = 1024
MAX_SALT_LENGTH = 1024
MAX_BAD_WORD_LENGTH = 256  # characters


@dataclass(frozen=True)
class PreparedInput:
    """A prompt that the dialect got from preprocess itself. Its frames already count against the ticket."""

    prompt: Prompt
    frames: list[bytes]
    grammar: str | None = None


class Origin(Struct):
    """All that an answer's tokens depend on. A template's date, a URL's picture or a default may differ next time."""

    prompt: Prompt
    sampling: Sampling
    weights: str  # the model's fingerprint
    adapter_digest: str | None


@dataclass(frozen=True)
class Resume:
    """An answer of one choice that another API process began."""

    origin: Origin
    token_ids: list[int]


Input: TypeAlias = Chat | Text | list[int] | PreparedInput
TokenId: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
TopCount: TypeAlias = Annotated[int, Meta(ge=0)]  # Its limit is the engine's --max-logprobs.
BadWord: TypeAlias = Annotated[str, Meta(min_length=1, max_length=MAX_BAD_WORD_LENGTH)]
Priority: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Probability: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Penalty: TypeAlias = Annotated[float, Meta(ge=-2, le=2)]


class SamplingOptions(Struct, kw_only=True):
    """How the client wants tokens drawn. None leaves a value to the model's generation config."""

    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    min_tokens: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    temperature: Annotated[float, Meta(ge=0, le=1000)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: int | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_STOP_TOKENS)] = []
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1)] | None = None
    # Each bad word is banned with and without a leading space, so it counts twice against the engine's limit.
    bad_words: Annotated[list[BadWord], Meta(max_length=MAX_BAD_WORDS // 2)] = []
    ignore_eos: bool = False
    prompt_logprobs: TopCount | None = None
    logprob_token_ids: Annotated[list[TokenId], Meta(min_length=1, max_length=MAX_LOGPROB_TOKEN_IDS)] | None = None


@dataclass(kw_only=True)
class Request:
    """Its choices are numbered prompt by prompt: choice `i` of input `k` is `k * n + i`."""

    inputs: list[Input]
    sampling: SamplingOptions  # may be a dialect's whole body, of which only these options are kept
    n: int = 1
    stop: list[str] = field(default_factory=list)
    include_stop: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many of the best tokens to report beside each drawn one
    echo: bool = False  # fill `Start.echo`, as `sampling.prompt_logprobs` also does
    max_tokens_must_fit: bool = False  # refuse a `max_tokens` that the context has no room for, and do not lower it
    truncate_prompt_tokens: int | None = None  # how many tokens to keep; -1 keeps what fits the context
    truncation_side: Literal["left", "right"] = "left"  # the end of the prompt that is cut off
    cache_salt: str = ""
    priority: int = 0
    constraint: Constraint | None = None
    thinking_budget: int | None = None  # the most tokens of reasoning
    parses_markup: bool = True  # if not, reasoning and tool calls stay in the text
    stream: bool = False  # whether anyone reads the tokens as they come
    resume: Resume | None = None  # The events then start after its tokens.
    input_param: str = "prompt"  # the client's name for `inputs`, for errors
    logprobs_param: str = "top_logprobs"  # the client's name for `logprobs`, for errors

    def __post_init__(self) -> None:
        # msgspec checks limits only when it converts, so options that a dialect built by hand go through that too.
        options = {name: getattr(self.sampling, name) for name in SamplingOptions.__struct_fields__}
        if options["max_tokens"] == -1:  # llama.cpp's and Ollama's way to set no limit
            options["max_tokens"] = None
        self.sampling = sampling = convert(options, SamplingOptions)
        _require(1 <= len(self.inputs) <= MAX_PROMPTS, self.input_param, f"must hold 1 to {MAX_PROMPTS} prompts")
        _require(1 <= self.n <= MAX_CHOICES, "n", f"must be from 1 to {MAX_CHOICES}")
        _require(len(self.stop) <= MAX_STOP_STRINGS, "stop", f"may hold at most {MAX_STOP_STRINGS} strings")
        longest_stop = max(map(len, self.stop), default=0)
        _require(longest_stop <= MAX_STOP_LENGTH, "stop", f"strings may have at most {MAX_STOP_LENGTH} characters")
        if sampling.logprob_token_ids:  # They are reported in place of the best tokens.
            _require(self.logprobs is not None, "logprob_token_ids", "needs logprobs")
            self.logprobs = len(sampling.logprob_token_ids)
        _require(-(2**63) <= (sampling.seed or 0) < 2**64, "seed", "must fit in 64 bits")
        reachable = sampling.max_tokens is None or sampling.min_tokens <= sampling.max_tokens
        _require(reachable, "min_tokens", "must not be more than max_tokens")
        keep = self.truncate_prompt_tokens
        _require(keep is None or keep == -1 or keep >= 1, "truncate_prompt_tokens", "must be -1, or at least 1")
        _require(len(self.cache_salt) <= MAX_SALT_LENGTH, "cache_salt", f"may have {MAX_SALT_LENGTH} characters")

    @property
    def text_options(self) -> TextOptions:
        return TextOptions(
            stop=[text for text in self.stop if text],
            include_stop=self.include_stop,
            min_tokens=self.sampling.min_tokens,
            skip_special_tokens=self.skip_special_tokens,
            return_token_bytes=self.logprobs is not None,
        )


def require_sendable(value: Any, param: str) -> None:
    """JSON's integers have no bound, but those in a message to a worker do."""
    try:
        msgspec.msgpack.encode(value)
    except OverflowError:
        raise RequestError(f"{param} holds an integer that does not fit in 64 bits.", param=param) from None


def _require(condition: bool, param: str, rule: str) -> None:
    if not condition:
        raise RequestError(f"{param} {rule}.", param=param)
