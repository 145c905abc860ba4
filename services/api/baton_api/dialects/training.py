"""The routes that reinforcement-learning trainers call on vLLM: TRL's, and prime-rl's for weights in a folder."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from aiohttp import web
from msgspec import Meta, Struct, field

from baton_api.access import Level
from baton_api.dialects.fields import GenerationBody
from baton_api.dialects.openai.errors import error_response
from baton_api.dialects.openai.logprobs import chat_logprobs, prompt_logprobs
from baton_api.generation.deployment import Deployment
from baton_api.generation.events import Answer
from baton_api.generation.pooling import wrong_task
from baton_api.generation.request import TokenId, TopCount
from baton_api.http.exchange import Dialect, Exchange, Json, Route, json_response
from baton_api.replicas.gate import PauseMode
from baton_api.validation import convert
from baton_shared.errors import RequestError

Query = TypeVar("Query")

DEFAULT_MAX_TOKENS = 16
NO_NCCL = (
    "Baton does not have vLLM's NCCL weight transfer. Train an adapter and use /v1/load_lora_adapter, or save the"
    " weights and POST /update_weights with weight_dir."
)


class PauseQuery(Struct):
    mode: PauseMode = "abort"
    clear_cache: Literal["true", "false", "1", "0"] = "true"


class SleepQuery(Struct):
    level: Literal["1", "2"] = "1"


class UpdateWeightsBody(Struct):
    weight_dir: Annotated[str, Meta(min_length=1, max_length=4096)]


class TokenSamplingParams(GenerationBody, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = GenerationBody.UNSUPPORTED | {"stream": [False], "model": []}
    NO_EFFECT: ClassVar[set[str]] = GenerationBody.NO_EFFECT | {"detokenize"}

    logprobs: TopCount | None = None


class TokensBody(Struct, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {"stream": [False], "features": [], "kv_transfer_params": [{}]}
    NO_EFFECT: ClassVar[set[str]] = {"priority"}

    model: str | None = None
    request_id: str | None = None
    token_ids: list[TokenId]
    sampling_params: TokenSamplingParams = field(default_factory=TokenSamplingParams)
    cache_salt: str = ""


def _deployment(exchange: Exchange) -> Deployment:
    server = exchange.server
    if not server.settings.enable_training_routes:
        raise RequestError("This route is served only under --enable-training-routes.", status=403)
    if len(server.deployments) > 1 or server.catalog.loader:
        raise RequestError("The routes for trainers need a server with one model, which stays loaded.")
    if server.default_deployment.folder.pooling:
        raise wrong_task(server.default_deployment.base_model)
    return server.default_deployment


def _query(exchange: Exchange, kind: type[Query]) -> Query:
    return convert({name: value.lower() for name, value in exchange.http.query.items()}, kind)


async def server_info(exchange: Exchange) -> web.Response:
    """The settings that trainers check, where vLLM has them."""
    deployment = _deployment(exchange)
    adapters = deployment.adapter_settings
    lora = {"max_lora_rank": adapters.max_lora_rank, "max_loras": adapters.max_loras}
    model = {
        "model": deployment.folder.name,
        "max_model_len": deployment.max_model_len,
        "logprobs_mode": deployment.settings.logprobs_mode,
        "return_sampling_mask": False,
    }
    config = {
        "model_config": model,
        "lora_config": lora if adapters.allow_runtime_lora else None,
        "parallel_config": {"data_parallel_size": 1},  # An adapter reaches every engine, so they count as one.
        "weight_transfer_config": None,
    }
    return json_response({"vllm_config": config})


async def pause(exchange: Exchange) -> web.Response:
    """Stop generating. `?mode=` is abort, wait or keep, and `?clear_cache=false` keeps the prefix cache."""
    training, query = _deployment(exchange).training, _query(exchange, PauseQuery)
    await training.pause(query.mode)
    if query.clear_cache in ("true", "1"):
        training.reset_prefix_cache()
    return json_response({"status": "paused"})


async def resume(exchange: Exchange) -> web.Response:
    """End a pause."""
    _deployment(exchange).training.resume()
    return json_response({"status": "resumed"})


async def is_paused(exchange: Exchange) -> web.Response:
    """Whether the server is paused."""
    return json_response({"is_paused": _deployment(exchange).fleet.engines.gate.pause_mode is not None})


async def reset_prefix_cache(exchange: Exchange) -> web.Response:
    """Let no later request find what is cached now."""
    _deployment(exchange).training.reset_prefix_cache()
    return json_response({"success": True})


async def sleep(exchange: Exchange) -> web.Response:
    """End the engines, which frees all their memory. Both values of `?level=` do that."""
    training = _deployment(exchange).training
    _query(exchange, SleepQuery)
    await training.set_asleep(True)
    return json_response({"status": "sleeping"})


async def wake_up(exchange: Exchange) -> web.Response:
    """Start the engines again, with the newest weights. Any `?tags=` wakes the weights and the KV cache together."""
    await _deployment(exchange).training.set_asleep(False)
    return json_response({"status": "awake"})


async def is_sleeping(exchange: Exchange) -> web.Response:
    """Whether the engines sleep."""
    return json_response({"is_sleeping": _deployment(exchange).fleet.engines.gate.is_asleep})


async def update_weights(exchange: Exchange) -> web.Response:
    """Give every engine the weights in a folder, or none of them if the folder is refused."""
    training = _deployment(exchange).training
    if "update_info" in await exchange.peek():
        raise RequestError(NO_NCCL, param="update_info")
    await training.update_weights((await exchange.read(UpdateWeightsBody)).weight_dir)
    return json_response({"status": "updated"})


async def refuse_nccl(exchange: Exchange) -> web.Response:
    """Always refused: Baton does not have vLLM's NCCL weight transfer."""
    raise RequestError(NO_NCCL)


