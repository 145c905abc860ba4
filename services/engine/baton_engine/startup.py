"""Builds a working engine from the settings: kernels, weights, buffers, the KV pool and the scheduler."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import torch

from baton_engine.cache_groups import tokens_held
from baton_engine.core import EngineCore
from baton_engine.device import choose_device, smaller_weights_advice
from baton_engine.inspection import EngineConfig, inspect
from baton_engine.kernels import create_kernels
from baton_engine.kernels.self_check import SelfCheck
from baton_engine.loading import LoadOptions, checkpoint_dtype, load_model
from baton_engine.models.interface import Model
from baton_engine.models.sharding import Communicator
from baton_engine.parallel.collectives import TorchCommunicator
from baton_engine.parallel.executor import executor_for
from baton_engine.parallel.follower import Follower
from baton_engine.parallel.leader import Leader
from baton_engine.parallel.rank_runner import OutOfMemoryGuard, RankRunner
from baton_engine.running.device_memory import DeviceMemory, device_memory
from baton_engine.running.grammars import GrammarWorkers
from baton_engine.running.memory import MemoryBudget, host_budget
from baton_engine.running.runner import Capacity, ModelRunner, translate_oom
from baton_engine.running.warm_up import WarmUp
from baton_engine.scheduling.plan import Executor, OutOfMemory, RanksDiverged, SchedulerConfig
from baton_engine.scheduling.pooling import EmbedCall
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.scheduling.sequence import Sequence
from baton_engine.sizes import spell_bytes
from baton_shared.errors import StartupError
from baton_shared.machine import free_memory
from baton_shared.messages.engine import TEXT_TASKS, Embed, EngineInfo, Generate, Sampling
from baton_shared.messages.pooling import EncodedInput
from baton_shared.messages.prompt import Prompt
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.parallel import ParallelSettings

if TYPE_CHECKING:
    from llguidance import LLTokenizer

log = logging.getLogger(__name__)

MOST_LOGPROBS = 1024  # the kernels find the best tokens one by one, and the whole batch waits for that


def start_engine(
    folder: ModelFolder,
    settings: EngineSettings,
    adapters: AdapterSettings | None = None,
    on_progress: Callable[[], None] = lambda: None,
    devices: DeviceSettings | None = None,
    group: TorchCommunicator | None = None,
) -> tuple[EngineCore, EngineInfo]:
    """In a group every rank calls this. A follower then hands the core's executor to `Follower.follow`."""
    comm, member = group or Communicator(), group.member if group else None
    adapters, devices = adapters or AdapterSettings(), devices or read(DeviceSettings)
    parallel = ParallelSettings(
        comm.shard.tp_size, comm.shard.pp_size, enable_expert_parallel=comm.shard.expert_parallel
    )
    inspection = inspect(folder, EngineConfig(settings, devices, adapters, parallel))
    backend, target = inspection.choose_kernels(partial(checkpoint_dtype, folder))
    torch.set_num_threads(target.threads)
    kernels = create_kernels(backend, target)
    if self_check := SelfCheck(kernels) if backend == "triton" else None:
        kernels = self_check.kernels
    guard = OutOfMemoryGuard(kernels)
    if group:
        kernels = guard.kernels
    adapters = comm.all_gather_object(inspection.adapters_on(target.device), AdapterSettings)[0]  # the leader's
    config = inspection.scheduler_config(target.device, kernels.activation_dtype)
    with _must_fit(target.device, smaller_weights_advice(backend, settings.quantization)):
        memory = device_memory(target.device, devices, settings.local_engines)
        model = load_model(folder, kernels, _load_options(settings, adapters, target.dtype, comm))
        capacity = _capacity(config, inspection.context)
        grammars = GrammarWorkers(partial(_grammar_tokenizer, folder, model.vocab_size), model.vocab_size)
        # Neither gloo nor the torch operations of the fallback can be captured.
        capture = not (
            devices.enforce_eager or inspection.architecture.is_fallback or (group and target.device.type == "cpu")
        )
        make_runner = partial(RankRunner, group, guard) if group else ModelRunner
        runner = make_runner(model, kernels, capacity, grammars, on_progress, capture)

        # The kernels and graphs of steps with adapters are made now, so that no stream has to wait for them later.
        with_adapters = adapters.are_expected and bool(memory or self_check)
        if with_adapters:
            _reserve_adapters(model)
        warm_up = WarmUp(runner, model, kernels, capacity, comm, with_adapters)
        if self_check:
            warm_up.check_kernels(self_check)
        draft, drafter = None if isinstance(member, Follower) else inspection.draft, None
        if draft:
            drafter = draft.start(kernels, target.dtype, config, grammars, capture=bool(runner.buckets))
        budget = _measure_budget(memory, warm_up, model, comm, settings)
        if draft and memory is None:  # Host memory counts as free until it is touched.
            budget = budget.less(draft.pool_bytes(config, kernels.kv_dtype))
        config = inspection.with_pools(config, budget, model.block_bytes, model.page_bytes)
        # Block and page ids are common to all ranks, so each pool is that of the rank with the least memory.
        blocks, pages = (min(comm.all_gather_object(own, int)) for own in (config.num_blocks, config.num_state_pages))
        config = replace(config, num_blocks=blocks, num_state_pages=pages)
        max_model_len = inspection.context_length(config)
        warm_up.allocate_pool(config.num_blocks, config.num_state_pages)
        if self_check:
            warm_up.capture_graphs()

        executor = executor_for(runner, member) if member else runner
        _run_one_request(executor, config, max_model_len, member, model.pools)
    log.info(
        "%s back end on %s; the context is %d tokens and the KV pool holds %d (%s)",
        kernels.name,
        f"{target.threads} threads" if target.device.type == "cpu" else target.device,
        max_model_len,
        tokens_held(config.cache_groups, config.num_blocks),
        spell_bytes(config.num_blocks * model.block_bytes),
    )
    if pages:
        log.info("The recurrent layers have %d state pages (%s)", pages, spell_bytes(pages * model.page_bytes))
    tasks = model.tower.tasks if model.tower else TEXT_TASKS
    info = EngineInfo(
        backend=kernels.name,
        fallbacks=list(dict.fromkeys(chain(*comm.all_gather_object(kernels.fallbacks, list[str])))),
        max_model_len=max_model_len,
        vocab_size=model.vocab_size,
        num_blocks=config.num_blocks,
        kv_cache_tokens=tokens_held(config.cache_groups, config.num_blocks),
        max_num_seqs=config.max_num_seqs,
        tasks=frozenset([folder.pooling.task]) if folder.pooling else tasks,
        max_logprobs=settings.max_logprobs if 0 <= settings.max_logprobs < MOST_LOGPROBS else MOST_LOGPROBS,
        bfloat16_products=kernels.bfloat16_products,
        pooled_size=inspection.architecture.spec.pooled_size,
    )
    return EngineCore(Scheduler(config, drafter), executor, 2 if config.async_scheduling else config.stages), info


