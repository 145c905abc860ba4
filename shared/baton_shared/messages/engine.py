"""What the API and an engine say to each other."""

from typing import Literal, TypeAlias

from msgspec import Struct

from baton_shared.messages.pooling import EncodedInput, OutputActivation
from baton_shared.messages.preprocess import ChatTemplates
from baton_shared.messages.prompt import Prompt, ThinkingBudget
from baton_shared.messages.session import AlwaysFromWorker, AlwaysToWorker, Message
from baton_shared.messages.tenant import ANYONE, Tenant

MAX_TOP_LOGPROBS = 20  # unless --max-logprobs says otherwise
MAX_LOGPROB_TOKEN_IDS = 128
MAX_BAD_WORDS = 2048
MAX_BAD_WORD_TOKENS = 64

FinishReason: TypeAlias = Literal["stop", "length"]
Task: TypeAlias = Literal["generate", "transcribe", "embed", "classify"]
TEXT_TASKS: frozenset[Task] = frozenset(["generate"])


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How one request's tokens are drawn. The API has checked every value and applied the model's defaults."""

    seed: int  # 0 to 2**64 - 1
    max_tokens: int  # counts the tokens that were generated before a resume; 0 only scores the prompt
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: list[int] = []  # the model's end tokens too, unless the request ignores them
    allowed_token_ids: list[int] | None = None
    bad_words_token_ids: list[list[int]] = []  # each one's last token is banned where the answer ends with its others
    thinking: ThinkingBudget | None = None
    logprobs: int | None = None  # how many of the best tokens to report beside each drawn one
    logprob_token_ids: list[int] | None = None  # with `logprobs`: report these, in this order, in place of the best
    processed_logprobs: bool = False  # `logprobs` are of the distribution that the token is drawn from
    prompt_logprobs: int | None = None
    grammar: str | None = None  # for llguidance, and already checked by preprocess

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def depends_on_history(self) -> bool:
        """Whether a draw cannot be set up before the token before it is known."""
        has_long_bad_words = any(len(word) > 1 for word in self.bad_words_token_ids)
        return self.has_penalties or self.grammar is not None or self.thinking is not None or has_long_bad_words


class Adapter(Struct, frozen=True):
    """A LoRA adapter. Each request names its folder, so a new or restarted engine needs to be told nothing."""

    path: str
    digest: str  # of its content
    chat_templates: ChatTemplates | None = None  # those that it was trained with, for preprocess
    # Where the API keeps a copy. An engine that finds none there reads `path`, and holds it to `digest`.
    kept_copy: str | None = None


class Generate(Message):
    """Start or resume one choice of one request. The prompt's tensors follow as raw frames."""

    id: int  # unique within the session
    prompt: Prompt
    sampling: Sampling
    choice: int = 0
    output_ids: list[int] = []  # what an earlier engine generated
    adapter: Adapter | None = None
    cache_salt: str = ""
    tenant: Tenant = ANYONE
    isolate: bool = False  # run it in announced steps of its own, until it is well past `output_ids`


class Embed(Message):
    """Embed or classify some inputs. The answer is `Embedded` or a `Failure`."""

    id: int
    inputs: list[EncodedInput]
    activation: OutputActivation = "none"
    dimensions: int | None = None  # Each output is cut to this size before its activation.
    adapter: Adapter | None = None
    cache_salt: str = ""
    tenant: Tenant = ANYONE
    isolate: bool = False  # run each input in an announced step of its own


class Embedded(Message):
    """A raw frame follows for each input, with its output as little-endian float32."""

    id: int
    queue_seconds: float = 0.0  # until the turn of its first input


class CheckAdapter(Message):
    """Ask whether an adapter fits the model. The answer is `AdapterFits` or a `Failure`."""

    id: int
    adapter: Adapter


class AdapterFits(Message):
    id: int
    can_read_copies: bool = False  # the engine can read the folder in which the API keeps copies


class Logprobs(Struct, array_like=True, gc=False):
    """One position's log-probabilities, under the model's own distribution: before penalties and temperature."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Started(Struct, omit_defaults=True):
    """What is known after the prefill."""

    cached_tokens: int
    queue_seconds: float
    prompt_logprobs: list[Logprobs] | None = None  # for every prompt token but the first


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step added to one sequence. A token that stops the sequence is included."""

    id: int
    index: int  # of the first of these tokens in the answer
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] | None = None
    started: Started | None = None  # in the first output for each `Generate`


class EngineLoad(Struct, array_like=True):
    """Over all sessions. `preemptions` and the fields after it are counters since the engine started."""

    running: int = 0
    waiting: int = 0
    queued_tokens: int = 0  # prompt tokens that wait for their prefill
    used_blocks: int = 0
    preemptions: int = 0
    prefix_queries: int = 0  # tokens
    prefix_hits: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class Step(Message):
    """Sent to each session after a step, with that session's outputs; also sent when the load changes between steps.

    Apply `evicted` before `stored`. The first one of a session lists every digest that the engine holds.
    """

    load: EngineLoad
    outputs: list[Output] = []
    stored: bytes = b""  # prefix digests, end to end
    evicted: bytes = b""
    last_id: int = -1  # of this session's latest `Generate` that `load` counts
    num_steps: int = 1  # several quick steps may share one message


class EngineInfo(Message):
    """Sent once in a session, before the engine is reported ready."""

    backend: str
    fallbacks: list[str]
    max_model_len: int
    vocab_size: int
    num_blocks: int
    max_num_seqs: int
    tasks: frozenset[Task] = TEXT_TASKS
    max_logprobs: int = MAX_TOP_LOGPROBS
    pooled_size: int = 0  # of an embedding, or the number of a classifier's labels
    bfloat16_products: bool = False  # the processor's own, which round their inputs
    kv_cache_tokens: int = 0


ToEngine: TypeAlias = AlwaysToWorker | Generate | Embed | CheckAdapter
FromEngine: TypeAlias = AlwaysFromWorker | EngineInfo | Step | Embedded | AdapterFits