async def generate(exchange: Exchange) -> web.Response:
    """Continue a list of token ids, and answer with token ids."""
    _deployment(exchange)
    body = await exchange.read(TokensBody)
    exchange.use_client_id(body.request_id)
    model, params = await exchange.find_model(body.model), body.sampling_params
    params.cache_salt = body.cache_salt or params.cache_salt
    if params.max_tokens is None:
        params.max_tokens = max(DEFAULT_MAX_TOKENS, params.min_tokens)
    request = params.to_request(
        [body.token_ids], logprobs=params.logprobs, logprobs_param="logprobs", input_param="token_ids"
    )
    answers = await exchange.generate(model, request).answers()
    echo = answers[0].start.echo
    return json_response(
        {
            "request_id": exchange.id,
            "choices": [_choice(answer, has_logprobs=request.logprobs is not None) for answer in answers],
            "prompt_logprobs": prompt_logprobs(echo.tokens) if echo else None,
        }
    )


def _choice(answer: Answer, has_logprobs: bool) -> Json:
    logprobs = chat_logprobs(answer.tokens, as_ids=True) if has_logprobs else None
    for position in logprobs["content"] if logprobs else ():
        for entry in (position, *position["top_logprobs"]):
            entry["token_id"] = int(entry["token"].removeprefix("token_id:"))
    return {
        "index": answer.start.choice,
        "token_ids": [token.id for token in answer.tokens],
        "logprobs": logprobs,
        "finish_reason": answer.end.reason,
    }


NCCL_PATHS = ["/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update", "/init_broadcaster"]

DIALECT = Dialect(
    [
        Route("GET", "/server_info", server_info, level=Level.ADMIN),
        Route("POST", "/pause", pause, level=Level.ADMIN),
        Route("POST", "/resume", resume, level=Level.ADMIN),
        Route("GET", "/is_paused", is_paused, level=Level.ADMIN),
        Route("POST", "/reset_prefix_cache", reset_prefix_cache, level=Level.ADMIN),
        Route("POST", "/sleep", sleep, level=Level.ADMIN),
        Route("POST", "/wake_up", wake_up, level=Level.ADMIN),
        Route("GET", "/is_sleeping", is_sleeping, level=Level.ADMIN),
        Route("POST", "/update_weights", update_weights, UpdateWeightsBody, level=Level.ADMIN),
        Route("POST", "/inference/v1/generate", generate, TokensBody, level=Level.ADMIN),
        Route("GET", "/get_world_size", refuse_nccl, level=Level.ADMIN),
        *(Route("POST", path, refuse_nccl, level=Level.ADMIN) for path in NCCL_PATHS),
    ],
    error_response,
)
