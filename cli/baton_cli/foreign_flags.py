"""The table of vLLM's and TGI's flags that Baton does not declare: each is translated, explained or refused.

A flag that is only another name for a setting belongs with that setting, in its `flags`.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from baton_shared.settings.declare import TRUTH


@dataclass(frozen=True)
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)  # by name
    no_effect: str = ""  # why, for the notice
    variables: dict[str, str] = field(default_factory=dict)  # that a library reads
    unread_keys: list[str] = field(default_factory=list)  # of a JSON value, for a notice


Translator: TypeAlias = Callable[[str], Translation]  # from the flag's value; a ValueError says why it is refused


def _sets(name: str, convert: Callable[[str], Any] = str) -> Translator:
    return lambda value: Translation({name: convert(value)})


def _no_effect(why: str) -> Translator:
    return lambda _: Translation(no_effect=why)


def _only(*harmless: str, why: str) -> Translator:
    """For a flag that could not be passed over without changing answers or opening the server up."""

    def translate(value: str) -> Translation:
        if value.lower() not in harmless:
            raise ValueError(why)
        return Translation(no_effect=why)

    return translate


def _is_on(value: str) -> bool:
    if value.lower() not in TRUTH:
        raise ValueError("it must be true or false")
    return TRUTH[value.lower()]


def _adapters(value: str) -> list[str]:
    return [each if "=" in each else f"{each}={each}" for each in map(str.strip, value.split(","))]


def _rope_scaling(value: str) -> dict[str, Any]:
    """vLLM takes the config's own JSON, and TGI a bare type."""
    return {"rope_scaling": json.loads(value) if value.startswith("{") else {"rope_type": value}}


def _task(value: str) -> Translation:
    """vLLM has replaced it with --runner and --convert."""
    pooling = {"embed": "embed", "embedding": "embed", "classify": "classify", "score": "auto"}
    if (task := value.lower()) in pooling:
        return Translation({"runner": "pooling", "convert": pooling[task]})
    if task not in ("auto", "generate", "transcription"):
        raise ValueError(f"the tasks are generate, transcription, {', '.join(pooling)}")
    return Translation({"runner": task})


def _speculation(value: str) -> Translation:
    config = json.loads(value)
    if not isinstance(config, dict):
        raise ValueError("it must be a JSON object")
    method, model, tokens = config.get("method"), config.get("model"), config.get("num_speculative_tokens", 8)
    if method in NGRAM or model in NGRAM:
        return Translation({"speculative_ngram": tokens})
    if not model or method not in (None, "draft_model"):
        return Translation(no_effect="Baton's methods are ngram and draft_model, which needs a `model`")
    revision = {"speculative_revision": config["revision"]} if config.get("revision") else {}
    unread = sorted(config.keys() - {"method", "model", "num_speculative_tokens", "revision"})
    return Translation({"speculative_model": model, "num_speculative_tokens": tokens, **revision}, unread_keys=unread)


def _hub_token(value: str) -> Translation:
    if value.lower() == "true":
        return Translation(no_effect="the token of `hf auth login` is always used")
    return Translation(variables={"HF_TOKEN": value})


NGRAM = ("ngram", "[ngram]")
SCHEDULER = _no_effect("new requests join the running batch at every step, and long prompts are read in chunks")
PROCESSES = _no_effect("the API, preprocess, the engine and detok always run as processes of their own")
KERNELS = _no_effect("Baton picks its own kernels and graph sizes; see --backend and --enforce-eager")
GRAMMARS = _no_effect("structured output is always on, through llguidance")
HTTP_LOG = _no_effect("there is one log, with a line for each request and no prompts in it; see --log-level")
MEDIA_CACHE = _no_effect("each preprocess worker always keeps up to 128 MiB of recent media")
ALWAYS_ON = _no_effect("this is always on")
OFF = ("false", "0", "no", "off")

