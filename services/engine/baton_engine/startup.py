"""Builds a working engine from the settings: kernels, weights, buffers, the KV pool and the scheduler."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import torch

from baton_engine.core import EngineCore
from baton_engine.device import choose_device, choose_kernels
from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Kernels, Target
from baton_engine.loading import LoadOptions, checkpoint_dtype, load_model
from baton_engine.models.interface import Model
from baton_engine.models.sharding import Communicator
from baton_engine.parallel.collectives import TorchCommunicator
from baton_engine.parallel.executor import executor_for
from baton_engine.parallel.follower import Follower
from baton_engine.parallel.leader import Leader
from baton_engine.parallel.rank_runner import RankRunner
from baton_engine.running.device_memory import DeviceMemory, device_memory
from baton_engine.running.grammars import GrammarCache
from baton_engine.running.memory import TOWER_OUTPUT_BYTES, MemoryBudget, context_length, host_budget, pool_blocks
from baton_engine.running.runner import Capacity, ModelRunner, within_memory
from baton_engine.running.warm_up import WarmUp
from baton_engine.scheduling.plan import Executor, OutOfMemory, RanksDiverged
from baton_engine.scheduling.scheduler import Scheduler, SchedulerConfig
from baton_engine.scheduling.sequence import Sequence
from baton_engine.sizes import spell_bytes
from baton_shared.errors import StartupError
from baton_shared.machine import free_memory
from baton_shared.messages.engine import EngineInfo, Generate, Sampling
from baton_shared.messages.prompt import Prompt
from baton_shared.model.folder import ModelFolder
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings

if TYPE_CHECKING:
    from llguidance import LLTokenizer

log = logging.getLogger(__name__)


def start_engine(
    folder: ModelFolder,
    settings: EngineSettings,
    adapters: AdapterSettings | None = None,
    on_progress: Callable[[], None] = lambda: None,
    devices: DeviceSettings | None = None,
    group: TorchCommunicator | None = None,
) -> tuple[EngineCore, EngineInfo]:
    """In a group every rank calls this. A follower then hands the core's executor to `Follower.follow`."""
    comm = group or Communicator()
    adapters, devices = adapters or AdapterSettings(), devices or read(DeviceSettings)
    backend, target = choose_kernels(settings, devices, partial(checkpoint_dtype, folder))
    torch.set_num_threads(target.threads)
    kernels = create_kernels(backend, target)
    with _must_fit(target.device):
        memory = device_memory(target.device, devices, settings.local_engines)
        model = load_model(folder, kernels, _load_options(settings, adapters, target.dtype, comm))
        limits = _limits(settings, adapters, model, kernels, comm.shard.pp_size)
        capacity = _capacity(limits, settings.max_model_len or model.max_positions)
        grammars = GrammarCache(partial(_grammar_tokenizer, folder, model.vocab_size), model.vocab_size)
        capture = not devices.enforce_eager and not (group and target.device.type == "cpu")  # gloo cannot be captured
        runner = (partial(RankRunner, group) if group else ModelRunner)(
            model, kernels, capacity, grammars, on_progress, capture
        )

        warm_up = WarmUp(runner, model, kernels, capacity, comm)
        if backend == "triton":
            warm_up.check_kernels()
        budget = _measure_budget(memory, warm_up, model, comm, adapters, settings.local_engines)
        own_blocks = pool_blocks(settings, budget, model.block_bytes, capacity.max_model_len + model.cross_keys)
        limits = replace(limits, num_blocks=min(comm.all_gather_object(own_blocks, int)))
        max_model_len = context_length(settings.max_model_len, model.max_positions, limits.num_blocks)
        warm_up.allocate_pool(limits.num_blocks)
        if backend == "triton":
            warm_up.capture_graphs()

        executor = executor_for(runner, group.member) if group else runner
        _run_one_request(executor, limits, max_model_len, group.member if group else None)
    core = EngineCore(Scheduler(limits), executor, max_in_flight=2 if limits.async_scheduling else limits.stages)
    return core, _report(model, kernels, target, limits, max_model_len, comm)


def connect_ranks(member: Leader | Follower, settings: EngineSettings, devices: DeviceSettings) -> TorchCommunicator:
    device = choose_device(devices.device, settings.backend, devices.local_rank)
    return TorchCommunicator(member, device, ordered=device.type == "cpu" or devices.deterministic)


@contextmanager
def _must_fit(device: torch.device) -> Iterator[None]:
    try:
        with within_memory():
            yield
    except (OutOfMemory, RanksDiverged):
        raise StartupError(
            f"The model and its largest step do not fit in the memory of {device}. Free it of other programs, or try"
            " --quantization int8, a lower --max-num-batched-tokens or --max-num-seqs, or more devices with"
            " --tensor-parallel-size."
        ) from None


