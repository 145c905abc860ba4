"""Builds a working engine from the settings: kernels, weights, buffers, the KV pool and the scheduler."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import torch

from baton_engine.core import Core
from baton_engine.device import DTYPES, choose_backend, choose_device, choose_target, native_dtype
from baton_engine.kernels import create_kernels
from baton_engine.loading import LoadOptions, checkpoint_dtype, load_model
from baton_engine.models.sharding import Ranks
from baton_engine.parallel.collectives import Collectives
from baton_engine.parallel.executor import executor_for
from baton_engine.parallel.follower import Follower
from baton_engine.parallel.leader import Leader
from baton_engine.parallel.rank_runner import RankRunner
from baton_engine.running.device_memory import DeviceMemory, device_memory
from baton_engine.running.grammars import Grammars
from baton_engine.running.memory import HOST_MIN_TOKENS, HOST_SHARE, context_length, pool_blocks
from baton_engine.running.rehearsal import Rehearsal
from baton_engine.running.runner import Capacity, Runner
from baton_engine.scheduling.plan import Executor, OutOfMemory, OutOfStep
from baton_engine.scheduling.scheduler import Limits, Scheduler
from baton_engine.scheduling.sequence import Sequence, blocks_for
from baton_shared.errors import StartupError
from baton_shared.machine import free_memory, usable_cores
from baton_shared.messages.engine import EngineInfo, Generate, Sampling
from baton_shared.messages.prompt import Prompt
from baton_shared.model.folder import ModelFolder
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings

if TYPE_CHECKING:
    from llguidance import LLTokenizer

log = logging.getLogger(__name__)

TOWER_OUTPUT_BYTES = 512 << 20  # kept for later questions: ten pictures of Llama 3.2 11B Vision on a GPU


def start_engine(
    folder: ModelFolder,
    settings: EngineSettings,
    adapters: AdapterSettings | None = None,
    advance: Callable[[], None] = lambda: None,
    devices: DeviceSettings | None = None,
    group: Collectives | None = None,
) -> tuple[Core, EngineInfo]:
    """In a group every rank calls this. A follower then hands the core's executor to `Follower.follow`."""
    ranks = group or Ranks()
    adapters, devices = adapters or AdapterSettings(), devices or read(DeviceSettings)
    threads = settings.threads or max(1, usable_cores() // settings.local_engines)
    torch.set_num_threads(threads)
    device = choose_device(devices.device, settings.backend, devices.local_rank)
    backend = choose_backend(settings.backend, device)
    dtype = DTYPES.get(settings.dtype) or native_dtype(checkpoint_dtype(folder), device)
    kernels = create_kernels(backend, choose_target(devices, device, backend, dtype, threads))
    options = LoadOptions(
        dtype=dtype,
        quantization=settings.quantization,
        max_model_len=settings.max_model_len,
        max_loras=adapters.max_loras,
        max_lora_rank=adapters.max_lora_rank,
        ranks=ranks,
    )
    try:
        memory = device_memory(device, devices, settings.local_engines)
        model = load_model(folder, kernels, options)
        grammars = Grammars(partial(_grammar_tokenizer, folder, model.vocab_size), model.vocab_size)
        limits = _limits(settings, adapters, on_cpu=device.type == "cpu", stages=ranks.share.stages)
        max_sample_rows = limits.max_num_seqs + limits.max_drafts * limits.max_drafting_seqs
        longest = min(settings.max_model_len or model.max_positions, model.max_positions)
        capacity = Capacity(limits.max_step_tokens, max_sample_rows, limits.max_num_seqs, longest)
        capture = not devices.enforce_eager and not (group and device.type == "cpu")  # gloo cannot be captured
        runner = (partial(RankRunner, group) if group else Runner)(model, kernels, capacity, grammars, advance, capture)
        rehearsal = Rehearsal(runner, model, kernels, capacity, ranks)
        if backend == "triton":
            rehearsal.check_kernels()
        if memory and (adapters.lora_modules or adapters.allow_runtime_lora):
            memory.keep_for_adapters(model.adapter_bytes)
        sequence_tokens = longest
        # Only the leader has the tower. This also waits for every rank's weights before memory is measured.
        cross_keys = ranks.exchange(None if model.tower is None else model.tower.cross_keys, int | None)[0]
        if cross_keys is not None:
            sequence_tokens += cross_keys
            row_bytes = model.hidden_size * kernels.activation_dtype.itemsize
            limits = replace(limits, cached_media_rows=TOWER_OUTPUT_BYTES // row_bytes)
            if memory:
                memory.keep_for_tower_outputs(TOWER_OUTPUT_BYTES)
        num_blocks = _pool_size(settings, model.block_bytes, sequence_tokens, memory, rehearsal)
        num_blocks = min(ranks.exchange(num_blocks, int))
        max_model_len = context_length(settings.max_model_len, model.max_positions, num_blocks)
        rehearsal.allocate_pool(num_blocks)
        if backend == "triton":
            rehearsal.capture_graphs()
        limits = replace(limits, num_blocks=num_blocks)
        executor = executor_for(runner, group.member) if group else runner
        _warm_up(executor, limits, max_model_len, group.member if group else None)
    except (torch.OutOfMemoryError, OutOfMemory, OutOfStep):
        raise StartupError(
            f"The model and its largest step do not fit in the memory of {device}. Free it of other programs, or try"
            " --quantization int8, a lower --max-num-batched-tokens or --max-num-seqs, or more devices with"
            " --tensor-parallel-size."
        ) from None
    log.info(
        "%s back end on %s; the context is %d tokens and the KV pool holds %d (%.1f GB)",
        *(kernels.name, device if memory else f"{threads} threads", max_model_len),
        *(num_blocks * BLOCK_SIZE, num_blocks * model.block_bytes / 1e9),
    )
    fallbacks = list(dict.fromkeys(chain(*ranks.exchange(kernels.fallbacks, list[str]))))
    info = EngineInfo(kernels.name, fallbacks, max_model_len, model.vocab_size, num_blocks, limits.max_num_seqs)
    info.needs_audio = model.tower is not None and model.tower.is_essential
    return Core(Scheduler(limits), executor, max_in_flight=2 if limits.lookahead else limits.stages), info


def connect_ranks(member: Leader | Follower, settings: EngineSettings, devices: DeviceSettings) -> Collectives:
    device = choose_device(devices.device, settings.backend, devices.local_rank)
    return Collectives(member, device, ordered=device.type == "cpu" or devices.deterministic)


def _pool_size(
    settings: EngineSettings, block_bytes: int, longest: int, memory: DeviceMemory | None, rehearsal: Rehearsal
) -> int:
    if memory:
        free, room = memory.left_for_pool(rehearsal.reach_peak)
    else:
        free = free_memory()
        room = int(HOST_SHARE * free) // settings.local_engines
    if not settings.kv_cache_tokens:
        return pool_blocks(room, block_bytes, settings.max_num_seqs, longest, 0 if memory else HOST_MIN_TOKENS)
    num_blocks = blocks_for(settings.kv_cache_tokens)
    if (needed := num_blocks * block_bytes) > free:
        raise StartupError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB is"
            f" free. At most {free // block_bytes * BLOCK_SIZE} tokens fit."
        )
    return num_blocks


def _limits(settings: EngineSettings, adapters: AdapterSettings, on_cpu: bool, stages: int) -> Limits:
    return Limits(
        num_blocks=0,  # known once the largest step that these limits allow has been measured
        max_num_seqs=settings.max_num_seqs,
        max_step_tokens=settings.max_num_batched_tokens or (512 if on_cpu else 8192),
        interleaved_prefill_tokens=settings.interleaved_prefill_tokens or (128 if on_cpu else 2048),
        prefix_caching=settings.enable_prefix_caching,
        max_loras=adapters.max_loras,
        # A CPU step is over when `submit` returns, and a draft or a pipeline's first stage needs the token before it.
        lookahead=not on_cpu and not settings.speculative_ngram and stages == 1,
        stages=stages,
        max_drafts=settings.speculative_ngram,
        max_drafting_seqs=4 if on_cpu else 32,
    )


def _grammar_tokenizer(folder: ModelFolder, vocab_size: int) -> "LLTokenizer":
    from baton_shared.tokenizer.grammar import grammar_tokenizer

    return grammar_tokenizer(folder, read(ModelSettings), vocab_size)


def _warm_up(executor: Executor, limits: Limits, max_model_len: int, member: Leader | Follower | None) -> None:
    """Take one short request through every kernel, so that nothing is left to compile after "ready"."""
    if isinstance(member, Follower):
        member.follow(executor)
        return
    core = Core(Scheduler(replace(limits, max_drafts=0)), executor)
    sampling = Sampling(seed=0, max_tokens=2, top_p=0.9, logprobs=1)
    core.scheduler.add(Sequence(Generate(0, Prompt([0] * min(4, max_model_len - 1)), sampling), max_model_len))
    while core.has_work:
        core.turn()
    if member:
        member.tell(None)
