"""Works out what a model is and what it needs, from its configs and headers alone, or refuses it.

`inspect` is the one way in for start-up, for `baton check`, and for `baton serve` before it downloads weights.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import torch

from baton_engine.cache_groups import CacheGroup, blocks_to_hold, blocks_to_run, tokens_held
from baton_engine.device import check_device_for_ranks, choose_kernels, smaller_weights_advice
from baton_engine.drafting.model import DraftModel
from baton_engine.kernels.interface import Target, storage_dtypes
from baton_engine.loading.architecture import Architecture, CheckpointContents, match_tensors, read_architecture
from baton_engine.loading.estimate import adapter_bytes, block_bytes, parameter_count, read_tensor_headers, weight_bytes
from baton_engine.loading.files import main_dtype
from baton_engine.loading.formats.interface import format_of
from baton_engine.loading.load import describe_files, stated_dtype
from baton_engine.loading.pooling import describe_head
from baton_engine.models.recurrent_spec import RecurrentSpec
from baton_engine.models.sharding import Shard
from baton_engine.models.state_pool import page_bytes
from baton_engine.running.adapters import fit_to_given
from baton_engine.running.device_memory import DeviceMemory
from baton_engine.running.memory import (
    TOWER_OUTPUT_BYTES,
    MemoryBudget,
    checkpoint_interval,
    context_length,
    host_budget,
    pool_blocks,
    state_pages,
)
from baton_engine.scheduling.plan import SchedulerConfig
from baton_engine.scheduling.states import HELD_PAGES, max_running
from baton_engine.sizes import ceil_div, spell_bytes
from baton_shared.errors import StartupError
from baton_shared.machine import free_memory
from baton_shared.model.folder import ModelFolder
from baton_shared.model.headers import TensorInfo
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings

Report: TypeAlias = Callable[[str, str], None]  # takes a topic and what was found

RUNTIME_BYTES = 500_000_000  # Python, torch, the kernels and one step's activations
DEFAULT_DRAFTS = 8  # of a draft model, which stops earlier where more would not pay


@dataclass(frozen=True)
class EngineConfig:
    """Every setting that an engine's size depends on. Those that are left out come from the environment."""

    engine: EngineSettings = field(default_factory=lambda: read(EngineSettings))
    devices: DeviceSettings = field(default_factory=lambda: read(DeviceSettings))
    adapters: AdapterSettings = field(default_factory=lambda: read(AdapterSettings))
    parallel: ParallelSettings = field(default_factory=lambda: read(ParallelSettings))