# Each key is one or more flags. These may be given bare, with true or false, or after --no-.
SWITCHES: dict[str, Translator] = {
    "--enable-log-requests": _sets("disable_log_requests", lambda value: not _is_on(value)),
    "--json-output": _sets("log_format", lambda value: "json" if _is_on(value) else "text"),
    "--disable-sliding-window": _no_effect("a model's window always applies; --max-model-len caps the context"),
    "--enable-auto-tool-choice": _no_effect("tool calls are always parsed, in the format of the chat template"),
    "--enable-reasoning": _no_effect("reasoning is always parsed, unless --reasoning-parser is none"),
    "--enable-lora": _no_effect("adapters need no switch; name them with --lora-modules"),
    "--enable-chunked-prefill": _no_effect("long prompts are always read in chunks of --max-num-batched-tokens"),
    "--enable-prompt-tokens-details --enable-request-id-headers --enable-prefill-logprobs": ALWAYS_ON,
    "--enable-tokenizer-info-endpoint --enable-server-load-tracking": ALWAYS_ON,
    "--skip-tokenizer-init": _no_effect("the tokenizer is always loaded, and a prompt may be token ids all the same"),
    "--trust-remote-code": _no_effect("Baton has its own code for each model family, and runs none from a checkpoint"),
    "--disable-frontend-multiprocessing --engine-use-ray --worker-use-ray": PROCESSES,
    "--multi-step-stream-outputs": _no_effect("every token is streamed as soon as it is drawn"),
    "--async-scheduling --disable-async-output-proc --use-v2-block-manager": SCHEDULER,
    "--disable-custom-kernels --disable-custom-all-reduce --disable-cascade-attn": KERNELS,
    "--disable-grammar-support --guided-decoding-disable-any-whitespace": GRAMMARS,
    "--disable-uvicorn-access-log --enable-log-outputs": HTTP_LOG,
    "--disable-fastapi-docs": _no_effect("there is no such page, only /openapi.json"),
    "--disable-mm-preprocessor-cache": MEDIA_CACHE,
    "--allow-credentials": _no_effect("Baton reads no cookies, and an allowed origin may always send the API key"),
    "--enable-force-include-usage --return-tokens-as-token-ids": _no_effect("it is a setting of the API"),
    "--enable-ssl-refresh": _no_effect("the certificate is read when the API starts"),
    "--enable-sleep-mode": _no_effect("/sleep and /wake_up come with --enable-training-routes"),
    "--enable-expert-parallel": _no_effect("only an engine holds experts"),
    "--sharded": _no_effect("the model is split only if --num-shard says so"),
    "--ngrok": _only(*OFF, why="Baton opens no tunnel; run ngrok beside it"),
    "--env -e": _no_effect("GET /status describes the running server"),
}

VALUED: dict[str, Translator] = {
    "-p": _sets("port"),
    "-q": _sets("quantization"),
    "-dp": _sets("engines"),
    "--root-path --uds": _no_effect("it is a setting of the API"),
    "--validation-workers --tokenizer-pool-size": _sets("preprocessors", lambda value: max(1, int(value))),
    "--max-batch-size": _sets("max_num_seqs"),
    "--kv-cache-memory-bytes": _sets("max_kv_cache_bytes"),
    "--graceful-termination-timeout -g --shutdown-timeout": _sets("shutdown_grace"),
    "--huggingface-hub-cache --weights-cache-override": _sets("download_dir"),
    "--hf-token": _hub_token,
    "--lora-adapters": _sets("lora_modules", _adapters),
    "--speculate": _sets("speculative_ngram"),
    "--num-speculative-tokens": _sets("num_speculative_tokens"),  # for the commands that run no engine
    "--speculative-config": _speculation,
    "--ngram-prompt-lookup-max --ngram-prompt-lookup-min": _no_effect("the lookup picks its own lengths"),
    "--rope-scaling": _sets("hf_overrides", _rope_scaling),
    "--rope-factor": _sets("hf_overrides", lambda value: {"rope_scaling": {"type": "linear", "factor": float(value)}}),
    "--rope-theta": _sets("hf_overrides", lambda value: {"rope_theta": float(value)}),
    "--seed": _no_effect("each request has a seed of its own; send `seed` to repeat an answer"),
    "--max-waiting-tokens --waiting-served-ratio --num-scheduler-steps --scheduler-delay-factor": SCHEDULER,
    "--max-num-partial-prefills --long-prefill-token-threshold --num-lookahead-slots": SCHEDULER,
    "--scheduling-policy": _only("fcfs", why="it is a setting of the API, so give it to `baton api` or `baton serve`"),
    "--swap-space --preemption-mode": _no_effect("a preempted request is recomputed, never swapped"),
    "--block-size --num-gpu-blocks-override": _no_effect("size the pool by --kv-cache-tokens"),
    "--cpu-offload-gb": _only("0", why="weights are never offloaded; see --quantization and --tensor-parallel-size"),
    "--mm-encoder-tp-mode": _no_effect("the whole vision or audio tower runs on rank 0"),
    "--max-parallel-loading-workers": _no_effect("all ranks load at once, and each reads only its share"),
    "--distributed-executor-backend --api-server-count --shard-uds-path": PROCESSES,
    "--compilation-config -O --cuda-graphs --cuda-graph-sizes --max-seq-len-to-capture --attention-backend": KERNELS,
    "--guided-decoding-backend --structured-outputs-config": GRAMMARS,
    "--uvicorn-log-level --max-log-len": HTTP_LOG,
    "--max-cpu-loras --lora-dtype --lora-extra-vocab-size": _no_effect("see --max-loras and --max-lora-rank"),
    "--max-best-of": _no_effect("best_of may always be up to 128"),
    "--max-stop-sequences": _no_effect("a request may always have up to 64 stop strings"),
    "--max-top-n-tokens --max-logprobs": _no_effect("it is a setting of the engine"),
    "--max-client-batch-size": _no_effect("a request may have as many prompts as --max-concurrent-sequences"),
    "--chat-template-content-format": _no_effect("the form of content that a template wants is detected"),
    "--mm-processor-cache-gb": MEDIA_CACHE,
    "--allowed-methods --allowed-headers": _no_effect("an allowed origin may use every method and header"),
    "--prometheus-port": _no_effect("/metrics is on the main port"),
    "--show-hidden-metrics-for-version": _no_effect("no metric is hidden"),
    "--collect-detailed-traces": _no_effect("a trace always has a span for each stage"),
    "--usage-stats": _no_effect("Baton sends no usage statistics"),
    "--watermark-gamma --watermark-delta": _no_effect("there is no watermarking, and a request for it is refused"),
    "--ngrok-authtoken --ngrok-edge": _no_effect("Baton opens no tunnel"),
    "--code-revision": _no_effect("no code from a checkpoint is run"),
    "--tokenizer-config-path": _only(why="give its template to --chat-template, or its folder to --tokenizer"),
    "--task": _task,
    "--response-role": _only("assistant", why="an answer's role is always assistant"),
    "--middleware --tool-parser-plugin --logits-processors": _only(why="Baton loads no plug-ins"),
    "--kv-transfer-config": _only(why="engines do not pass KV to each other"),
}

