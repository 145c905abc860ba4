"""Checks a request against this engine, so that nothing the API let through can reach the kernels out of range."""

from itertools import chain
from math import prod

from baton_engine.cache_groups import MAX_CROSS_KEYS, Cross, blocks_to_hold, longest_sequence
from baton_engine.scheduling.plan import SchedulerConfig
from baton_engine.scheduling.pooling import EmbedCall
from baton_engine.scheduling.sequence import Sequence, count_cross_keys
from baton_shared.errors import RequestError
from baton_shared.links.tensors import detach
from baton_shared.messages.engine import (
    MAX_BAD_WORD_TOKENS,
    MAX_BAD_WORDS,
    MAX_LOGPROB_TOKEN_IDS,
    MAX_TOP_LOGPROBS,
    Embed,
    EngineInfo,
    Generate,
    Output,
    Sampling,
)
from baton_shared.messages.prompt import MediaUnit, Prompt
from baton_shared.prefix import BLOCK_SIZE

MAX_MEDIA_TOKEN_ID = 2**31 - 1
MAX_PROMPT_LOGPROBS = 1 << 21  # over a prompt's tokens, since they all travel in one message
ELEMENT_BYTES = {"uint8": 1, "int32": 4, "float32": 4}


def accept(
    request: Generate, info: EngineInfo, config: SchedulerConfig, frames: list[bytes], session: bytes
) -> Sequence | Output:
    """The sequence to run, or the last output of a resumed answer that has outgrown this engine's context."""
    prompt, sampling = request.prompt, request.sampling
    if info.pooled_size:
        raise RequestError("This engine's model does not generate text.", param="model")
    if not prompt.token_ids:
        raise RequestError("The prompt is empty.", param="prompt")
    # The placeholders of media may lie beyond the vocabulary.
    _check_ids("prompt", prompt.token_ids, MAX_MEDIA_TOKEN_ID if prompt.media else info.vocab_size)
    _check_ids("prompt", request.output_ids, info.vocab_size)
    _check_sampling(sampling, info.vocab_size)
    _check_logprobs(sampling, len(prompt.token_ids), info.max_logprobs)
    _check_media(prompt, frames)
    if config.has_bidirectional_pictures:
        _check_pictures_fit_a_step(prompt, config.max_step_tokens)
    if len(request.output_ids) >= max(1, sampling.max_tokens) or sampling.max_tokens < 0:
        raise RequestError("The request has no tokens left to generate.", param="max_tokens")

    context = _max_len_with_media(count_cross_keys(prompt.media), info.max_model_len, config)
    length = len(prompt.token_ids) + len(request.output_ids)
    if length + min(1, sampling.max_tokens) <= context:
        return Sequence(request, context, frames, session)
    if request.output_ids:
        return Output(request.id, len(request.output_ids), [], "length")
    raise RequestError(
        f"This model's maximum context length is {context} tokens, but the prompt has {length} tokens.",
        code="context_length_exceeded",
    )


def accept_call(request: Embed, info: EngineInfo, session: bytes) -> EmbedCall:
    if not info.pooled_size:
        raise RequestError("This engine's model neither embeds nor classifies.", param="model")
    if not request.inputs or not (request.dimensions is None or 0 < request.dimensions <= info.pooled_size):
        raise RequestError(f"A call needs an input, and 1 to {info.pooled_size} dimensions.", param="input")
    for each in request.inputs:
        if not 0 <= each.pooling_start < len(each.token_ids) <= info.max_model_len:
            raise RequestError(f"An input must have 1 to {info.max_model_len} tokens.", param="input")
        _check_ids("input", each.token_ids, info.vocab_size)
    return EmbedCall(request, session)


def _check_sampling(sampling: Sampling, vocab_size: int) -> None:
    _check_ids("logit_bias", list(sampling.logit_bias), vocab_size)
    _check_ids("allowed_token_ids", sampling.allowed_token_ids or [], vocab_size)
    _check_ids("logprob_token_ids", sampling.logprob_token_ids or [], vocab_size)
    _check_ids("stop_token_ids", sampling.stop_token_ids, MAX_MEDIA_TOKEN_ID)
    words = sampling.bad_words_token_ids
    if len(words) > MAX_BAD_WORDS or not all(0 < len(word) <= MAX_BAD_WORD_TOKENS for word in words):
        raise RequestError(
            f"bad_words may come to {MAX_BAD_WORDS} sequences of tokens, each of 1 to {MAX_BAD_WORD_TOKENS} tokens.",
            param="bad_words",
        )
    _check_ids("bad_words", list(chain(*words)), vocab_size)
    if thinking := sampling.thinking:
        _check_ids("thinking_token_budget", thinking.start_token_ids + thinking.end_token_ids, vocab_size)
        if not thinking.end_token_ids:
            raise RequestError("The model has no tokens that end its reasoning.", param="thinking_token_budget")


