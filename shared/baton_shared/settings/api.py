"""How the API listens, admits requests and finds its workers."""

from dataclasses import dataclass
from typing import Any, Literal

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class ApiSettings:
    """HTTP server"""

    host: str = setting("127.0.0.1", "The address to listen on.", flags=("--hostname",))
    port: int = setting(8000, "The port to listen on.", minimum=0, maximum=65535, variables=("PORT",))
    uds: str | None = setting(None, "Listen on this Unix socket, in place of --host and --port.")
    root_path: str = setting("", "The prefix under which a proxy offers the server; routes work with or without it.")
    served_model_name: tuple[str, ...] = setting((), "The names that clients may give as `model`; by default, MODEL.")
    max_input_tokens: int | None = setting(
        None,
        "The most tokens in a prompt; by default, what the context holds.",
        minimum=1,
        flags=("--max-input-length",),
    )
    generation_config: str = setting(
        "auto",
        "Where sampling defaults come from: auto is the model's generation config, vllm is neutral values,"
        " and a folder is the generation_config.json in it.",
    )
    override_generation_config: dict[str, Any] | None = setting(  # noqa: RUF009 (it makes a field)
        None, "A JSON object of sampling defaults, such as temperature and max_new_tokens."
    )
    strict_fields: bool = setting(False, "Refuse a request that has an unknown field, instead of ignoring the field.")
    return_tokens_as_token_ids: bool = setting(
        False, "Name tokens in logprobs as token_id:ID, unless a request says otherwise."
    )
    enable_force_include_usage: bool = setting(
        False, "Put usage in every chunk of a chat or completions stream, whatever the request says."
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = setting(
        "raw_logprobs",
        "Whether an answer's logprobs are the model's own, or those after penalties, temperature and filters.",
    )
    enable_training_routes: bool = setting(
        False,
        "Serve /pause, /sleep, /update_weights and the other routes for trainers, to keys with the admin right.",
        variables=("VLLM_SERVER_DEV_MODE",),
    )
    failover_timeout: float = setting(300.0, "Seconds that a request may wait for a worker to be ready.", minimum=0)
    keep_alive_interval: float = setting(
        10.0, "Seconds of silence after which a stream gets a keep-alive comment.", minimum=0.01
    )
    send_timeout: float = setting(
        300.0, "Seconds that a client may leave its answer unread before its request is cancelled.", minimum=0.01
    )
    scheduling_policy: Literal["fcfs", "priority"] = setting(
        "fcfs", "With priority, a request's `priority` field orders it among those of its key; lower goes first."
    )
    max_concurrent_requests: int = setting(1024, "The most requests in flight; more get a 429.", minimum=1)
    max_concurrent_sequences: int = setting(
        16384, "The most sequences in flight, counted as prompts times `n`; more get a 429.", minimum=1
    )
    max_held_bytes: int = setting(
        2 << 30,
        "The most bytes of bodies, prompts, media and unsent answers in memory; more requests get a 429.",
        minimum=1024,
    )
    max_body_bytes: int = setting(
        64 << 20, "The most bytes in a request body.", minimum=1024, flags=("--payload-limit",)
    )
    disable_log_requests: bool = setting(False, "Leave out the log line for each request.")
    disable_log_stats: bool = setting(False, "Leave out the periodic log line with throughput and load.")


@dataclass(frozen=True)
class WorkerAddresses:
    """Where the workers are"""

    preprocess_addresses: tuple[str, ...] = setting(
        ("tcp://127.0.0.1:7100",),
        "The preprocess workers, each as ipc://PATH or tcp://NAME:PORT, which stands for every address of NAME.",
    )
    engine_addresses: tuple[str, ...] = setting(
        ("tcp://127.0.0.1:7200",),
        "The engines, each as ipc://PATH or tcp://NAME:PORT, which stands for every address of NAME.",
    )
    detok_addresses: tuple[str, ...] = setting(
        ("tcp://127.0.0.1:7300",),
        "The detok workers, each as ipc://PATH or tcp://NAME:PORT, which stands for every address of NAME.",
    )
