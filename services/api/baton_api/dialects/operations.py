"""The routes for operators, probes and scrapers."""

import os
import socket

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from baton_api.dialects.openai.errors import error_response
from baton_api.http.exchange import Dialect, Exchange, Route, json_response


async def live(exchange: Exchange) -> web.Response:
    """200 for as long as the process runs."""
    return json_response({"status": "live"})


async def health(exchange: Exchange) -> web.Response:
    """200 only when a request can be served."""
    state = exchange.core.state
    if state == "ready":
        return json_response({"status": state})
    return json_response({"status": state, "waiting_for": exchange.core.fleet.missing}, 503)


async def status(exchange: Exchange) -> web.Response:
    """The state and load of this API replica, and of every worker that it knows."""
    core = exchange.core
    own = {
        "service": "api",
        "state": core.state,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "pending": core.admission.requests.used,
        "sequences": core.admission.sequences.used,
        "held_bytes": core.admission.bytes.used,
        "prompt_tokens": core.fleet.engines.prompt_tokens,
        "generated_tokens": core.fleet.engines.generated_tokens,
        "resumes": sum(pool.resumes for pool in core.fleet),
        **core.metrics.first_token_totals(),
    }
    workers = [pool.describe(replica) for pool in core.fleet for replica in pool.replicas.values()]
    return json_response({"model": core.names[0], "replicas": [own, *workers]})


async def metrics(exchange: Exchange) -> web.Response:
    """Figures in Prometheus's text format."""
    return web.Response(body=exchange.core.metrics.render(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


DIALECT = Dialect(
    [
        Route("GET", "/live", live),
        Route("GET", "/health", health),
        Route("GET", "/status", status),
        Route("GET", "/metrics", metrics),
    ],
    error_response,
)