def connect_ranks(member: Leader | Follower, settings: EngineSettings, devices: DeviceSettings) -> TorchCommunicator:
    device = choose_device(devices.device, settings.backend, devices.local_rank)
    return TorchCommunicator(member, device, ordered=device.type == "cpu" or devices.deterministic)


@contextmanager
def _must_fit(device: torch.device, advice: str) -> Iterator[None]:
    try:
        with translate_oom():
            yield
    except (OutOfMemory, RanksDiverged):
        raise StartupError(
            f"The model and its largest step do not fit in the memory of {device}. {advice}, a lower"
            " --max-num-batched-tokens or --max-num-seqs, or more devices with --tensor-parallel-size. Other programs"
            " may hold some of the memory."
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


def _reserve_adapters(model: Model) -> None:
    size = spell_bytes(model.adapter_bytes)
    try:
        model.load_random_adapter()
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The weights fit on the device, but {size} more for adapters does not. Lower --max-loras or"
            " --max-lora-rank."
        ) from None
    log.info("Adapters take %s; a lower --max-loras or --max-lora-rank needs less", size)


def _capacity(config: SchedulerConfig, max_model_len: int) -> Capacity:
    max_sample_rows = config.max_num_seqs + config.max_drafts * config.max_drafting_seqs
    max_rows = max(config.max_step_tokens, max_model_len) if config.whole_prompts else config.max_step_tokens
    return Capacity(max_rows, max_sample_rows, config.max_num_seqs, max_model_len)


def _measure_budget(
    memory: DeviceMemory | None, warm_up: WarmUp, model: Model, comm: Communicator, settings: EngineSettings
) -> MemoryBudget:
    # Every rank keeps the outputs of the leader's tower. Asking also waits until all have loaded their weights.
    has_tower = any(comm.all_gather_object(model.tower is not None, bool))
    if memory is None:
        return host_budget(free_memory(), settings.local_engines)
    if has_tower:
        memory.keep_for_tower_outputs()
    return memory.left_for_pool(warm_up.reach_peak)


def _grammar_tokenizer(folder: ModelFolder, vocab_size: int) -> "LLTokenizer":
    from baton_shared.tokenizer.grammar import grammar_tokenizer

    return grammar_tokenizer(folder, vocab_size)


def _run_one_request(
    executor: Executor, config: SchedulerConfig, max_model_len: int, member: Leader | Follower | None, pools: bool
) -> None:
    """Take one short request through every kernel, so that nothing is left to compile after "ready"."""
    if isinstance(member, Follower):
        member.follow(executor)
        return
    core = EngineCore(Scheduler(replace(config, max_drafts=0)), executor)
    sampling = Sampling(seed=0, max_tokens=2, top_p=0.9, logprobs=1)
    token_ids = [0] * min(4, max_model_len - 1)
    if pools:
        core.scheduler.embed_queue.add(EmbedCall(Embed(0, [EncodedInput(token_ids)])))
    else:
        core.scheduler.add(Sequence(Generate(0, Prompt(token_ids), sampling), max_model_len))
    while core.has_work:
        core.step()
    if member:
        member.broadcast(None)
