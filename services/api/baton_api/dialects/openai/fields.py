"""The request fields that chat and completions share."""

from typing import Any, ClassVar

from msgspec import Struct

from baton_api.dialects.openai.constraints import ConstraintFields
from baton_api.generation.request import Input, Request


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(ConstraintFields, kw_only=True):
    # Each with the values at which it does nothing, and which clients send by default.
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "best_of": [1],
        "use_beam_search": [False],
        "length_penalty": [1],
        "bad_words": [[]],
        "spaces_between_special_tokens": [True],
        "truncation_side": ["left"],
        "priority": [0],
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = 1
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    cache_salt: str = ""
    request_id: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    # These cannot change the answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    def to_request(self, inputs: list[Input], **more: Any) -> Request:
        return Request(
            inputs=inputs,
            sampling=self,
            n=self.n,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
            constraint=self.constraint(),
            stream=self.stream,
            **more,
        )
