"""Turns one of a request's inputs into a prompt that fits the model."""

from dataclasses import dataclass
from functools import cached_property

from baton_api.generation.deployment import ServedModel
from baton_api.generation.request import Input, PreparedInput, Request
from baton_api.generation.sampling import check_token_ids
from baton_shared.errors import RequestError
from baton_shared.messages.detok import CONTEXT_TOKENS
from baton_shared.messages.engine import EngineInfo
from baton_shared.messages.preprocess import Chat, Prepared, Text
from baton_shared.messages.prompt import Prompt
from baton_shared.prefix import PrefixChain


@dataclass
class ProcessedPrompt:
    """Preprocess's result, with the request that it is for.

    The prompt's choices share it and resume from it, since preprocessing again might fetch other bytes from a URL.
    """

    model: ServedModel
    request: Request
    prepared: Prepared  # the prompt, and what preprocess planned for its answer
    frames: list[bytes]
    text: str | None  # as the client sent it, if the prompt is just that
    continued: bool  # whether the answer goes on from the prompt's text, rather than start a new turn

    @property
    def prompt(self) -> Prompt:
        return self.prepared.prompt

    @property
    def context_ids(self) -> list[int]:
        return self.prompt.token_ids[-CONTEXT_TOKENS:] if self.continued else []

    @property
    def cache_salt(self) -> str:
        return self.model.cache_salt(self.request.cache_salt) + self.model.deployment.fleet.engines.gate.cache_epoch

    @cached_property
    def digests(self) -> list[bytes]:
        adapter = self.model.adapter
        chain = PrefixChain(self.prompt.media, adapter.digest if adapter else "", self.cache_salt)
        return chain.extend(self.prompt.token_ids)


async def prepare(model: ServedModel, request: Request, index: int, limits: EngineInfo) -> ProcessedPrompt:
    """The prompt for one of the inputs. If there are several, an error says which one is at fault."""
    try:
        return await _prepare(model, request, request.inputs[index], limits)
    except RequestError as error:
        if len(request.inputs) == 1 or error.param != request.input_param:
            raise
        param = f"{error.param}[{index}]"
        raise RequestError(f"{param}: {error.message}", param=param, status=error.status, code=error.code) from None


async def _prepare(model: ServedModel, request: Request, source: Input, limits: EngineInfo) -> ProcessedPrompt:
    if isinstance(source, PreparedInput):
        prepared = Prepared(id=0, prompt=source.prompt, grammar=source.grammar)
        processed = ProcessedPrompt(model, request, prepared, source.frames, text=None, continued=False)
    elif "generate" not in limits.tasks:
        raise RequestError(
            "This model only transcribes speech. Send a recording to /v1/audio/transcriptions.",
            code="transcription_only",
        )
    elif isinstance(source, list):
        check_token_ids(source, limits, request.input_param)
        prepared = await _plan_for_ids(model, request, source)
        processed = ProcessedPrompt(model, request, prepared, [], text=None, continued=True)
    else:
        max_model_len = limits.max_model_len if request.truncate_prompt_tokens is None else None
        prepared, frames = await _preprocess(model, request, source, max_model_len)
        if isinstance(source, Text):
            processed = ProcessedPrompt(model, request, prepared, frames, source.text, continued=True)
        else:
            processed = ProcessedPrompt(model, request, prepared, frames, None, continued=source.continue_final_message)
    _fit_to_context(processed, limits.max_model_len, model.deployment.settings.max_input_tokens or limits.max_model_len)
    return processed


async def _plan_for_ids(model: ServedModel, request: Request, token_ids: list[int]) -> Prepared:
    """A prompt of ids goes to preprocess only if its answer has rules. A thinking budget needs its text too."""
    has_budget = request.thinking_budget is not None
    if not (request.constraint or request.sampling.bad_words or has_budget):
        return Prepared(id=0, prompt=Prompt(token_ids))
    text = "".join(token.text for token in await model.detokenize(token_ids)) if has_budget else ""
    prepared, _ = await _preprocess(model, request, Text(text), max_model_len=None)
    prepared.prompt = Prompt(token_ids)
    return prepared


async def _preprocess(
    model: ServedModel, request: Request, source: Chat | Text, max_model_len: int | None
) -> tuple[Prepared, list[bytes]]:
    return await model.preprocess(
        source,
        constraint=request.constraint,
        max_model_len=max_model_len,
        bad_words=request.sampling.bad_words,
        thinking_budget=request.thinking_budget,
    )


def _fit_to_context(processed: ProcessedPrompt, max_model_len: int, max_input: int) -> None:
    request, token_ids = processed.request, processed.prompt.token_ids
    param = request.input_param
    max_length = max_model_len if request.sampling.max_tokens == 0 else max_model_len - 1
    if not token_ids:
        raise RequestError(f"{param} is empty: the model needs at least one token to go on from.", param=param)
    keep = min(max_length, max_input) if request.truncate_prompt_tokens == -1 else request.truncate_prompt_tokens
    if keep is not None and keep < len(token_ids):
        if processed.prompt.media:
            raise RequestError("A prompt with images or audio cannot be truncated.", param="truncate_prompt_tokens")
        token_ids = token_ids[-keep:] if request.truncation_side == "left" else token_ids[:keep]
        processed.prepared.prompt, processed.text = Prompt(token_ids), None
    if len(token_ids) > max_length:
        raise RequestError(
            f"This model's maximum context length is {max_model_len} tokens. However, your {param} resulted in"
            f" {len(token_ids)} tokens, which leaves no room for an answer. Please reduce the length of the {param}.",
            param=param,
            code="context_length_exceeded",
        )
    if len(token_ids) > max_input:
        problem = f"{param} has {len(token_ids)} tokens, and may have at most {max_input} (--max-input-tokens)."
        raise RequestError(problem, param=param, code="context_length_exceeded")
    if request.max_tokens_must_fit and len(token_ids) + (wanted := request.sampling.max_tokens or 0) > max_model_len:
        problem = (
            f"{param} has {len(token_ids)} tokens, so {wanted} new ones do not fit in the context of {max_model_len}."
        )
        raise RequestError(problem, param=param, code="context_length_exceeded")
