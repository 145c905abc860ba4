"""What the API tells its operator unasked: that it is ready, and how busy it is."""

import asyncio
import json
import logging
import shlex
import time
from contextlib import suppress
from typing import Any, NoReturn

from baton_api.generation.deployment import Deployment, ServedModel
from baton_api.server import Server
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, TextPart, Turn

log = logging.getLogger(__name__)

STATS_SECONDS = 10.0
STATS_LINE = (
    "%(prompt_tokens_per_second).1f prompt tokens/s, %(generated_tokens_per_second).1f generated tokens/s;"
    " %(running)d running, %(waiting)d waiting; KV cache %(kv_cache_percent).1f%% full,"
    " prefix hit rate %(prefix_hit_percent).1f%%"
)


async def print_ready_line(server: Server, url: str) -> None:
    command = shlex.join(["curl", *await _first_request(server.default_deployment.base_model, url)])
    if server.access.needs_key:
        command += ' -H "Authorization: Bearer $BATON_API_KEY"'
    # A script may have stopped reading at the first such line, and a restarted API must serve all the same.
    with suppress(BrokenPipeError):
        print(f"Baton is ready at {url}. Try:\n  {command}", flush=True)


async def _first_request(model: ServedModel, url: str) -> list[str]:
    """curl's arguments for a request that this model can answer."""
    body: dict[str, Any] = {"model": model.name, "max_tokens": 64}
    try:
        await model.tokenize(Chat([Turn("user", [TextPart("Hello!")])]))
    except RequestError as error:  # A base model has no chat template.
        if error.code == "transcription_only":
            return [f"{url}/v1/audio/transcriptions", "-F", "file=@speech.wav"]
        path, body["prompt"] = "/v1/completions", "Once upon a time"
    else:
        path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": "Hello!"}]
    return [url + path, "-H", "Content-Type: application/json", "-d", json.dumps(body)]


async def log_stats(deployment: Deployment) -> NoReturn:
    """One line for each period in which there was work."""
    engines = deployment.fleet.engines
    while True:
        since, prompt_tokens, generated_tokens = time.monotonic(), engines.prompt_tokens, engines.generated_tokens
        await asyncio.sleep(STATS_SECONDS)
        seconds, loads = time.monotonic() - since, engines.loads.values()
        blocks = sum(info.num_blocks for info in engines.infos.values())
        queries = sum(load.prefix_queries for load in loads)
        fields = {
            "prompt_tokens_per_second": (engines.prompt_tokens - prompt_tokens) / seconds,
            "generated_tokens_per_second": (engines.generated_tokens - generated_tokens) / seconds,
            "running": sum(load.running for load in loads),
            "waiting": sum(load.waiting for load in loads),
        }
        if any(fields.values()):
            fields["kv_cache_percent"] = 100 * sum(load.used_blocks for load in loads) / max(1, blocks)
            fields["prefix_hit_percent"] = 100 * sum(load.prefix_hits for load in loads) / max(1, queries)
            log.info(STATS_LINE, fields, extra={"fields": fields})