@dataclass(frozen=True)
class Inspection:
    settings: EngineConfig
    architecture: Architecture
    context: int  # before the size of the KV pool has had its say
    cache_groups: list[CacheGroup]
    tensors: dict[str, TensorInfo]  # empty if the headers cannot be had without a download
    contents: CheckpointContents | None
    stored_dtype: torch.dtype  # of the weights that are not quantized; the config's word if there are no headers
    draft: DraftModel | None

    def choose_kernels(self, stored_dtype: Callable[[], torch.dtype]) -> tuple[str, Target]:
        backend, target = choose_kernels(self.settings.engine, self.settings.devices, stored_dtype)
        # Only on a CPU: a GPU has rounded the keys to the model's type before they reach the pool.
        if self.architecture.family.needs_float32_keys and target.device.type == "cpu":
            target = replace(target, kv_dtype=target.kv_dtype or torch.float32)
        return backend, target

    def adapters_on(self, device: torch.device) -> AdapterSettings:
        adapters = self.settings.adapters
        return adapters if device.type == "cpu" else fit_to_given(adapters, read(ModelSettings).download_dir)

    def scheduler_config(self, device: torch.device, activation_dtype: torch.dtype) -> SchedulerConfig:
        """Its pool has no blocks yet, since their number depends on the largest step that it allows."""
        engine, stages = self.settings.engine, self.settings.parallel.pipeline_parallel_size
        on_cpu, tower = device.type == "cpu", self.architecture.tower
        media_width = self.architecture.spec.hidden_size if tower is None else tower.output_width
        whole_prompts = self.architecture.spec.needs_whole_prompts
        max_drafts = engine.num_speculative_tokens
        if max_drafts is None:
            max_drafts = engine.speculative_ngram or (DEFAULT_DRAFTS if self.draft else 0)
        return SchedulerConfig(
            num_blocks=0,
            max_num_seqs=engine.max_num_seqs,
            max_step_tokens=engine.max_num_batched_tokens or (512 if on_cpu else 8192),
            interleaved_prefill_tokens=engine.interleaved_prefill_tokens or (128 if on_cpu else 2048),
            cache_groups=tuple(group.spec.kind for group in self.cache_groups),
            prefix_caching=engine.enable_prefix_caching and not whole_prompts,
            whole_prompts=whole_prompts,
            max_loras=self.adapters_on(device).max_loras,
            # A CPU step is over when `submit` returns, and a draft or a pipeline's first stage needs the last token.
            async_scheduling=not on_cpu and not max_drafts and stages == 1,
            stages=stages,
            max_drafts=max_drafts,
            max_drafting_seqs=4 if on_cpu else 32,
            cached_media_rows=TOWER_OUTPUT_BYTES // (media_width * activation_dtype.itemsize),
        )

    def with_pools(
        self, config: SchedulerConfig, budget: MemoryBudget, block_bytes: int, page_bytes: int
    ) -> SchedulerConfig:
        """Spend one rank's budget on KV blocks and, if the model has recurrent layers, state pages."""
        budget = budget._replace(allowed=min(budget.allowed, self.settings.engine.max_kv_cache_bytes or budget.allowed))
        config = replace(config, num_blocks=self._pool_blocks(budget, block_bytes))
        if config.whole_prompts:  # Only the steps in flight hold blocks, and each input may leave one partly empty.
            tokens = max(self.context, config.max_step_tokens) + 2 * BLOCK_SIZE * config.max_num_seqs
            useful = max(2, config.stages) * blocks_to_hold(config.cache_groups, tokens)
            config = replace(config, num_blocks=min(config.num_blocks, useful))
        if not any(isinstance(each, RecurrentSpec) for layer in self.architecture.spec.layers for each in layer):
            return config
        config = replace(config, checkpoint_interval=checkpoint_interval(config.cache_groups, block_bytes, page_bytes))
        pages = state_pages(self.settings.engine, budget, config, block_bytes, page_bytes)
        num_blocks = self._pool_blocks(budget.less(pages * page_bytes), block_bytes)
        return replace(config, num_blocks=num_blocks, num_state_pages=pages)

    def _pool_blocks(self, budget: MemoryBudget, block_bytes: int) -> int:
        groups, tower = [group.spec.kind for group in self.cache_groups], self.architecture.tower
        full_context = blocks_to_hold(groups, self.context, 0 if tower is None else tower.cross_keys)
        return pool_blocks(self.settings.engine, budget, groups, block_bytes, full_context)

    def context_length(self, config: SchedulerConfig) -> int:
        return context_length(self.settings.engine.max_model_len, self.context, config)

    def estimate_memory(self, report: Report) -> None:
        """Size the pool as start-up does, but with estimates in place of what it measures. Refuses what cannot fit."""
        engine, parallel = self.settings.engine, self.settings.parallel
        backend, target = self.choose_kernels(lambda: self.stored_dtype)
        device, (dtype, kv_dtype) = target.device, storage_dtypes(backend, target)
        report("Device", f"{device}, with the {backend} back end")
        local_ranks = ceil_div(parallel.world_size, parallel.nnodes)
        if parallel.world_size > 1:
            check_device_for_ranks(device, local_ranks)
            report("Ranks", f"{parallel.world_size}; the figures below are those of the fullest one")

        shards, config = _first_and_last_shards(parallel), self.scheduler_config(device, dtype)
        weights, block, page = self.rank_bytes(device, dtype, kv_dtype)
        per_context = block * blocks_to_run(config.cache_groups, self.context, 0, config.max_chunk_tokens)
        kept = f"{spell_bytes(per_context)} of KV"
        if page:
            kept += f" and {HELD_PAGES} state pages of {spell_bytes(page)}"
        draft_weights, draft_pool = self._draft_bytes(device, dtype, kv_dtype)
        own_weights = weights - draft_weights - draft_pool
        report("Memory", f"{spell_bytes(own_weights)} of weights, and {kept} for each full context")
        if self.draft:
            report("Draft memory", f"{spell_bytes(draft_weights)} of weights, and {spell_bytes(draft_pool)} of KV")

        needed, engines = weights + RUNTIME_BYTES, engine.local_engines * local_ranks
        if device.type == "cpu":
            needed, free = needed * engines, free_memory()
            budget = host_budget(max(0, free - needed), engines)
        else:
            empty = self._device_budget(device, dtype, shards, engines)
            free, budget = empty.free, MemoryBudget(max(0, empty.free - needed), max(0, empty.allowed - needed))
        if (budget.free if engine.kv_cache_tokens else budget.allowed) < block:
            advice = smaller_weights_advice(backend, engine.quantization)
            if device.type != "cpu":
                advice += ", a higher --gpu-memory-utilization, or more GPUs with --tensor-parallel-size"
            raise StartupError(
                f"It needs over {spell_bytes(needed)} to start, and {spell_bytes(free)} is free. {advice}."
            )
        config = self.with_pools(config, budget, block, page)
        tokens = tokens_held(config.cache_groups, config.num_blocks)
        pages = f", beside {config.num_state_pages:,} state pages" if page else ""
        if page and (running := max_running(config.num_state_pages)) < config.max_num_seqs:
            pages += f", which let {running:,} requests run at once"
        report("Free", f"{spell_bytes(free)}, so the KV pool will hold about {tokens:,} tokens{pages}")
        self.context_length(config)

    def rank_bytes(self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype) -> tuple[int, int, int]:
        """What the fullest rank takes for its weights with all of any draft model, for a KV block and for a page."""
        shards, quantization = _first_and_last_shards(self.settings.parallel), self.settings.engine.quantization
        weights = sum(self._draft_bytes(device, dtype, kv_dtype)) + max(
            weight_bytes(self.architecture, self.contents, self.tensors, dtype, quantization, device, shard)
            for shard in shards
        )
        block = max(block_bytes(self.architecture.spec, self.cache_groups, kv_dtype, shard) for shard in shards)
        return weights, block, max(page_bytes(self.architecture.spec, shard) for shard in shards)

    def _draft_bytes(self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype) -> tuple[int, int]:
        """Of the draft model's weights and of its own KV pool."""
        if self.draft is None:
            return 0, 0
        config = self.scheduler_config(device, dtype)
        return self.draft.weight_bytes(device, dtype), self.draft.pool_bytes(config, kv_dtype)

    def _device_budget(
        self, device: torch.device, dtype: torch.dtype, shards: list[Shard], engines: int
    ) -> MemoryBudget:
        """With no weights on the device yet."""
        memory, adapters = DeviceMemory(device, self.settings.devices, engines), self.adapters_on(device)
        spec = self.architecture.spec
        memory.keep_for_adapters(adapters, max(adapter_bytes(spec, dtype, shard, adapters) for shard in shards))
        if self.architecture.tower is not None:
            memory.keep_for_tower_outputs()
        return memory.left_for_pool(lambda: 0)


