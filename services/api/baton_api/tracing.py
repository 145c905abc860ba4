"""Exports a span for each request and for each of its stages. Only this file needs the `tracing` extra.

The spans are written once a request has ended, from its stats, so tracing adds nothing to a token's path.
"""

import os
import time
from collections.abc import Iterator
from itertools import accumulate
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton_api.generation.stats import RequestStats
from baton_api.http.exchange import Exchange
from baton_shared.errors import StartupError

HTTP_PORT, HTTP_PATH = 4318, "/v1/traces"
EXPORT_SECONDS = 2  # so that a collector that is down cannot hold up the server's exit for long


class Tracer:
    def __init__(self, endpoint: str, service_name: str) -> None:
        # The provider sends its last spans when the process exits.
        provider = TracerProvider(resource=Resource.create({"service.name": service_name}))
        provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = provider.get_tracer("baton")

    def __call__(self, exchange: Exchange) -> None:
        """No span holds a prompt, an answer or an error's message."""
        http, now = exchange.http, time.monotonic()
        clock_offset = time.time_ns() - int(now * 1e9)

        def epoch(moment: float) -> int:
            return clock_offset + int(moment * 1e9)

        headers = {name: http.headers[name] for name in ("traceparent", "tracestate") if name in http.headers}
        span = self._tracer.start_span(
            f"{http.method} {http.path}",
            TraceContextTextMapPropagator().extract(headers, Context()),
            SpanKind.SERVER,
            {"http.request.method": http.method, "http.route": http.path, "gen_ai.request.id": exchange.id},
            start_time=epoch(exchange.arrived_at),
        )
        if exchange.failure:
            span.set_attribute("error.type", str(exchange.failure.status))
            if exchange.failure.status >= 500:
                span.set_status(StatusCode.ERROR)
        if (stats := exchange.stats) and span.is_recording():
            span.set_attributes(_attributes(stats))
            for stage, start, end in _stages(stats, exchange.arrived_at, now):
                self._tracer.start_span(stage, set_span_in_context(span), start_time=epoch(start)).end(epoch(end))
        span.end(epoch(now))


def _attributes(stats: RequestStats) -> dict[str, int | list[str]]:
    return {
        "gen_ai.usage.input_tokens": stats.usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": stats.usage.cached_tokens,
        "gen_ai.usage.output_tokens": stats.usage.completion_tokens,
        "gen_ai.response.finish_reasons": [choice.end.reason if choice.end else "abort" for choice in stats.choices],
        "baton.resumes": sum(choice.sequence.resumes for choice in stats.choices),
    }


def _stages(stats: RequestStats, arrived_at: float, ended_at: float) -> Iterator[tuple[str, float, float]]:
    """(name, start, end) for those that the request reached."""
    seconds, sequences = stats.stages, [choice.sequence for choice in stats.choices]
    prepared = sequences[0].created_at if sequences else ended_at
    yield "preprocess", max(arrived_at, prepared - seconds.preprocess), prepared
    lengths = (seconds.queue, seconds.prefill, seconds.decode)
    scheduled, first_token, last_token = (min(prepared + total, ended_at) for total in accumulate(lengths))
    if sequences:
        yield "queue", prepared, scheduled
    if any(sequence.started for sequence in sequences):
        yield "prefill", scheduled, first_token
        yield "decode", first_token, last_token
        yield "detok", first_token, ended_at  # Text is made and sent while tokens are still drawn.


def _exporter(endpoint: str) -> SpanExporter:
    """gRPC, as for vLLM and TGI, unless the standard variables or the address say HTTP."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        looks_like_http = url.port == HTTP_PORT or url.path.endswith(HTTP_PATH)
        if url.scheme not in ("http", "https", "grpc") or not url.hostname:
            raise ValueError
    except ValueError:
        raise StartupError("--otlp-traces-endpoint must be a URL, such as http://collector:4317.") from None
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol.startswith("http") if protocol else looks_like_http:
        return HttpExporter(url._replace(path=url.path.rstrip("/") or HTTP_PATH).geturl(), timeout=EXPORT_SECONDS)
    return GrpcExporter(url.netloc, insecure=url.scheme != "https", timeout=EXPORT_SECONDS)
