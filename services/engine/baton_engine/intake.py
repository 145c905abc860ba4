"""Checks a request against this engine, so that nothing the API let through can reach the kernels out of range."""

from math import prod

from baton_engine.scheduling.sequence import MAX_CROSS_KEYS, Sequence, blocks_for, count_cross_keys
from baton_shared.errors import RequestError
from baton_shared.links.tensors import detach
from baton_shared.messages.engine import MAX_TOP_LOGPROBS, EngineInfo, Generate
from baton_shared.messages.prompt import MediaUnit, Prompt
from baton_shared.prefix import BLOCK_SIZE

MAX_MEDIA_TOKEN_ID = 2**31 - 1
ELEMENT_BYTES = {"uint8": 1, "int32": 4, "float32": 4}


def accept(request: Generate, info: EngineInfo, frames: list[bytes], session: bytes) -> Sequence:
    prompt, sampling = request.prompt, request.sampling
    if not prompt.token_ids:
        raise RequestError("The prompt is empty.", param="prompt")
    # The placeholders of media may lie beyond the vocabulary.
    _check_ids("prompt", prompt.token_ids, MAX_MEDIA_TOKEN_ID if prompt.media else info.vocab_size)
    _check_ids("prompt", request.output_ids, info.vocab_size)
    _check_ids("logit_bias", list(sampling.logit_bias), info.vocab_size)
    _check_ids("allowed_token_ids", sampling.allowed_token_ids or [], info.vocab_size)
    _check_ids("stop_token_ids", sampling.stop_token_ids, MAX_MEDIA_TOKEN_ID)
    if not all(0 <= (top or 0) <= MAX_TOP_LOGPROBS for top in (sampling.logprobs, sampling.prompt_logprobs)):
        raise RequestError(f"At most {MAX_TOP_LOGPROBS} top logprobs can be given.", param="logprobs")
    _check_media(prompt, frames)
    if len(request.output_ids) >= max(1, sampling.max_tokens) or sampling.max_tokens < 0:
        raise RequestError("The request has no tokens left to generate.", param="max_tokens")

    cross_keys = count_cross_keys(prompt.media)
    context = min(info.max_model_len, (info.num_blocks - blocks_for(cross_keys)) * BLOCK_SIZE)
    if cross_keys > MAX_CROSS_KEYS or context <= 0:
        most = min(MAX_CROSS_KEYS, (info.num_blocks - 1) * BLOCK_SIZE)
        raise RequestError(f"The request's media takes {cross_keys} tokens of the KV pool, and {most} is the most.")
    length = len(prompt.token_ids) + len(request.output_ids)
    if length + bool(sampling.max_tokens) > context:
        raise RequestError(
            f"This model's maximum context length is {context} tokens, but the prompt has {length} tokens.",
            code="context_length_exceeded",
        )
    return Sequence(request, context, frames, session)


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


def _lies_within(unit: MediaUnit, length: int) -> bool:
    if not unit.spans or min(unit.cross_keys, unit.padding_keys) < 0 or (unit.padding_keys and not unit.cross_keys):
        return False
    return all(0 <= start < (length if stop < 0 and unit.cross_keys else stop) <= length for start, stop in unit.spans)


def _check_ids(field: str, ids: list[int], limit: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < limit:
        raise RequestError(f"{field} holds a token id outside the vocabulary of {limit}.", param=field)