def inspect(folder: ModelFolder, settings: EngineConfig, report: Report = lambda topic, finding: None) -> Inspection:
    """Touches no device and downloads no weights. Each finding is reported as it is made, before any refusal."""
    architecture = read_architecture(folder)
    spec = architecture.spec
    size = f"{parameter_count(spec) / 1e6:,.1f} million parameters in {len(spec.layers)} layers"
    report("Family", f"{architecture.family.title}, {size} ({folder.config_file})")
    report("Decoder", "fallback, through transformers" if architecture.is_fallback else "native")
    if architecture.is_fallback:
        _check_fallback_settings(folder, settings)
    if folder.pooling:
        report("Task", describe_head(spec, folder.pooling))
        if folder.settings.speculative_model:
            raise StartupError(f"{folder.name} generates no text, so leave out --speculative-model.")
        # The other two flags are defaults for all of a server's models, and are meant for those that generate.
        settings = replace(settings, engine=replace(settings.engine, speculative_ngram=0, num_speculative_tokens=None))
    if architecture.text_only_because:
        report("Media", f"none: {architecture.text_only_because}")
    context = architecture.context(settings.engine.max_model_len)
    report("Context", f"{context:,} tokens")
    _first_and_last_shards(settings.parallel)[0].check(spec)

    tensors = read_tensor_headers(folder, architecture) or {}
    contents = match_tensors(folder, architecture, tensors) if tensors else None
    report("Weights", describe_files(folder, contents))
    stored_dtype = main_dtype(tensors) if tensors else stated_dtype(folder)
    kind = (folder.gguf and folder.gguf.file_type) or str(stored_dtype).removeprefix("torch.")
    if tensors:
        report("Tensors", f"all {len(tensors)} accounted for, {kind}")
    elif folder.has_random_weights:
        report("Tensors", f"made as the config says, {kind}")
    else:
        report("Tensors", f"not checked, since their headers cannot be fetched alone; the config says {kind}")
    report("Quantization", _describe_quantization(architecture, contents, tensors, settings.engine))
    if draft := DraftModel.inspect(folder, context, spec.vocab_size, settings.engine):
        report("Draft model", draft.describe())
    groups = spec.cache_groups(context)
    return Inspection(settings, architecture, context, groups, tensors, contents, stored_dtype, draft)


def _check_fallback_settings(folder: ModelFolder, settings: EngineConfig) -> None:
    cause = f"{folder.name} would be served by the transformers fallback, which"
    if settings.parallel.world_size > 1:
        raise StartupError(
            f"{cause} runs on one device. Leave out --tensor-parallel-size and --pipeline-parallel-size."
        )
    if settings.devices.deterministic:
        raise StartupError(f"{cause} cannot promise the same answer in any batch. Leave out --deterministic.")


def _describe_quantization(
    architecture: Architecture,
    contents: CheckpointContents | None,
    tensors: dict[str, TensorInfo],
    engine: EngineSettings,
) -> str:
    held = defaultdict(list)
    expected = contents.layout.checkpoint_tensors(contents.spec.weight_specs()) if contents else []
    for stored in expected:
        held[format_of(architecture.formats, stored, tensors)].append(stored)
    found = [weight_format.describe(weights, tensors) for weight_format, weights in held.items() if weight_format]
    if engine.quantization:
        found.append(f"{engine.quantization} while loading")
    return "; ".join(found) or "none"


def _first_and_last_shards(parallel: ParallelSettings) -> list[Shard]:
    """Of each stage. One of these is the fullest rank."""
    tp_size, pp_size = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    return [
        Shard(tp_rank, tp_size, pp_rank, pp_size, parallel.enable_expert_parallel)
        for pp_rank in range(pp_size)
        for tp_rank in {0, tp_size - 1}
    ]
