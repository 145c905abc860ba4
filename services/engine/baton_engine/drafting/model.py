"""Checks a draft model against the model that it drafts for, counts its memory, and starts it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from baton_engine.cache_groups import CacheGroup, blocks_for
from baton_engine.drafting.cache import PAGES_PER_SLOT, DraftLimits
from baton_engine.drafting.drafter import MAX_CATCH_UP_TOKENS, MAX_SAMPLED_ROWS, ModelDrafter
from baton_engine.kernels.interface import Kernels
from baton_engine.loading import LoadOptions, load_model
from baton_engine.loading.architecture import Architecture, CheckpointContents, match_tensors, read_architecture
from baton_engine.loading.estimate import block_bytes, parameter_count, read_tensor_headers, weight_bytes
from baton_engine.loading.weights import Quantization
from baton_engine.models.sharding import Communicator, Shard
from baton_engine.models.state_pool import page_bytes
from baton_engine.running.grammars import GrammarWorkers
from baton_engine.running.runner import Capacity, ModelRunner
from baton_engine.running.warm_up import WarmUp
from baton_engine.scheduling.plan import SchedulerConfig
from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder, open_draft_model
from baton_shared.model.headers import TensorInfo
from baton_shared.settings.engine import EngineSettings
from baton_shared.tokenizer.load import load_tokenizer

MAX_POOL_TOKENS = 32_768  # in the draft model's KV pool, for all sequences together
MAX_EXTRA_TOKENS = 512  # that one vocabulary may have beyond the other's end


@dataclass(frozen=True)
class DraftModel:
    """What the config and the headers say. In a group of ranks, the leader holds all of it."""

    folder: ModelFolder
    architecture: Architecture
    tensors: dict[str, TensorInfo]
    contents: CheckpointContents | None
    context: int
    vocab_size: int  # the model's
    settings: EngineSettings

    @staticmethod
    def inspect(
        model: ModelFolder, model_context: int, vocab_size: int, settings: EngineSettings
    ) -> "DraftModel | None":
        """None without --speculative-model."""
        with _blamed_on_the_flag():
            if (folder := open_draft_model(model.settings)) is None:
                return None
            _check_vocabulary(folder, model)
            architecture = read_architecture(folder)
            if folder.pooling or architecture.is_fallback:
                why = "it generates no text" if folder.pooling else "only the transformers fallback could run it"
                raise StartupError(f"{folder.name} cannot draft, since {why}. Choose another draft model.")
            tensors = read_tensor_headers(folder, architecture) or {}
            contents = match_tensors(folder, architecture, tensors) if tensors else None
        context = min(architecture.spec.max_positions, model_context, settings.kv_cache_tokens or MAX_POOL_TOKENS)
        return DraftModel(folder, architecture, tensors, contents, min(context, MAX_POOL_TOKENS), vocab_size, settings)

    def describe(self) -> str:
        size = f"{parameter_count(self.architecture.spec) / 1e6:,.1f} million parameters"
        return f"{self.folder.name} ({self.architecture.family.title}, {size}), for the first {self.context:,} tokens"

    def weight_bytes(self, device: torch.device, dtype: torch.dtype) -> int:
        quantization = self._quantization(device)
        return weight_bytes(self.architecture, self.contents, self.tensors, dtype, quantization, device, Shard())

    def pool_bytes(self, config: SchedulerConfig, kv_dtype: torch.dtype) -> int:
        limits, spec = self._limits(config), self.architecture.spec
        blocks = limits.num_blocks * limits.num_groups * block_bytes(spec, self._groups, kv_dtype, Shard())
        return blocks + PAGES_PER_SLOT * limits.num_slots * page_bytes(spec, Shard())

    def start(
        self, kernels: Kernels, dtype: torch.dtype, config: SchedulerConfig, grammars: GrammarWorkers, capture: bool
    ) -> ModelDrafter:
        limits = self._limits(config)
        with _blamed_on_the_flag():
            options = LoadOptions(dtype, self._quantization(kernels.device), self.context)
            model = load_model(self.folder, kernels, options)
        capacity = Capacity(MAX_CATCH_UP_TOKENS, MAX_SAMPLED_ROWS * limits.num_slots, limits.num_slots, self.context)
        runner = ModelRunner(model, kernels, capacity, grammars, capture=capture)
        warm_up = WarmUp(runner, model, kernels, capacity, Communicator(), with_adapters=False)
        warm_up.allocate_pool(limits.num_blocks * limits.num_groups, PAGES_PER_SLOT * limits.num_slots)
        if kernels.name == "triton":
            warm_up.capture_graphs()
        return ModelDrafter(runner, limits, tries_lookup=self.settings.speculative_ngram > 0)

    @property
    def _groups(self) -> list[CacheGroup]:
        return self.architecture.spec.cache_groups(self.context)

    def _limits(self, config: SchedulerConfig) -> DraftLimits:
        num_slots, spec = min(config.max_drafting_seqs, config.max_num_seqs), self.architecture.spec
        num_tokens = min(num_slots * self.context, self.settings.kv_cache_tokens or MAX_POOL_TOKENS, MAX_POOL_TOKENS)
        return DraftLimits(
            num_slots=num_slots,
            num_blocks=blocks_for(num_tokens),
            num_groups=len(self._groups),
            context=self.context,
            vocab_size=min(spec.vocab_size, self.vocab_size),
            is_recurrent=page_bytes(spec, Shard()) > 0,
            prefix_caching=config.prefix_caching,
        )

    def _quantization(self, device: torch.device) -> Quantization:
        """On a CPU its step costs what its weights take to read, and its rounding changes no answer."""
        return "int8" if device.type == "cpu" else self.settings.quantization


def _check_vocabulary(draft: ModelFolder, model: ModelFolder) -> None:
    """Special tokens may differ, as they do between the sizes and the fine-tunes of one family."""
    drafts, models = (load_tokenizer(folder).vocabulary for folder in (draft, model))
    special = {*drafts.special_ids.values(), *models.special_ids.values()}
    pairs = enumerate(zip(drafts.token_bytes, models.token_bytes, strict=False))
    different = next((token for token, (one, other) in pairs if one != other and token not in special), None)
    if different is not None:
        fault = f"token {different} is {drafts.decode([different])!r:.40}, not {models.decode([different])!r:.40}"
    elif abs(len(drafts.token_bytes) - len(models.token_bytes)) > MAX_EXTRA_TOKENS:
        fault = f"it has {len(drafts.token_bytes):,} tokens, not {len(models.token_bytes):,}"
    else:
        return
    raise StartupError(
        f"{draft.name} has another vocabulary than {model.name}: {fault}. Choose a small model of the same family."
    )


@contextmanager
def _blamed_on_the_flag() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--speculative-model: {error}") from None
