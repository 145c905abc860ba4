"""The routes for operators, probes, scrapers and hosting platforms."""

import os
import socket

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from baton_api.access import Level
from baton_api.dialects.openai import chat, completions
from baton_api.dialects.openai.errors import error_response
from baton_api.generation.deployment import Deployment
from baton_api.http.exchange import Dialect, Exchange, Json, Route, json_response
from baton_api.scrape import render_metrics
from baton_shared.messages.session import VERSION


async def live(exchange: Exchange) -> web.Response:
    """200 for as long as the process runs."""
    return json_response({"status": "live"})


async def health(exchange: Exchange) -> web.Response:
    """200 only when a request can be served."""
    state = exchange.server.state
    if state == "ready":
        return json_response({"status": state})
    missing = [service for deployment in exchange.server.deployments for service in deployment.fleet.missing]
    return json_response({"status": state, "waiting_for": list(dict.fromkeys(missing))}, 503)


async def status(exchange: Exchange) -> web.Response:
    """The state and load of this API replica, of each model, and of every worker that it knows."""
    server = exchange.server
    fleets = [deployment.fleet for deployment in server.deployments]
    first_tokens = [deployment.metrics.first_token_totals() for deployment in server.deployments]
    own = {
        "service": "api",
        "state": server.state,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "version": VERSION,
        "pending": server.admission.requests.used,
        "sequences": server.admission.sequences.used,
        "held_bytes": server.admission.bytes.used,
        "prompt_tokens": sum(fleet.engines.prompt_tokens for fleet in fleets),
        "generated_tokens": sum(fleet.engines.generated_tokens for fleet in fleets),
        "resumes": sum(pool.resumes for fleet in fleets for pool in fleet),
        **{name: sum(each[name] for each in first_tokens) for name in first_tokens[0]},
    }
    if server.access.keys_problem and exchange.is_admin:
        own["problem"] = f"The last good keys are still in use. {server.access.keys_problem}"
    visible = [deployment for deployment in server.deployments if exchange.may_use(deployment.base_model)]
    workers = [
        pool.describe(replica) | {"model": deployment.names[0]}
        for deployment in visible
        for pool in deployment.fleet
        for replica in pool.own_replicas
    ]
    models = list(map(_model_status, visible))
    for name, problem in server.catalog.problems.items():
        if exchange.ticket.caller.may_use_any([name]):
            unknown = {"task": None, "waiting": 0, "loads": 0}
            models.append({"name": name, "names": [name], "state": "failed", "problem": problem} | unknown)
    return json_response({"model": server.catalog.default_name, "models": models, "replicas": [own, *workers]})


def _model_status(deployment: Deployment) -> Json:
    loadable = deployment.loadable
    return {
        "name": deployment.names[0],
        "names": deployment.names,
        "task": deployment.task,
        "state": deployment.state,
        "problem": loadable.problem if loadable else None,
        "waiting": len(loadable.waiting) if loadable else 0,
        "loads": loadable.loads if loadable else 0,
    }


async def version(exchange: Exchange) -> web.Response:
    """Baton's version."""
    return json_response({"version": VERSION})


async def load(exchange: Exchange) -> web.Response:
    """How many requests this API replica has in flight."""
    return json_response({"server_load": exchange.server.admission.requests.used})


async def metrics(exchange: Exchange) -> web.Response:
    """Figures in Prometheus's text format."""
    text = render_metrics(exchange.server, exchange.ticket.caller)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


DIALECT = Dialect(
    [
        Route("GET", "/live", live, level=Level.PUBLIC, is_polled=True),
        Route("GET", "/health", health, level=Level.PUBLIC, is_polled=True),
        Route("GET", "/status", status, is_polled=True),
        Route("GET", "/metrics", metrics, is_polled=True),
        Route("GET", "/version", version),
        Route("GET", "/load", load, is_polled=True),
        # SageMaker's two routes. What /invocations does depends on its body, and TGI's dialect adds a third form.
        Route("GET", "/ping", health, is_polled=True),
        Route("POST", "/ping", health, is_polled=True),
        Route("POST", "/invocations", completions.create, completions.CompletionBody),
        Route("POST", "/invocations", chat.create, chat.ChatBody, if_body_has="messages"),
    ],
    error_response,
)
