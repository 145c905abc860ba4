"""Reports load: the text of /metrics, and the header that a load balancer may ask for with any request."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TypeAlias

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton_api.access import Caller
from baton_api.generation.deployment import Deployment
from baton_api.server import Server
from baton_api.usage import KeyUsage
from baton_shared.lossy_output import dropped_lines
from baton_shared.messages.session import VERSION
from baton_shared.prefix import BLOCK_SIZE

Samples: TypeAlias = Sequence[tuple[dict[str, str], float]]  # each value with its labels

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


PROCESS = ProcessCollector(registry=None)


def render_metrics(server: Server, caller: Caller) -> bytes:
    return generate_latest(ServerCollector(server, caller))


def load_report(deployment: Deployment, wanted_format: str) -> dict[str, str]:
    """The header of ORCA, by which Envoy weighs its back ends, with vLLM's two figures. Other formats get none."""
    wanted_format = wanted_format.upper()
    if wanted_format not in ("TEXT", "JSON"):
        return {}
    engines = deployment.fleet.engines
    figures = {
        "kv_cache_usage_perc": fmean([engines.kv_usage(replica) for replica in engines.ready] or [0]),
        "num_requests_waiting": float(engines.num_waiting),
    }
    if wanted_format == "JSON":
        report = json.dumps({"named_metrics": figures})
    else:
        report = ", ".join(f"named_metrics.{name}={value}" for name, value in figures.items())
    return {"endpoint-load-metrics": f"{wanted_format} {report}"}


class ServerCollector(Collector):
    """Each deployment's request metrics, and what the workers and admission show at the moment of the scrape."""

    def __init__(self, server: Server, caller: Caller) -> None:
        self._server = server
        self._caller = caller

    def collect(self) -> Iterator[Metric]:
        """Prometheus takes each name once, so the deployments' samples are joined under it."""
        yield from PROCESS.collect()
        families: dict[str, Metric] = {}
        for family in self._labelled_families():
            if family.name in families:
                families[family.name].samples += family.samples
            else:
                families[family.name] = family
        yield from families.values()

    def _labelled_families(self) -> Iterator[Metric]:
        """A key with no right to all of them gets those of its own usage and its own models."""
        server, caller = self._server, self._caller
        usage, deployments = dict(server.admission.usage), server.deployments
        if not caller.sees_all_metrics:
            usage = {name: each for name, each in usage.items() if name == caller.name}
            deployments = [each for each in deployments if caller.may_use_any(each.names)]
        if server.default_deployment in deployments:
            yield from _with_model_name(server.default_deployment, _api_families(server))
        yield from _key_families(usage)
        for deployment in deployments:
            yield from deployment.metrics.registry.collect()
            yield from _with_model_name(deployment, _engine_families(deployment))
            yield from _with_model_name(deployment, _pool_families(deployment))


def _api_families(server: Server) -> Iterator[Metric]:
    admission, is_refused = server.admission, int(bool(server.access.keys_problem))
    yield _gauge("baton:keys_file_refused", "1 while an edit of --keys-file is not in effect.", [({}, is_refused)])
    yield _gauge("baton:build_info", "The version of this API replica.", [({"version": VERSION}, 1)])
    yield _counter("baton:dropped_log_lines", "Lines that this API replica could not write.", [({}, dropped_lines())])
    for budget in (admission.requests, admission.sequences, admission.bytes):
        yield _gauge(f"baton:admitted_{budget.unit}", f"Bounded by {budget.flag}.", [({}, budget.used)])


def _key_families(by_key: Mapping[str, KeyUsage]) -> Iterator[Metric]:
    """These have no `model_name`, since a key's usage is summed over all models."""
    for family, name, attribute, meaning in (
        (_counter, "prompt_tokens", "prompt_tokens", "Prompt tokens, by the key that sent them."),
        (_counter, "generation_tokens", "generated_tokens", "Generated tokens, by the key that asked for them."),
        (_gauge, "requests_in_flight", "in_flight", "Requests in flight, by key."),
    ):
        samples = [({"key": key}, getattr(usage, attribute)) for key, usage in by_key.items()]
        yield family(f"baton:key_{name}", meaning, samples)
    ended = [
        ({"key": key, "status": str(status)}, count)
        for key, usage in by_key.items()
        for status, count in usage.statuses.items()
    ]
    yield _counter("baton:key_requests", "Requests that have ended, by key and status.", ended)


