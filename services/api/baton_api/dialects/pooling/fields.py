"""The fields that the routes for embedding, reranking and classifying share, and the checks of their inputs."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import Meta, Struct

from baton_api.generation.deployment import ServedModel
from baton_api.generation.pooling import MAX_INPUTS, PoolingJob, PoolingOptions
from baton_api.generation.request import MAX_SALT_LENGTH, Priority, TokenId
from baton_api.http.exchange import Exchange, Json
from baton_api.validation import convert, shorten
from baton_shared.errors import RequestError
from baton_shared.messages.pooling import PoolingInput
from baton_shared.model.pooling import PoolingConfig

Positive: TypeAlias = Annotated[int, Meta(ge=1, lt=2**31)]


class PoolingBody(Struct, kw_only=True):
    ALIASES: ClassVar[dict[str, str]] = {"truncation": "truncate", "truncation_direction": "truncation_side"}
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "messages": [],
        "chat_template": [],
        "chat_template_kwargs": [{}],
        "mm_processor_kwargs": [{}],
        "stream": [False],
    }
    NO_EFFECT: ClassVar[set[str]] = {"user"}

    model: str | None = None
    request_id: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # -1 is the model's limit
    truncation_side: Literal["left", "right", "Left", "Right"] = "right"
    add_special_tokens: bool = True
    cache_salt: Annotated[str, Meta(max_length=MAX_SALT_LENGTH)] = ""
    priority: Priority = 0

    async def start(self, exchange: Exchange) -> tuple[ServedModel, PoolingJob]:
        exchange.use_client_id(self.request_id)
        model = (await exchange.find_model(self.model)).with_priority(self.priority)
        return model, PoolingJob(model, exchange.ticket)

    def options(self, truncates_by_default: bool, **others: Any) -> PoolingOptions:
        keep = self.truncate_prompt_tokens
        if keep == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", param="truncate_prompt_tokens")
        truncates = keep is not None or (truncates_by_default if self.truncate is None else self.truncate)
        side: Literal["left", "right"] = "left" if self.truncation_side.lower() == "left" else "right"
        return PoolingOptions(
            truncate=side if truncates else None,
            max_tokens=None if keep == -1 else keep,
            add_special_tokens=self.add_special_tokens,
            cache_salt=self.cache_salt,
            **others,
        )


def read_inputs(given: str | list[Any], param: str) -> list[PoolingInput]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(given, str) or (given and isinstance(given[0], int | float)):
        return [_read_input(given, param)]
    check_count(given, param)
    return [_read_input(each, f"{param}[{index}]") for index, each in enumerate(given)]


def _read_input(given: Any, where: str) -> PoolingInput:
    text: str | list[int] = convert(given, str | list[TokenId], where)  # type: ignore[arg-type]
    if not text:
        raise RequestError(f"{where} is empty.", param=where)
    return PoolingInput(where, text)


def read_pairs(query: str, texts: Sequence[str], param: str) -> list[PoolingInput]:
    check_count(texts, param)
    return [PoolingInput(f"{param}[{index}]", text, query) for index, text in enumerate(texts)]


def check_count(items: Sequence[Any], param: str) -> None:
    if not 1 <= len(items) <= MAX_INPUTS:
        raise RequestError(f"{param} must hold 1 to {MAX_INPUTS} items, and holds {len(items)}.", param=param)


def named_prompt(pooling: PoolingConfig, name: str | None) -> str | None:
    if name is not None and name not in pooling.prompts:
        known = f"It has {', '.join(pooling.prompts)}" if pooling.prompts else "It has none, so leave prompt_name out"
        raise RequestError(f"The model has no prompt named {shorten(name)!r}. {known}.", param="prompt_name")
    return None if name is None else pooling.prompts[name]


def usage(job: PoolingJob) -> Json:
    return {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}


def best_first(scores: Sequence[float]) -> list[int]:
    """The indices of the scores. The earlier one wins a tie."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])
