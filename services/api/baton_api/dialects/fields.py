"""The request fields that chat, completions, Responses and Messages share."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import Meta, Struct

from baton_api.dialects.constraints import ConstraintFields
from baton_api.generation.request import Input, Priority, Request, require_sendable
from baton_shared.settings.api import ApiSettings

TokenLimit: TypeAlias = Annotated[int, Meta(ge=-1)]  # -1 sets no limit
ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MAX_THINKING_BUDGET = 2**31  # beyond any context, yet small enough for a message
# The ways of decoding that vLLM, llama.cpp or transformers have and Baton lacks, with the values that turn them off.
MISSING_SAMPLERS: dict[str, list[Any]] = {
    "use_beam_search": [False],
    "num_beams": [1],
    "length_penalty": [1],
    "no_repeat_ngram_size": [0],
    "repetition_detection": [],
    "logits_processors": [[]],
    "watermarking": [False],
    "mirostat": [0],
    "mirostat_mode": [0],
    "dry_multiplier": [0],
    "xtc_probability": [0],
    "dynatemp_range": [0],
    "top_n_sigma": [-1, 0],
    "top_a": [0],
    "tfs_z": [1],
}
# Responses and Messages give one answer, with no place for token ids or for the prompt's logprobs.
NEEDS_CHOICES: dict[str, list[Any]] = {"n": [1], "return_token_ids": [False], "prompt_logprobs": []}


class StreamOptions(Struct):
    NO_EFFECT: ClassVar[set[str]] = {"include_obfuscation"}

    include_usage: bool | None = None
    continuous_usage_stats: bool = False


class GenerationBody(ConstraintFields, kw_only=True):
    ALIASES: ClassVar[dict[str, str]] = {
        "n_predict": "max_tokens",
        "num_predict": "max_tokens",
        "max_new_tokens": "max_tokens",
        "max_output_tokens": "max_tokens",
        "max_completion_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "repeat_penalty": "repetition_penalty",
        "random_seed": "seed",
        "stop_sequences": "stop",
        "thinking_budget": "thinking_token_budget",
        "thinking_budget_tokens": "thinking_token_budget",
        "reasoning_budget": "thinking_token_budget",
    }
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = MISSING_SAMPLERS | {
        "best_of": [1],
        "do_sample": [True],
        "lora": [[]],
        "n_probs": [0],
        "prompt_embeds": [],
        "mm_processor_kwargs": [{}],
        "media_io_kwargs": [{}],
        "vllm_xargs": [{}],
        "kv_transfer_params": [{}],
        "guided_whitespace_pattern": [],
        "moderation": [],
    }
    NO_EFFECT: ClassVar[set[str]] = {
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "guided_decoding_backend",  # There is one, and it enforces the same.
        "spaces_between_special_tokens",  # A token's text is its bytes, so no space is ever added.
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    thinking_token_budget: TokenLimit | None = None
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str = ""
    priority: Priority = 0
    request_id: str | None = None
    n: int = 1
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    def tokens_as_ids(self, settings: ApiSettings) -> bool:
        if self.return_tokens_as_token_ids is None:
            return settings.return_tokens_as_token_ids
        return self.return_tokens_as_token_ids

    def thinking_budgets(self) -> list[int | None]:
        return [self.thinking_token_budget]

    def to_request(self, inputs: list[Input], **more: Any) -> Request:
        budgets = [
            min(budget, MAX_THINKING_BUDGET) for budget in self.thinking_budgets() if budget is not None and budget >= 0
        ]
        return Request(
            inputs=inputs,
            sampling=self,
            n=self.n,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            cache_salt=self.cache_salt,
            priority=self.priority,
            constraint=self.constraint(),
            thinking_budget=min(budgets, default=None),
            stream=self.stream,
            **more,
        )


class ThinkingConfig(Struct):
    """Anthropic's field, which DeepSeek's and GLM's chat APIs have too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenLimit | None = None
    display: str | None = None


class ReasoningConfig(Struct):
    """The Responses API's field, with the keys that OpenRouter adds to it in chat."""

    effort: ReasoningEffort | None = None
    summary: str | None = None
    enabled: bool | None = None
    max_tokens: TokenLimit | None = None
    exclude: bool = False


class ConversationBody(GenerationBody, kw_only=True):
    """Every dialect that answers a conversation takes every server's way of asking for reasoning."""

    ALIASES: ClassVar[dict[str, str]] = GenerationBody.ALIASES | {"enable_thinking": "think"}
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = GenerationBody.UNSUPPORTED | {"chat_template": [], "documents": [[]]}

    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: ReasoningEffort | None = None
    reasoning: ReasoningConfig | bool | None = None
    thinking: ThinkingConfig | bool | None = None
    think: bool | ReasoningEffort | None = None  # Ollama's
    include_reasoning: bool = True

    @property
    def reasoning_config(self) -> ReasoningConfig:
        if isinstance(self.reasoning, ReasoningConfig):
            return self.reasoning
        return ReasoningConfig(enabled=self.reasoning)

    @property
    def thinking_config(self) -> ThinkingConfig | None:
        if isinstance(self.thinking, bool):
            return ThinkingConfig("enabled" if self.thinking else "disabled")
        return self.thinking

    @property
    def effort(self) -> ReasoningEffort | None:
        return self.think if isinstance(self.think, str) else self.reasoning_effort or self.reasoning_config.effort

    @property
    def wants_thinking(self) -> bool | None:
        """None leaves it to the template."""
        if self.thinking_config:
            return self.thinking_config.type != "disabled"
        if isinstance(self.think, bool):
            return self.think
        if self.reasoning_config.enabled is not None:
            return self.reasoning_config.enabled
        return self.effort != "none" if self.effort else None

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning_config.exclude

    def thinking_budgets(self) -> list[int | None]:
        budget_tokens = self.thinking_config.budget_tokens if self.thinking_config else None
        return [self.thinking_token_budget, budget_tokens, self.reasoning_config.max_tokens]

    def template_kwargs(self) -> dict[str, Any]:
        """Templates know the switch for thinking by two names. What the client set in `chat_template_kwargs` wins."""
        require_sendable(self.chat_template_kwargs, "chat_template_kwargs")
        variables: dict[str, Any] = {"reasoning_effort": self.effort} if self.effort else {}
        if self.wants_thinking is not None:
            variables |= {"enable_thinking": self.wants_thinking, "thinking": self.wants_thinking}
        return variables | self.chat_template_kwargs
