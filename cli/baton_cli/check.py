"""`baton check`: says what a model is and whether it will load here, from its configs and headers alone."""

import torch

from baton_engine.device import DTYPES, check_device_for_ranks, choose_kernels
from baton_engine.kernels.interface import Target, storage_dtypes
from baton_engine.loading.architecture import Architecture, CheckpointContents, match_tensors, read_architecture
from baton_engine.loading.estimate import adapter_bytes, block_bytes, parameter_count, read_tensor_headers, weight_bytes
from baton_engine.loading.files import FP8, main_dtype
from baton_engine.loading.load import describe_files
from baton_engine.models.sharding import Shard
from baton_engine.running.device_memory import DeviceMemory
from baton_engine.running.memory import MemoryBudget, context_length, host_budget, pool_blocks
from baton_engine.scheduling.sequence import blocks_for
from baton_engine.sizes import ceil_div, spell_bytes
from baton_preprocess.chat.interface import NoChat, load_chat_encoder
from baton_preprocess.chat.template import TemplateEncoder
from baton_shared.errors import StartupError
from baton_shared.machine import free_memory
from baton_shared.model.folder import ModelFolder, open_model
from baton_shared.model.headers import TensorInfo
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from baton_shared.tokenizer.load import find_tokenizer, load_tokenizer

RUNTIME_BYTES = 500_000_000  # Python, torch, the kernels and one step's activations


def run() -> None:
    """Each finding is printed as it is made, so a refusal comes after all that is in order."""
    folder, engine = open_model(read(ModelSettings)), read(EngineSettings)
    _say("Model", f"{folder.name} at {folder.commit}" if folder.commit else str(folder.path.absolute()))
    architecture = read_architecture(folder)
    spec = architecture.spec
    size = f"{parameter_count(spec) / 1e6:,.1f} million parameters in {len(spec.layers)} layers"
    _say("Family", f"{architecture.family.title}, {size} ({folder.config_file})")
    if architecture.text_only_because:
        _say("Media", f"none: {architecture.text_only_because}")
    _say("Context", f"{architecture.context(engine.max_model_len):,} tokens")
    tensors = read_tensor_headers(folder)
    contents = None if tensors is None else match_tensors(folder, architecture, tensors)
    _say("Weights", describe_files(folder, contents))
    stored = _describe_tensors(folder, architecture, tensors, engine)
    _check_tokenizer(folder)
    backend, target = choose_kernels(engine, read(DeviceSettings), lambda: stored)
    _say("Device", f"{target.device}, with the {backend} back end")
    _check_memory(architecture, contents, tensors or {}, engine, backend, target)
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


def _check_tokenizer(folder: ModelFolder) -> None:
    file, is_mistral = find_tokenizer(folder)
    tokenizer = load_tokenizer(folder)
    reader = " through mistral-common" if is_mistral else ""
    tokens = len(tokenizer.vocabulary.token_bytes)
    _say("Tokenizer", f"{file.name}{reader}, {tokens:,} tokens; answers end at {folder.end_token_ids}")
    encoder = load_chat_encoder(folder, tokenizer)
    if isinstance(encoder, NoChat):
        _say("Template", "none, so it serves only completions; --chat-template adds one")
    elif isinstance(encoder, TemplateEncoder):
        _say("Template", "from --chat-template" if folder.settings.chat_template else "the model's own")
    else:
        _say("Template", "mistral-common's chat encoding")


def _check_memory(
    architecture: Architecture,
    contents: CheckpointContents | None,
    tensors: dict[str, TensorInfo],
    engine: EngineSettings,
    backend: str,
    target: Target,
) -> None:
    """The engine's own sizing of the pool, with estimates in place of what the engine measures."""
    spec, device, parallel = architecture.spec, target.device, read(ParallelSettings)
    tp_size, pp_size = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    shards = [Shard(tp_rank, tp_size, pp_rank, pp_size) for pp_rank in range(pp_size) for tp_rank in {0, tp_size - 1}]
    shards[0].check(spec)
    local_ranks = ceil_div(parallel.world_size, parallel.nnodes)
    if parallel.world_size > 1:
        check_device_for_ranks(device, local_ranks)
        _say("Ranks", f"{parallel.world_size}; the figures below are those of the fullest one")

    dtype, kv_dtype = storage_dtypes(backend, target)
    weights = max(
        weight_bytes(architecture, contents, tensors, dtype, engine.quantization, device, shard) for shard in shards
    )
    block = max(block_bytes(spec, kv_dtype, shard) for shard in shards)
    context = architecture.context(engine.max_model_len)
    full_context = spell_bytes(blocks_for(context) * block)
    _say("Memory", f"{spell_bytes(weights)} of weights, and {full_context} of KV for each full context")

    needed, engines = weights + RUNTIME_BYTES, engine.local_engines * local_ranks
    if device.type == "cpu":
        needed, free = needed * engines, free_memory()
        room = host_budget(max(0, free - needed), engines)
    else:
        free, allowed, _ = _device_room(architecture, device, dtype, shards, engines)
        room = MemoryBudget(max(0, free - needed), max(0, allowed - needed))
    if (room.free if engine.kv_cache_tokens else room.allowed) < block:
        advice = "Try a smaller model" if engine.quantization else "Try --quantization int8, or a smaller model"
        if device.type != "cpu":
            advice += ", a higher --gpu-memory-utilization, or more GPUs with --tensor-parallel-size"
        raise StartupError(f"It needs over {spell_bytes(needed)} to start, and {spell_bytes(free)} is free. {advice}.")
    cross_keys = 0 if architecture.tower is None else architecture.tower.cross_keys
    num_blocks = pool_blocks(engine, room, block, context + cross_keys)
    _say("Free", f"{spell_bytes(free)}, so the KV pool will hold about {num_blocks * BLOCK_SIZE:,} tokens")
    context_length(engine.max_model_len, spec.max_positions, num_blocks)


def _device_room(
    architecture: Architecture, device: torch.device, dtype: torch.dtype, shards: list[Shard], engines: int
) -> MemoryBudget:
    """With no weights on the device yet."""
    memory, adapters = DeviceMemory(device, read(DeviceSettings), engines), read(AdapterSettings)
    memory.keep_for_adapters(adapters, max(adapter_bytes(architecture.spec, dtype, each, adapters) for each in shards))
    if architecture.tower is not None:
        memory.keep_for_tower_outputs()
    return memory.left_for_pool(lambda: 0)


def _say(topic: str, finding: str) -> None:
    print(f"{topic:<13}{finding}", flush=True)
