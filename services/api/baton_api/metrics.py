"""The figures at /metrics: under vLLM's names where it has one, so that its dashboards and autoscalers work."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton_api.generation.admission import Admission
from baton_api.generation.request import ServedModel
from baton_api.replicas.fleet import Fleet
from baton_shared.prefix import BLOCK_SIZE

Samples: TypeAlias = Sequence[tuple[dict[str, str], float]]  # each with its labels

SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

# (name, the field of an engine's /status entry, meaning). The gpu_* names are vLLM's older ones, which routers read.
ENGINE_GAUGES = [
    ("num_requests_running", "running", "Sequences that are running."),
    ("num_requests_waiting", "waiting", "Sequences that wait for room."),
    ("kv_cache_usage_perc", "kv_cache_usage", "The share of the KV pool in use, from 0 to 1."),
    ("gpu_cache_usage_perc", "kv_cache_usage", "The same as kv_cache_usage_perc."),
]
ENGINE_COUNTERS = [
    ("num_preemptions", "preemptions", "Sequences that gave up their KV for lack of room."),
    ("prefix_cache_queries", "prefix_queries", "Prompt tokens looked up in the prefix cache."),
    ("prefix_cache_hits", "prefix_hits", "Prompt tokens found in the prefix cache."),
    ("gpu_prefix_cache_queries", "prefix_queries", "The same as prefix_cache_queries."),
    ("gpu_prefix_cache_hits", "prefix_hits", "The same as prefix_cache_hits."),
    ("spec_decode_num_draft_tokens", "draft_tokens", "Tokens guessed by speculation."),
    ("spec_decode_num_accepted_tokens", "accepted_tokens", "Guessed tokens that were right."),
]


class Metrics(Collector):
    """Requests are observed as they end. All else is read from the pools at each scrape."""

    def __init__(self, model_name: str, fleet: Fleet, admission: Admission, max_loras: int) -> None:
        self._model_name = model_name
        self._fleet = fleet
        self._admission = admission
        self._max_loras = max_loras
        self._adapter_users: dict[str, int] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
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
        self.request_n = counts("vllm:request_params_n", "A request's n.")
        self.request_max_tokens = counts("vllm:request_params_max_tokens", "A request's max_tokens.")
        self._finished = self._counter("vllm:request_success", "Sequences that have ended.", "finished_reason")
        self._errors = self._counter("baton:request_errors", "Requests that were refused or failed.", "status")
        for reason in ("stop", "length", "abort", "error"):
            self._finished.labels(model_name, reason)

    def count_running(self, model: ServedModel, change: int) -> None:
        if model.adapter and (users := self._adapter_users.pop(model.name, 0) + change):
            self._adapter_users[model.name] = users

    def count_finished(self, reason: str) -> None:
        self._finished.labels(self._model_name, reason).inc()

    def count_error(self, status: int) -> None:
        self._errors.labels(self._model_name, status).inc()

    def first_token_totals(self) -> dict[str, float]:
        """How many requests have had their first token, and how long they all waited for it."""
        (histogram,) = self.time_to_first_token.collect()
        totals = {sample.name.removeprefix(histogram.name): sample.value for sample in histogram.samples}
        return {"first_tokens": int(totals["_count"]), "first_token_seconds": totals["_sum"]}

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        gauge, counter, family = GaugeMetricFamily, CounterMetricFamily, self._family
        engines, admission = self._fleet.engines, self._admission
        entries = [engines.describe(replica) for replica in engines.replicas.values()]
        for kind, table in ((gauge, ENGINE_GAUGES), (counter, ENGINE_COUNTERS)):
            for name, key, meaning in table:
                yield family(kind, f"vllm:{name}", meaning, [({"engine": e["name"]}, e[key]) for e in entries])
        pools = [
            ({"engine": replica.name, "block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(info.num_blocks)}, 1)
            for replica, info in engines.infos.items()
        ]
        yield family(gauge, "vllm:cache_config_info", "The size of each KV pool.", pools)
        adapters = {"running_lora_adapters": ",".join(self._adapter_users), "waiting_lora_adapters": ""}
        adapters["max_lora"] = str(self._max_loras)
        yield family(gauge, "vllm:lora_requests_info", "Adapters in use, at this time.", [(adapters, time.time())])
        yield family(counter, "vllm:prompt_tokens", "Prompt tokens read.", [({}, engines.prompt_tokens)])
        yield family(counter, "vllm:generation_tokens", "Tokens generated.", [({}, engines.generated_tokens)])
        for budget in (admission.requests, admission.sequences, admission.bytes):
            yield family(gauge, f"baton:admitted_{budget.unit}", f"Bounded by {budget.flag}.", [({}, budget.used)])
        for kind, name, key, meaning in (
            (counter, "worker_restarts", "restarts", "Workers that came back as a new process."),
            (counter, "worker_losses", "losses", "Workers that died, stalled or were cut off."),
            (counter, "resumes", "resumes", "Sequences and calls that were sent again after losing their worker."),
            (gauge, "ready_replicas", "ready_count", "Workers that take work."),
        ):
            samples = [({"service": str(pool.service)}, getattr(pool, key)) for pool in self._fleet]
            yield family(kind, f"baton:{name}", meaning, samples)

    def _family(
        self, kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, samples: Samples
    ) -> Metric:
        family = kind(name, meaning, labels=["model_name", *(samples[0][0] if samples else ())])
        for labels, value in samples:
            family.add_metric([self._model_name, *labels.values()], value)
        return family

    def _counter(self, name: str, meaning: str, label: str) -> Counter:
        return Counter(name, meaning, ["model_name", label], registry=self._registry)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return self._counts(f"{name}_seconds", meaning, SECONDS)

    def _counts(self, name: str, meaning: str, buckets: Sequence[float] = COUNTS) -> Histogram:
        histogram = Histogram(name, meaning, ["model_name"], buckets=buckets, registry=self._registry)
        return histogram.labels(self._model_name)