def _engine_families(deployment: Deployment) -> Iterator[Metric]:
    engines = deployment.fleet.engines
    entries = [engines.describe(replica) for replica in engines.own_replicas]
    without_engine = [] if engines.ready else [({"engine": "none"}, engines.num_without_engine)]
    for family, table in ((_gauge, ENGINE_GAUGES), (_counter, ENGINE_COUNTERS)):
        for name, key, meaning in table:
            samples = [({"engine": entry["name"]}, entry[key]) for entry in entries]
            yield family(f"vllm:{name}", meaning, samples + without_engine if key == "waiting" else samples)
    waiting = [
        ({"engine": entry["name"], "reason": reason}, count)
        for entry in entries
        for reason, count in (("capacity", entry["waiting"]), ("deferred", 0))
    ]
    waiting += [(labels | {"reason": "deferred"}, count) for labels, count in without_engine]
    yield _gauge("vllm:num_requests_waiting_by_reason", "Sequences that wait, by what they wait for.", waiting)
    caches = [
        (
            {
                "engine": replica.name,
                "block_size": str(BLOCK_SIZE),
                "num_gpu_blocks": str(info.num_blocks),
                "kv_cache_size_tokens": str(info.kv_cache_tokens),
            },
            1,
        )
        for replica, info in engines.infos.items()
    ]
    yield _gauge("vllm:cache_config_info", "The size of each KV pool.", caches)
    adapters = {
        "running_lora_adapters": ",".join(deployment.metrics.adapter_users),
        "waiting_lora_adapters": "",
        "max_lora": str(deployment.adapters.max_loras),
    }
    yield _gauge("vllm:lora_requests_info", "Adapters in use, at this time.", [(adapters, time.time())])
    yield _counter("vllm:prompt_tokens", "Prompt tokens read.", [({}, engines.prompt_tokens)])
    yield _counter("vllm:generation_tokens", "Tokens generated.", [({}, engines.generated_tokens)])


def _pool_families(deployment: Deployment) -> Iterator[Metric]:
    for family, name, attribute, meaning in (
        (_counter, "worker_restarts", "restarts", "Workers that came back as a new process."),
        (_counter, "worker_losses", "losses", "Workers that died, stalled or were cut off."),
        (_counter, "resumes", "resumes", "Sequences and calls that were sent again after losing their worker."),
        (_gauge, "ready_replicas", "ready_count", "Workers that take work."),
    ):
        samples = [({"service": str(pool.service)}, getattr(pool, attribute)) for pool in deployment.fleet]
        yield family(f"baton:{name}", meaning, samples)
    workers = [
        ({"service": pool.service, "replica": replica.name, "version": replica.hello.version}, 1)
        for pool in deployment.fleet
        for replica in pool.replicas.values()
        if replica.hello and replica.state != "down"
    ]
    yield _gauge("baton:worker_info", "The version of each worker.", workers)
    yield _gauge("baton:model_ready", "Whether the model can answer at once.", [({}, deployment.is_ready)])
    if loadable := deployment.loadable:
        yield _counter("baton:model_loads", "Times that the model has been loaded on demand.", [({}, loadable.loads)])
        yield _gauge("baton:model_waiting_requests", "Requests that wait for its turn.", [({}, len(loadable.waiting))])


def _with_model_name(deployment: Deployment, families: Iterator[Metric]) -> Iterator[Metric]:
    for family in families:
        for sample in family.samples:
            sample.labels["model_name"] = deployment.base_model.name
        yield family


def _gauge(name: str, meaning: str, samples: Samples) -> Metric:
    family = GaugeMetricFamily(name, meaning)
    for labels, value in samples:
        family.add_sample(name, labels, value)
    return family


def _counter(name: str, meaning: str, samples: Samples) -> Metric:
    family = CounterMetricFamily(name, meaning)
    for labels, value in samples:
        family.add_sample(f"{name}_total", labels, value)
    return family