BARE_VALUES = {"--hf-token": "true"}  # what a flag of `VALUED` means with no value
SECRET_FLAGS = ("--hf-token", "--ngrok-authtoken")

# vLLM and TGI are told these, and Baton reads them from the checkpoint.
STORED_FORMATS = "auto-round awq awq_marlin compressed-tensors gguf gptq gptq_marlin modelopt modelopt_fp4 mxfp4"

# By setting: the other servers' values, and the nearest of Baton's. An empty one leaves the setting unset.
VALUES = {
    "max_model_len": {"auto": "", "-1": ""},
    "quantization": {"eetq": "int8", "bitsandbytes": "int8", "None": ""} | dict.fromkeys(STORED_FORMATS.split(), ""),
    "kv_cache_dtype": {"fp8_e4m3fn": "fp8_e4m3"},
    "tokenizer_mode": {"slow": "hf"},
}

# TGI reads each flag from the variable of the same name. HOSTNAME is left out: shells and Docker set it.
TGI_VARIABLES = """
    VALIDATION_WORKERS SHARDED NUM_SHARD QUANTIZE SPECULATE KV_CACHE_DTYPE TRUST_REMOTE_CODE MAX_CONCURRENT_REQUESTS
    MAX_BEST_OF MAX_STOP_SEQUENCES MAX_TOP_N_TOKENS MAX_INPUT_TOKENS MAX_INPUT_LENGTH MAX_TOTAL_TOKENS
    WAITING_SERVED_RATIO MAX_BATCH_PREFILL_TOKENS MAX_BATCH_TOTAL_TOKENS MAX_WAITING_TOKENS MAX_BATCH_SIZE CUDA_GRAPHS
    WEIGHTS_CACHE_OVERRIDE DISABLE_CUSTOM_KERNELS CUDA_MEMORY_FRACTION ROPE_SCALING ROPE_FACTOR CORS_ALLOW_ORIGIN
    TOKENIZER_CONFIG_PATH DISABLE_GRAMMAR_SUPPORT MAX_CLIENT_BATCH_SIZE LORA_ADAPTERS ENABLE_PREFILL_LOGPROBS
    GRACEFUL_TERMINATION_TIMEOUT
"""
# Other programs use these names too, so they count only when the model is named as TGI has it named.
COMMON_TGI_VARIABLES = "REVISION DTYPE API_KEY JSON_OUTPUT OTLP_ENDPOINT OTLP_SERVICE_NAME PAYLOAD_LIMIT USAGE_STATS"
