"""Builds a model from a folder: the config, then the headers, and only if both are in order, the weights."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from baton_engine.kernels.interface import Kernels
from baton_engine.loading.adapters import AdapterReader
from baton_engine.loading.architecture import Architecture, CheckpointContents, match_tensors, read_architecture
from baton_engine.loading.base_checkpoint import BaseCheckpoint
from baton_engine.loading.files import FLOATS, TensorFiles, main_dtype
from baton_engine.loading.formats.gguf_rewrites import GgufTensors
from baton_engine.loading.pooling import load_pooler
from baton_engine.loading.progress import progress
from baton_engine.loading.random_files import RANDOM_NOTICE, RandomFiles
from baton_engine.loading.weights import CheckpointWeights, Quantization
from baton_engine.models.decoder import Decoder
from baton_engine.models.fallback.spec import FallbackSpec
from baton_engine.models.interface import Model
from baton_engine.models.sharding import Communicator, Shard
from baton_shared.model.folder import ModelFolder, fetch_weights
from baton_shared.model.weight_files import stored_sets
from baton_shared.settings.adapters import AdapterSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadOptions:
    dtype: torch.dtype = torch.float32  # of the weights that are not quantized
    quantization: Quantization = None
    max_model_len: int | None = None
    max_loras: int = AdapterSettings.max_loras
    max_lora_rank: int = AdapterSettings.max_lora_rank
    comm: Communicator = field(default_factory=Communicator)


def stated_dtype(folder: ModelFolder) -> torch.dtype:
    """The config's word, for when the tensors cannot be asked."""
    stated = getattr(torch, str(folder.config.get("dtype") or folder.config.get("torch_dtype")), None)
    return stated if stated in (torch.float16, torch.bfloat16) else torch.float32


def checkpoint_dtype(folder: ModelFolder) -> torch.dtype:
    """The type that the checkpoint's unquantized weights are stored in. It downloads them."""
    if folder.has_random_weights:
        return stated_dtype(folder)
    return main_dtype(TensorFiles(fetch_weights(folder)).tensors)


def load_model(folder: ModelFolder, kernels: Kernels, options: LoadOptions) -> Model:
    architecture = read_architecture(folder)
    context, shard = architecture.context(options.max_model_len), options.comm.shard
    shard.check(architecture.spec)
    paths = fetch_weights(folder)
    started = time.monotonic()
    files, contents = _open_checkpoint(folder, architecture, paths, shard)
    log.info("Loading %s as %s from %s", folder.name, architecture.family.title, describe_files(folder, contents))
    if folder.has_random_weights:
        log.warning(RANDOM_NOTICE)
    for notice in notices(architecture, kernels.activation_dtype):
        log.warning("%s", notice)
    spec = contents.spec
    if spec.rounds_embedding_scale:
        spec = replace(spec, embedding_scale=torch.tensor(spec.embedding_scale, dtype=options.dtype).item())

    weight_specs = spec.weight_specs()
    if shard.expert_parallel and not any(weight_spec.experts for weight_spec in weight_specs):
        log.warning("--enable-expert-parallel has no effect, since %s has no experts.", folder.name)
    tensors = contents.layout.checkpoint_tensors(weight_specs)
    base = BaseCheckpoint(paths, tensors, architecture.skipped_tensors)
    adapters = AdapterReader(weight_specs, architecture.family.layouts, options.max_loras, options.max_lora_rank, base)
    total = sum(weight_spec.size for weight_spec in shard.weight_specs(spec))
    with progress("Loading weights", total) as on_progress:
        source = CheckpointWeights(
            files,
            tensors,
            architecture.formats,
            dtype=options.dtype,
            quantization=options.quantization,
            shard=shard,
            on_read=lambda weight_spec: on_progress(weight_spec.size),
        )
        if isinstance(spec, FallbackSpec):
            from baton_engine.models.fallback.model import FallbackModel

            model: Model = FallbackModel(spec, kernels, source, adapters, context)
        else:
            model = Decoder(spec, kernels, source, adapters, context, architecture.tower, options.comm)
        if spec.pooling and shard.has_tower:
            model.pooler = load_pooler(folder, spec, kernels, source, options.dtype)
    source.warn_of_zeros()
    log.info("Loaded the weights in %.1f s", time.monotonic() - started)
    return model


def _open_checkpoint(
    folder: ModelFolder, architecture: Architecture, paths: list[Path], shard: Shard
) -> tuple[TensorFiles, CheckpointContents]:
    if folder.has_random_weights:
        contents = CheckpointContents(architecture.family.layouts[0], architecture.spec)
        tensors = contents.layout.checkpoint_tensors(contents.spec.weight_specs())
        return RandomFiles(tensors, stated_dtype(folder)), contents
    files = GgufTensors(paths, architecture.gguf_rewrites) if architecture.gguf_rewrites else TensorFiles(paths)
    contents = match_tensors(folder, architecture, files.tensors)
    if isinstance(contents.spec, FallbackSpec):
        from baton_engine.loading.converted import ConvertedFiles

        return ConvertedFiles(contents.spec, files, architecture.formats), contents
    if architecture.spec.tied and not contents.spec.tied:
        contents = replace(contents, spec=replace(contents.spec, tied=_head_is_a_copy(files, contents, shard)))
    return files, contents


def notices(architecture: Architecture, activation_dtype: torch.dtype) -> Iterator[str]:
    """What a user should know about a model that does load."""
    if architecture.is_fallback:
        yield (
            f"{architecture.family.title} is served by the transformers fallback, which is slower than Baton's own "
            "decoder, and whose answers may depend on what else is running."
        )
    if architecture.text_only_because:
        yield f"{architecture.text_only_because}, so only the model's text part is served."
    if architecture.unread_media:
        unread = " or ".join(architecture.unread_media)
        yield f"Baton reads no {unread} with {architecture.family.title}, so only text and pictures are served."
    if architecture.family.overflows_float16 and activation_dtype == torch.float16:
        yield f"{architecture.family.title} is known to overflow float16. Pass --dtype bfloat16 or float32."


def describe_files(folder: ModelFolder, contents: CheckpointContents | None) -> str:
    """Which weights were chosen, and how to get the others if the folder has more."""
    if folder.has_random_weights:
        return "random numbers (--load-format dummy)"
    first, *rest = folder.weight_files
    text = f"{first} and {len(rest)} more" if rest else first
    if contents:
        text += f" ({contents.layout.title} layout)"
    if folder.gguf:
        return text
    chosen = stored_sets(folder.files, folder.settings.load_format)[0].load_format
    if others := sorted({each.load_format for each in stored_sets(folder.files)} - {chosen}):
        text += f"; --load-format {' or '.join(others)} would take the folder's other weights"
    return text


def _head_is_a_copy(files: TensorFiles, contents: CheckpointContents, shard: Shard) -> bool:
    """Many saves of a tied model hold the table twice, and some fine-tunes untie it without saying so."""
    names = [f"{contents.layout.names[role]}.weight" for role in ("embed", "head")]
    if not all(name in files.tensors and files.tensors[name].dtype in FLOATS for name in names):
        return False  # One of them is quantized.
    rows = shard.outputs(contents.spec.outer_weights()["head"])
    if torch.equal(*(files.read(name)[rows] for name in names)):
        return True
    log.warning("The config ties %s to %s, but they differ, so both are used.", *names)
    return False
