"""What is counted as requests run, under vLLM's names where it has one, so that its dashboards work."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class RequestMetrics:
    """One model's. `scrape.py` adds the figures that are read from the workers."""

    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self.adapter_users: dict[str, int] = {}  # how many requests in flight use each adapter
        self._model_name = model_name
        seconds, counts = self._seconds, self._counts
        self.time_to_first_token = seconds("vllm:time_to_first_token", "From arrival to the first token.")
        self.inter_token_latency = seconds("vllm:inter_token_latency", "Between a sequence's outputs.")
        self.time_per_output_token = seconds("vllm:request_time_per_output_token", "A request's mean gap.")
        self.e2e_latency = seconds("vllm:e2e_request_latency", "From arrival to the last token.")
        self.preprocess_time = seconds("baton:request_preprocess_time", "Templates, tokenizing and media.")
        self.queue_time = seconds("vllm:request_queue_time", "In an engine's queue.")
        self.prefill_time = seconds("vllm:request_prefill_time", "Reading the prompt.")
        self.decode_time = seconds("vllm:request_decode_time", "From the first token to the last.")
        self.inference_time = seconds("vllm:request_inference_time", "Prefill and decode.")
        self.request_prompt_tokens = counts("vllm:request_prompt_tokens", "A request's prompt tokens.")
        self.request_generation_tokens = counts("vllm:request_generation_tokens", "A request's generated tokens.")
        self.request_longest_choice = counts("vllm:request_max_num_generation_tokens", "Its longest choice's tokens.")
        self.iteration_tokens = counts("vllm:iteration_tokens_total", "A step's tokens, with the prompts that it ends.")
        self.request_n = counts("vllm:request_params_n", "A request's n.")
        self.request_max_tokens = counts("vllm:request_params_max_tokens", "A request's max_tokens.")
        self._finished = self._counter("vllm:request_success", "Sequences that have ended.", "finished_reason")
        self._errors = self._counter("baton:request_errors", "Requests that were refused or failed.", "status")
        for reason in ("stop", "length", "abort", "error"):
            self._finished.labels(model_name, reason)

    def count_adapter_users(self, name: str, change: int) -> None:
        if users := self.adapter_users.pop(name, 0) + change:
            self.adapter_users[name] = users

    def count_finished(self, reason: str) -> None:
        self._finished.labels(self._model_name, reason).inc()

    def count_error(self, status: int) -> None:
        self._errors.labels(self._model_name, status).inc()

    def first_token_totals(self) -> dict[str, float]:
        """How many requests have had their first token, and how long they all waited for it."""
        (histogram,) = self.time_to_first_token.collect()
        totals = {sample.name.removeprefix(histogram.name): sample.value for sample in histogram.samples}
        return {"first_tokens": int(totals["_count"]), "first_token_seconds": totals["_sum"]}

    def _counter(self, name: str, meaning: str, label: str) -> Counter:
        return Counter(name, meaning, ["model_name", label], registry=self.registry)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return self._counts(f"{name}_seconds", meaning, SECONDS)

    def _counts(self, name: str, meaning: str, buckets: Sequence[float] = COUNTS) -> Histogram:
        histogram = Histogram(name, meaning, ["model_name"], buckets=buckets, registry=self.registry)
        return histogram.labels(self._model_name)
