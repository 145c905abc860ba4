"""The three shapes in which OpenAI's and vLLM's clients read log-probabilities."""

from collections.abc import Iterable
from typing import Any

from baton_api.generation.events import Candidate, Token

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(tokens: Iterable[Token], as_ids: bool) -> dict[str, Any]:
    def entry(candidate: Candidate) -> dict[str, Any]:
        return {"token": _name(candidate, as_ids), "logprob": finite_logprob(candidate), "bytes": list(candidate.utf8)}

    positions = (token.logprobs for token in tokens if token.logprobs)
    return {"content": [entry(each.chosen) | {"top_logprobs": list(map(entry, each.top))} for each in positions]}


def completion_logprobs(tokens: Iterable[Token], offset: int, as_ids: bool) -> dict[str, Any]:
    """`offset` is where the first token's text starts in the choice's; it is negative for a BOS that was added."""
    columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token in tokens:
        assert token.logprobs
        chosen = token.logprobs.chosen
        top = {_name(chosen, as_ids): finite_logprob(chosen)}  # The actual token comes first, as in vLLM.
        for candidate in token.logprobs.top:
            name, logprob = _name(candidate, as_ids), finite_logprob(candidate)
            top[name] = max(top.get(name, logprob) or 0.0, logprob or 0.0)  # Two tokens may read alike.
        columns["tokens"].append(_name(chosen, as_ids))
        columns["token_logprobs"].append(finite_logprob(chosen))
        columns["top_logprobs"].append(None if chosen.logprob is None else top)
        columns["text_offset"].append(max(0, offset))
        offset += len(token.text)
    return columns


def prompt_logprobs(tokens: list[Token]) -> list[dict[int, Any] | None]:
    """vLLM's own shape: for each position, the prompt's token and the best ones, by id."""

    def entry(candidate: Candidate) -> dict[str, Any]:
        return {"logprob": finite_logprob(candidate), "rank": candidate.rank, "decoded_token": _name(candidate, False)}

    positions = (token.logprobs for token in tokens[1:] if token.logprobs)
    return [None, *({candidate.id: entry(candidate) for candidate in (each.chosen, *each.top)} for each in positions)]


def _name(candidate: Candidate, as_ids: bool) -> str:
    if as_ids:
        return f"token_id:{candidate.id}"
    try:
        return candidate.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.utf8)


def finite_logprob(candidate: Candidate) -> float | None:
    return None if candidate.logprob is None else max(LOWEST_LOGPROB, candidate.logprob)
