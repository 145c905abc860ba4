"""Joins token ids, their text from detok and their logprobs into `Token` events."""

from collections.abc import Sequence

from baton_api.generation.events import Candidate, Token, TokenLogprobs
from baton_api.replicas.detok import DetokPool
from baton_shared.messages.detok import Job, TextDelta, TextOptions
from baton_shared.messages.engine import Logprobs

MAX_JOB_TOKENS = 256  # keeps each detok job and each write short, however far behind the reader is


async def detokenize(
    detok: DetokPool, token_ids: list[int], logprobs: Sequence[Logprobs | None] | None = None, choice: int = 0
) -> list[Token]:
    """The text of tokens that are all known already, special ones included."""
    options = TextOptions(skip_special_tokens=False, return_token_bytes=logprobs is not None)
    tokens: list[Token] = []
    state = b""
    for first in range(0, len(token_ids), MAX_JOB_TOKENS):
        last = first + MAX_JOB_TOKENS
        scored = logprobs[first:last] if logprobs else None
        top_ids = [each.top_ids if each else [] for each in scored or ()]
        job = Job(options, token_ids[first:last], state, final=last >= len(token_ids), top_ids=top_ids)
        result = await detok.run(job)
        state = result.state
        tokens += to_tokens(choice, job.token_ids, result.deltas, scored)
    return tokens


def to_tokens(
    choice: int, token_ids: list[int], deltas: list[TextDelta], logprobs: Sequence[Logprobs | None] | None
) -> list[Token]:
    """The deltas end early at a stop string, and so do the tokens."""
    if logprobs is None:
        return [
            Token(choice, token_id, delta.text, None, delta.reasoning, delta.calls)
            for token_id, delta in zip(token_ids, deltas, strict=False)
        ]
    return [
        Token(choice, token_id, delta.text, _token_logprobs(token_id, delta, scored), delta.reasoning, delta.calls)
        for token_id, delta, scored in zip(token_ids, deltas, logprobs, strict=False)
    ]


def _token_logprobs(token_id: int, delta: TextDelta, logprobs: Logprobs | None) -> TokenLogprobs:
    chosen, *others = delta.token_bytes
    if logprobs is None:
        return TokenLogprobs(Candidate(token_id, chosen.utf8, chosen.special, None, None), [])
    ranked = enumerate(zip(logprobs.top_ids, others, logprobs.top_logprobs, strict=True), 1)
    top = [Candidate(top_id, raw.utf8, raw.special, logprob, rank) for rank, (top_id, raw, logprob) in ranked]
    return TokenLogprobs(Candidate(token_id, chosen.utf8, chosen.special, logprobs.logprob, logprobs.rank), top)
