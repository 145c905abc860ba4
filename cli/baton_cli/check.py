"""`baton check`: says what a model is and whether it will load here, from its configs and headers alone."""

from collections.abc import Callable
from functools import partial

import torch

from baton_engine.device import DTYPES, KV_DTYPES, choose_backend, choose_device, native_dtype
from baton_engine.loading.files import FP8, main_dtype
from baton_engine.loading.load import describe_files
from baton_engine.loading.plan import Architecture, match_tensors, read_architecture
from baton_engine.loading.survey import kv_elements_per_token, parameter_count, peek_tensors, weight_bytes
from baton_engine.models.sharding import Share
from baton_engine.running.device_memory import DeviceMemory
from baton_engine.running.memory import HOST_SHARE, context_length
from baton_engine.scheduling.sequence import blocks_for
from baton_preprocess.chat.interface import NoChat, load_chat_encoder
from baton_preprocess.chat.template import TemplateEncoder
from baton_shared.errors import StartupError
from baton_shared.machine import free_memory
from baton_shared.model.folder import ModelFolder, open_model
from baton_shared.model.headers import TensorInfo
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from baton_shared.tokenizer.load import find_tokenizer, load_tokenizer

RUNTIME_BYTES = 500_000_000  # Python, torch, the kernels and one step's activations

WeightBytes = Callable[[torch.dtype, bool, torch.device, Share], int]  # the flag is whether the weights become int8


def run() -> None:
    """Each finding is printed as it is made, so a refusal comes after all that is in order."""
    settings, engine = read(ModelSettings), read(EngineSettings)
    folder = open_model(settings)
    _say("Model", f"{folder.name} at {folder.commit}" if folder.commit else str(folder.path.absolute()))
    architecture = read_architecture(folder)
    spec = architecture.spec
    size = f"{parameter_count(spec) / 1e6:,.1f} million parameters in {len(spec.layers)} layers"
    _say("Family", f"{architecture.family.title}, {size} ({folder.config_file})")
    _say("Context", f"{architecture.context(engine.max_model_len):,} tokens")
    tensors = peek_tensors(folder)
    contents = None if tensors is None else match_tensors(folder, architecture, tensors)
    _say("Weights", describe_files(folder, contents))
    stored = _describe_tensors(folder, architecture, tensors, engine)
    _check_tokenizer(folder, settings)
    _check_memory(architecture, engine, stored, partial(weight_bytes, architecture, contents, tensors or {}))
    _say("Verdict", "it will load here" if tensors else "it will load here if its tensors are as its config says")


def _describe_tensors(
    folder: ModelFolder, architecture: Architecture, tensors: dict[str, TensorInfo] | None, engine: EngineSettings
) -> torch.dtype:
    """Returns the type of those that are not quantized."""
    stated = DTYPES.get(str(folder.config.get("dtype") or folder.config.get("torch_dtype")), torch.float32)
    stored = main_dtype(tensors) if tensors else stated
    kind = str(stored).removeprefix("torch.")
    if tensors:
        _say("Tensors", f"all {len(tensors)} accounted for, {kind}")
    else:
        _say("Tensors", f"not checked, since torch files have no header to fetch; the config says {kind}")
    found = []
    if count := sum(info.dtype == FP8 for info in (tensors or {}).values()):
        found.append(f"FP8 in {count} matrices ({architecture.fp8.method or 'not named in the config'})")
    if engine.quantization:
        found.append(f"{engine.quantization} while loading")
    _say("Quantization", "; ".join(found) or "none")
    return stored


def _check_tokenizer(folder: ModelFolder, settings: ModelSettings) -> None:
    file, is_mistral = find_tokenizer(folder, settings)
    tokenizer = load_tokenizer(folder, settings)
    reader = " through mistral-common" if is_mistral else ""
    tokens = len(tokenizer.vocabulary.token_bytes)
    _say("Tokenizer", f"{file.name}{reader}, {tokens:,} tokens; answers end at {folder.end_token_ids}")
    encoder = load_chat_encoder(folder, settings, tokenizer)
    if isinstance(encoder, NoChat):
        _say("Template", "none, so it serves only completions; --chat-template adds one")
    elif isinstance(encoder, TemplateEncoder):
        _say("Template", "from --chat-template" if settings.chat_template else "the model's own")
    else:
        _say("Template", "mistral-common's chat encoding")


def _check_memory(
    architecture: Architecture, engine: EngineSettings, stored: torch.dtype, weights: WeightBytes
) -> None:
    devices = read(DeviceSettings)
    device = choose_device(devices.device, engine.backend, devices.local_rank)
    backend = choose_backend(engine.backend, device)
    dtype = DTYPES.get(engine.dtype) or native_dtype(stored, device)
    if (backend, device.type) == ("reference", "cpu"):
        dtype = torch.float32
    _say("Device", f"{device}, with the {backend} back end")
    kv_dtype = KV_DTYPES.get(devices.kv_cache_dtype, torch.float16 if backend == "cpu" else dtype)
    parallel = read(ParallelSettings)
    shards, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    shares = [Share(shard, shards, stage, stages) for stage in range(stages) for shard in {0, shards - 1}]
    shares[0].check(architecture.spec)
    token_bytes = max(kv_elements_per_token(architecture.spec, share) for share in shares) * kv_dtype.itemsize
    held = max(weights(dtype, engine.quantization == "int8", device, share) for share in shares)
    if parallel.world_size > 1:
        _say("Ranks", f"{parallel.world_size}; the figures below are those of the fullest one")
    context = architecture.context(engine.max_model_len)
    _say("Memory", f"{_size(held)} of weights, and {_size(context * token_bytes)} of KV for each full context")

    needed = held + RUNTIME_BYTES
    if device.type == "cpu":
        free = free_memory() * parallel.nnodes // parallel.world_size
        room = int(HOST_SHARE * (free - needed))
    else:
        free, allowed = DeviceMemory(device, devices, engine.local_engines).left_for_pool(lambda: 0)
        room = allowed - needed
    fits = max(0, (free - needed if engine.kv_cache_tokens else room) // token_bytes)
    _say("Free", f"{_size(free)}, which leaves room for about {fits:,} tokens of KV")
    if fits < BLOCK_SIZE:
        advice = "Try a smaller model" if engine.quantization else "Try --quantization int8, or a smaller model"
        advice += "" if device.type == "cpu" else ", or more GPUs with --tensor-parallel-size"
        raise StartupError(f"It needs over {_size(needed)} to start, and {_size(free)} is free. {advice}.")
    if fits < (engine.kv_cache_tokens or 0):
        raise StartupError(f"--kv-cache-tokens {engine.kv_cache_tokens} does not fit. Pass {fits} or less.")
    context_length(engine.max_model_len, context, blocks_for(engine.kv_cache_tokens or fits))


def _say(topic: str, finding: str) -> None:
    print(f"{topic:<13}{finding}", flush=True)


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
