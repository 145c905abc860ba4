"""The bodies of Ollama's chat and generate, and what they share with its other routes."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import Meta, Struct, field

from baton_api.dialects.constraints import ANY_OBJECT
from baton_api.dialects.conversation import MAX_MESSAGES, json_text
from baton_api.dialects.openai.tools import FunctionTool
from baton_api.generation.deployment import ServedModel
from baton_api.generation.request import Input, Request, SamplingOptions, TopCount
from baton_api.generation.sampling import SamplingDefaults
from baton_api.http.exchange import Exchange
from baton_api.http.fields import log_skipped
from baton_shared.durations import keep_alive_seconds
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Constraint

# Ollama takes a float wherever it takes an integer.
WholeNumber: TypeAlias = int | Annotated[float, Meta(ge=-(2.0**63), lt=2.0**63)]

DEFAULT_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # where the model's generation config has none


class OllamaOptions(Struct, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {"mirostat": [0], "tfs_z": [1]}
    # The server's flags decide how a model is loaded. Clients send num_ctx unasked, so it is never refused.
    NO_EFFECT: ClassVar[set[str]] = {
        *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv"),
        *("use_mmap", "use_mlock", "vocab_only", "logits_all", "embedding_only", "penalize_newline"),
        *("mirostat_tau", "mirostat_eta"),
    }

    num_predict: WholeNumber = -1
    temperature: float | None = None
    top_k: WholeNumber | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: WholeNumber = -1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: WholeNumber = -1
    stop: list[str] | str = []

    @property
    def max_tokens(self) -> int | None:
        return int(self.num_predict) if self.num_predict >= 1 else None

    def sampling(self, defaults: SamplingDefaults) -> SamplingOptions:
        if self.repeat_last_n > 0 and self.repeat_penalty not in (None, 1):
            log_skipped("options.repeat_last_n", "repeat_penalty counts the whole context")
        options = SamplingOptions(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_k=None if self.top_k is None else max(0, int(self.top_k)),
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            repetition_penalty=1.0 if 0 in (self.repeat_last_n, self.repeat_penalty) else self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=int(self.seed),
        )
        for name in DEFAULT_SAMPLING.keys() - defaults.fill(options).keys():
            setattr(options, name, DEFAULT_SAMPLING[name])
        return options


class OllamaBody(Struct, kw_only=True):
    model: str = ""
    keep_alive: float | str | None = None
    options: OllamaOptions = field(default_factory=OllamaOptions)

    @property
    def idle_seconds(self) -> float | None:
        try:
            return None if self.keep_alive is None else keep_alive_seconds(self.keep_alive)
        except ValueError as error:
            raise RequestError(f"keep_alive is wrong: {error}.", param="keep_alive") from None

    async def find_model(self, exchange: Exchange) -> ServedModel:
        """The model, which will stay loaded for as long as this request asks, if that comes from an admin."""
        model, seconds = await exchange.find_model(self.model), self.idle_seconds
        if model.lease and seconds is not None:
            if exchange.is_admin:
                model.lease.keep_alive = seconds
            else:
                exchange.ignore_fields({"keep_alive": "only an admin's key decides how long a model stays loaded"})
        return model


class OllamaAnswerBody(OllamaBody, kw_only=True):
    NO_EFFECT: ClassVar[set[str]] = {"shift"}  # A full context ends the answer.

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def template_kwargs(self) -> dict[str, Any]:
        """Templates know the switch for thinking by two names."""
        if self.think is None:
            return {}
        effort = {"reasoning_effort": self.think} if isinstance(self.think, str) else {}
        return {"enable_thinking": bool(self.think), "thinking": bool(self.think)} | effort

    def to_request(self, model: ServedModel, source: Input, input_param: str) -> Request:
        schema, stop = ANY_OBJECT if self.format == "json" else self.format, self.options.stop
        return Request(
            inputs=[source],
            sampling=self.options.sampling(model.deployment.sampling_defaults),
            stop=[stop] if isinstance(stop, str) else stop,
            logprobs=self.top_logprobs if self.logprobs else None,
            constraint=None if schema == "" else Constraint("json_schema", json_text(schema), "format"),
            stream=self.stream,
            input_param=input_param,
        )


class OllamaFunction(Struct):
    NO_EFFECT: ClassVar[set[str]] = {"index"}

    name: str
    arguments: dict[str, Any] | str = {}


class OllamaToolCall(Struct):
    NO_EFFECT: ClassVar[set[str]] = {"type"}

    function: OllamaFunction
    id: str = ""


class OllamaMessage(Struct):
    role: Annotated[str, Meta(pattern=r"^[\w-]{1,64}$")]
    content: str = ""
    thinking: str | None = None
    images: list[str] = []
    tool_calls: list[OllamaToolCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatBody(OllamaAnswerBody, kw_only=True):
    messages: Annotated[list[OllamaMessage], Meta(max_length=MAX_MESSAGES)] = []
    tools: list[FunctionTool] = []


class OllamaGenerateBody(OllamaAnswerBody, kw_only=True):
    # Go's templates are not read, and no answer carries the deprecated `context` that a client would send back.
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {"template": [""], "context": [[]]}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False
