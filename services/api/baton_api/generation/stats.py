"""What one generation used and where its time went: for its response, the metrics and its request's log line."""

import time
from dataclasses import asdict, dataclass

from baton_api.generation.choice import Choice
from baton_api.generation.request import Request
from baton_api.metrics import RequestMetrics
from baton_api.request_log import RequestRecord


@dataclass(frozen=True)
class Usage:
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class StageSeconds:
    """The engine's stages run from the first choice's first token to the last choice's last.

    The queue includes any wait for an engine to be ready, and the time on one that died before the first token.
    """

    preprocess: float
    queue: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0


class RequestStats:
    def __init__(self, request: Request) -> None:
        self.choices: list[Choice] = []
        self.preprocess_seconds = 0.0
        self.first_engine_seconds = 0.0  # spent waiting for the server's first engine, which preprocess needs
        self._request = request
        self._arrived_at = time.monotonic()

    @property
    def usage(self) -> Usage:
        one_for_each_prompt = [choice.sequence for choice in self.choices[:: self._request.n]]
        return Usage(
            prompt_tokens=sum(len(sequence.processed.prompt.token_ids) for sequence in one_for_each_prompt),
            cached_tokens=sum(sequence.started.cached_tokens for sequence in one_for_each_prompt if sequence.started),
            completion_tokens=sum(choice.num_tokens for choice in self.choices),
        )

    @property
    def stages(self) -> StageSeconds:
        sequences = [choice.sequence for choice in self.choices]
        first = min((each for each in sequences if each.started), key=lambda each: each.first_token_at, default=None)
        if first is None or first.started is None:
            return StageSeconds(
                self.preprocess_seconds, time.monotonic() - sequences[0].created_at if sequences else 0.0
            )
        queue = first.submitted_at - first.created_at + first.started.queue_seconds
        prefill = max(0.0, first.first_token_at - first.created_at - queue)
        decode = max(each.last_token_at for each in sequences) - first.first_token_at
        return StageSeconds(self.preprocess_seconds, queue, prefill, decode)

    def count_first_token(self, metrics: RequestMetrics) -> None:
        """Recorded when the token comes: in `close`, the metric would lag by a whole answer."""
        first = min(choice.sequence.first_token_at for choice in self.choices if choice.sequence.started)
        metrics.time_to_first_token.observe(first - self._arrived_at)

    def close(self, outcome: str, metrics: RequestMetrics, record: RequestRecord) -> None:
        """`outcome` is "done", "abort" or "error"."""
        usage, stages = self.usage, self.stages
        self._count(outcome, usage, stages, metrics)
        record.cached_tokens += usage.cached_tokens
        record.completion_tokens += usage.completion_tokens
        record.finish_reasons.update(choice.end.reason for choice in self.choices if choice.end)
        record.resumes += sum(choice.sequence.resumes for choice in self.choices)
        no_engine = max((choice.sequence.no_engine_seconds for choice in self.choices), default=0.0)
        for stage, seconds in (asdict(stages) | {"no_engine": self.first_engine_seconds + no_engine}).items():
            record.add_seconds(stage, seconds)

    def _count(self, outcome: str, usage: Usage, stages: StageSeconds, metrics: RequestMetrics) -> None:
        for choice in self.choices:
            metrics.count_finished(choice.end.reason if choice.end else outcome)
        if outcome != "done":
            return
        longest = max(choice.num_tokens for choice in self.choices)
        metrics.e2e_latency.observe(time.monotonic() - self._arrived_at)
        metrics.preprocess_time.observe(stages.preprocess)
        metrics.queue_time.observe(stages.queue)
        metrics.prefill_time.observe(stages.prefill)
        metrics.decode_time.observe(stages.decode)
        metrics.inference_time.observe(stages.prefill + stages.decode)
        metrics.request_prompt_tokens.observe(usage.prompt_tokens)
        metrics.request_generation_tokens.observe(usage.completion_tokens)
        metrics.request_longest_choice.observe(longest)
        metrics.request_n.observe(self._request.n)
        metrics.request_max_tokens.observe(self.choices[0].sequence.sampling.max_tokens)
        if longest > 1:
            metrics.time_per_output_token.observe(stages.decode / (longest - 1))