def _check_logprobs(sampling: Sampling, prompt_length: int, max_logprobs: int) -> None:
    # The API asks for MAX_TOP_LOGPROBS to detect a language, even where it holds clients to a lower --max-logprobs.
    max_top = max(max_logprobs, MAX_TOP_LOGPROBS)
    for field, count in (("logprobs", sampling.logprobs), ("prompt_logprobs", sampling.prompt_logprobs)):
        if not 0 <= (count or 0) <= max_top:
            raise RequestError(f"At most {max_logprobs} top logprobs can be given (--max-logprobs).", param=field)
    max_top_for_prompt = max(MAX_TOP_LOGPROBS, MAX_PROMPT_LOGPROBS // prompt_length)
    if (sampling.prompt_logprobs or 0) > max_top_for_prompt:
        raise RequestError(
            f"A prompt of {prompt_length} tokens can have at most {max_top_for_prompt} top logprobs for each token.",
            param="prompt_logprobs",
        )
    if len(sampling.logprob_token_ids or ()) > MAX_LOGPROB_TOKEN_IDS:
        raise RequestError(f"logprob_token_ids may hold {MAX_LOGPROB_TOKEN_IDS} ids.", param="logprob_token_ids")


def _max_len_with_media(cross_keys: int, max_model_len: int, config: SchedulerConfig) -> int:
    """Cross-attention keys take blocks of the pool, which may leave too few for a full context."""
    groups = config.cache_groups
    if cross_keys and Cross() not in groups:
        raise RequestError("The prompt's media needs cross-attention, which this model does not have.", param="prompt")
    context = longest_sequence(groups, config.num_blocks, max_model_len, cross_keys, config.max_chunk_tokens)
    if cross_keys > MAX_CROSS_KEYS or not context:
        free_blocks = config.num_blocks - blocks_to_hold(groups, 1)
        most = min(MAX_CROSS_KEYS, free_blocks // groups.count(Cross()) * BLOCK_SIZE)
        raise RequestError(f"The request's media has {cross_keys} cross-attention keys, and the KV pool takes {most}.")
    return context


def _check_media(prompt: Prompt, frames: list[bytes]) -> None:
    """What a unit's tensors and options must be, only the tower knows."""
    length, refs = len(prompt.token_ids), [ref for unit in prompt.media for ref in unit.tensors.values()]
    for ref in [*refs, *filter(None, [prompt.positions])]:
        size = ELEMENT_BYTES.get(ref.dtype, 0) * prod(max(0, side) for side in ref.shape)
        if not (size and 0 <= ref.frame < len(frames) and len(frames[ref.frame]) == size):
            raise RequestError("A tensor of the prompt does not match its type and shape.", param="prompt")
    if not all(_lies_within(unit, length) for unit in prompt.media):
        raise RequestError("The prompt's media does not match its tokens.", param="prompt")
    if prompt.positions:
        positions = detach(frames, prompt.positions)
        if positions.shape != (3, length) or not 0 <= positions.min() <= positions.max() < length:
            raise RequestError("The prompt's positions do not match its tokens.", param="prompt")


def _check_pictures_fit_a_step(prompt: Prompt, max_step_tokens: int) -> None:
    longest = max((stop - start for unit in prompt.media for start, stop in unit.spans), default=0)
    if longest > max_step_tokens:
        raise RequestError(
            f"This model reads a picture in one step, and one has {longest} tokens, but a step holds {max_step_tokens}."
            f" Start the server with --max-num-batched-tokens {longest} or more."
        )


def _lies_within(unit: MediaUnit, length: int) -> bool:
    if not unit.spans or min(unit.cross_keys, unit.padding_keys) < 0 or (unit.padding_keys and not unit.cross_keys):
        return False
    # Only cross-attention can reach into the answer, which a stop of -1 asks for.
    spans = [(start, length if stop < 0 and unit.cross_keys else stop) for start, stop in unit.spans]
    return all(0 <= start < stop <= length for start, stop in spans)


def _check_ids(field: str, ids: list[int], limit: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < limit:
        raise RequestError(f"{field} holds a token id outside the vocabulary of {limit}.", param=field)
