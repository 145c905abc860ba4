"""What a caller gets back, with vLLM's attributes."""

from dataclasses import dataclass, field
from typing import TypeAlias

from baton.inputs import Json


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # the likeliest token has 1
    decoded_token: str | None


PositionLogprobs: TypeAlias = dict[int, Logprob]  # by token id; the actual token comes first


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: str | None = None  # stop, length or abort
    stop_reason: int | str | None = None  # the stop string or stop token, unless the model ended the answer itself

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None for a prompt of token ids
    outputs: list[CompletionOutput]
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[PositionLogprobs | None] | None = None  # The first token has none.
    num_cached_tokens: int = 0
    finished: bool = False
    metrics: None = None  # as in vLLM with its statistics off


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]


@dataclass(slots=True)
class ClassificationRequestOutput:
    outputs: ClassificationOutput


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class ScoringRequestOutput:
    outputs: ScoringOutput


def empty_output(request_id: str, body: Json) -> RequestOutput:
    prompt = body.get("prompt")
    choices = [CompletionOutput(index) for index in range(body.get("n", 1))]
    return RequestOutput(request_id, prompt if isinstance(prompt, str) else None, choices)


def add_update(output: RequestOutput, update: Json) -> None:
    """Take in one message of POST /baton/generate, which holds what is new since the one before it."""
    if prompt := update.get("prompt"):
        output.prompt = prompt.get("text", output.prompt)
        output.prompt_token_ids, output.num_cached_tokens = prompt["token_ids"], prompt["cached_tokens"]
        if "logprobs" in prompt:
            output.prompt_logprobs = [None, *map(_position, prompt["logprobs"])]
    for new in update["choices"]:
        choice = output.outputs[new["index"]]
        choice.text += new["text"]
        choice.token_ids += new["token_ids"]
        choice.finish_reason, choice.stop_reason = new.get("finish_reason"), new.get("stop_reason")
        if "logprobs" in new:
            choice.logprobs, total = choice.logprobs or [], choice.cumulative_logprob or 0.0
            for token_id, position in zip(new["token_ids"], map(_position, new["logprobs"]), strict=True):
                choice.logprobs.append(position)
                total += position[token_id].logprob
            choice.cumulative_logprob = total
    output.finished = all(choice.finished() for choice in output.outputs)


def _position(candidates: list[tuple[int, float | None, int | None, str | None]]) -> PositionLogprobs:
    return {
        token_id: Logprob(float("-inf") if logprob is None else logprob, rank, text)
        for token_id, logprob, rank, text in candidates
    }
