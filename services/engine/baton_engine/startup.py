"""Builds a working engine from the settings: kernels, weights, buffers, the KV pool and the scheduler."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from baton_engine.core import Core
from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Target
from baton_engine.loading import LoadOptions, checkpoint_dtype, load_model
from baton_engine.running.grammars import Grammars
from baton_engine.running.memory import HOST_SHARE, context_length, pool_blocks
from baton_engine.running.runner import Capacity, Runner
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
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings

if TYPE_CHECKING:
    from llguidance import LLTokenizer

log = logging.getLogger(__name__)

DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}


def start_engine(
    folder: ModelFolder,
    settings: EngineSettings,
    adapters: AdapterSettings | None = None,
    advance: Callable[[], None] = lambda: None,
) -> tuple[Core, EngineInfo]:
    adapters = adapters or AdapterSettings()
    threads = settings.threads or max(1, usable_cores() // settings.local_engines)
    torch.set_num_threads(threads)
    dtype = DTYPES.get(settings.dtype) or checkpoint_dtype(folder)
    target = Target(torch.device("cpu"), dtype, threads)
    kernels = create_kernels("cpu" if settings.backend == "auto" else settings.backend, target)
    options = LoadOptions(
        dtype=dtype,
        quantization=settings.quantization,
        max_model_len=settings.max_model_len,
        max_loras=adapters.max_loras,
        max_lora_rank=adapters.max_lora_rank,
    )
    model = load_model(folder, kernels, options)

    longest = settings.max_model_len or model.max_positions
    if settings.kv_cache_tokens:
        num_blocks = blocks_for(settings.kv_cache_tokens)
        if (needed := num_blocks * model.block_bytes) > (free := free_memory()):
            raise StartupError(
                f"--kv-cache-tokens {settings.kv_cache_tokens} needs {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB is"
                f" free. At most {free // model.block_bytes * BLOCK_SIZE} tokens fit."
            )
    else:
        room = int(HOST_SHARE * free_memory()) // settings.local_engines
        num_blocks = pool_blocks(room, model.block_bytes, settings.max_num_seqs, longest)
    max_model_len = context_length(settings.max_model_len, model.max_positions, num_blocks)
    model.allocate_cache(num_blocks)

    limits = _limits(settings, adapters, num_blocks, on_cpu=kernels.device.type == "cpu")
    max_sample_rows = limits.max_num_seqs + limits.max_drafts * limits.max_drafting_seqs
    capacity = Capacity(limits.max_step_tokens, max_sample_rows, limits.max_num_seqs, max_model_len)
    grammars = Grammars(partial(_grammar_tokenizer, folder, model.vocab_size), model.vocab_size)
    runner = Runner(model, kernels, capacity, grammars, advance)
    _warm_up(runner, limits, max_model_len)
    log.info(
        "%s back end on %d threads; the context is %d tokens and the KV pool holds %d (%.1f GB)",
        *(kernels.name, threads, max_model_len, num_blocks * BLOCK_SIZE, num_blocks * model.block_bytes / 1e9),
    )
    info = EngineInfo(kernels.name, kernels.fallbacks, max_model_len, model.vocab_size, num_blocks, limits.max_num_seqs)
    return Core(Scheduler(limits), runner, max_in_flight=2 if limits.lookahead else 1), info


def _limits(settings: EngineSettings, adapters: AdapterSettings, num_blocks: int, on_cpu: bool) -> Limits:
    return Limits(
        num_blocks=num_blocks,
        max_num_seqs=settings.max_num_seqs,
        max_step_tokens=settings.max_num_batched_tokens or (512 if on_cpu else 8192),
        interleaved_prefill_tokens=settings.interleaved_prefill_tokens or (128 if on_cpu else 2048),
        prefix_caching=settings.enable_prefix_caching,
        max_loras=adapters.max_loras,
        # A CPU step is over when `submit` returns, and a draft needs the token before it.
        lookahead=not on_cpu and not settings.speculative_ngram,
        max_drafts=settings.speculative_ngram,
        max_drafting_seqs=4 if on_cpu else 32,
    )


def _grammar_tokenizer(folder: ModelFolder, vocab_size: int) -> "LLTokenizer":
    from baton_shared.tokenizer.grammar import grammar_tokenizer

    return grammar_tokenizer(folder, read(ModelSettings), vocab_size)


def _warm_up(runner: Runner, limits: Limits, max_model_len: int) -> None:
    """Take one short request through every kernel, so that nothing is left to compile after "ready"."""
    core = Core(Scheduler(replace(limits, max_drafts=0)), runner)
    sampling = Sampling(seed=0, max_tokens=2, top_p=0.9, logprobs=1)
    core.scheduler.add(Sequence(Generate(0, Prompt([0] * min(4, max_model_len - 1)), sampling), max_model_len))
    while core.has_work:
        core.turn()