def _load_options(
    settings: EngineSettings, adapters: AdapterSettings, dtype: torch.dtype, comm: Communicator
) -> LoadOptions:
    return LoadOptions(
        dtype=dtype,
        quantization=settings.quantization,
        max_model_len=settings.max_model_len,
        max_loras=adapters.max_loras,
        max_lora_rank=adapters.max_lora_rank,
        comm=comm,
    )


def _limits(
    settings: EngineSettings, adapters: AdapterSettings, model: Model, kernels: Kernels, stages: int
) -> SchedulerConfig:
    on_cpu = kernels.device.type == "cpu"
    return SchedulerConfig(
        num_blocks=0,  # known once the largest step that these limits allow has been measured
        max_num_seqs=settings.max_num_seqs,
        max_step_tokens=settings.max_num_batched_tokens or (512 if on_cpu else 8192),
        interleaved_prefill_tokens=settings.interleaved_prefill_tokens or (128 if on_cpu else 2048),
        prefix_caching=settings.enable_prefix_caching,
        max_loras=adapters.max_loras,
        # A CPU step is over when `submit` returns, and a draft or a pipeline's first stage needs the token before it.
        async_scheduling=not on_cpu and not settings.speculative_ngram and stages == 1,
        stages=stages,
        max_drafts=settings.speculative_ngram,
        max_drafting_seqs=4 if on_cpu else 32,
        cached_media_rows=TOWER_OUTPUT_BYTES // (model.hidden_size * kernels.activation_dtype.itemsize),
    )


def _capacity(limits: SchedulerConfig, max_model_len: int) -> Capacity:
    max_sample_rows = limits.max_num_seqs + limits.max_drafts * limits.max_drafting_seqs
    return Capacity(limits.max_step_tokens, max_sample_rows, limits.max_num_seqs, max_model_len)


def _measure_budget(
    memory: DeviceMemory | None,
    warm_up: WarmUp,
    model: Model,
    comm: Communicator,
    adapters: AdapterSettings,
    local_engines: int,
) -> MemoryBudget:
    # Every rank keeps the outputs of the leader's tower. Asking also waits until all have loaded their weights.
    has_tower = any(comm.all_gather_object(model.tower is not None, bool))
    if memory is None:
        return host_budget(free_memory(), local_engines)
    memory.keep_for_adapters(adapters, model.adapter_bytes)
    if has_tower:
        memory.keep_for_tower_outputs()
    return memory.left_for_pool(warm_up.reach_peak)


def _grammar_tokenizer(folder: ModelFolder, vocab_size: int) -> "LLTokenizer":
    from baton_shared.tokenizer.grammar import grammar_tokenizer

    return grammar_tokenizer(folder, vocab_size)


def _run_one_request(
    executor: Executor, limits: SchedulerConfig, max_model_len: int, member: Leader | Follower | None
) -> None:
    """Take one short request through every kernel, so that nothing is left to compile after "ready"."""
    if isinstance(member, Follower):
        member.follow(executor)
        return
    core = EngineCore(Scheduler(replace(limits, max_drafts=0)), executor)
    sampling = Sampling(seed=0, max_tokens=2, top_p=0.9, logprobs=1)
    core.scheduler.add(Sequence(Generate(0, Prompt([0] * min(4, max_model_len - 1)), sampling), max_model_len))
    while core.has_work:
        core.step()
    if member:
        member.broadcast(None)


def _report(
    model: Model, kernels: Kernels, target: Target, limits: SchedulerConfig, max_model_len: int, comm: Communicator
) -> EngineInfo:
    """Say what has started: to the log, and in the result to the APIs."""
    log.info(
        "%s back end on %s; the context is %d tokens and the KV pool holds %d (%s)",
        kernels.name,
        f"{target.threads} threads" if target.device.type == "cpu" else target.device,
        max_model_len,
        limits.num_blocks * BLOCK_SIZE,
        spell_bytes(limits.num_blocks * model.block_bytes),
    )
    return EngineInfo(
        backend=kernels.name,
        fallbacks=list(dict.fromkeys(chain(*comm.all_gather_object(kernels.fallbacks, list[str])))),
        max_model_len=max_model_len,
        vocab_size=model.vocab_size,
        num_blocks=limits.num_blocks,
        max_num_seqs=limits.max_num_seqs,
        needs_audio=model.tower is not None and model.tower.is_essential,
    )
