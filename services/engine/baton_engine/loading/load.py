"""Builds a model from a folder: the config, then the headers, and only if both are in order, the weights."""

import logging
import time
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal

import torch

from baton_engine.kernels.interface import Kernels
from baton_engine.loading.adapters import AdapterReader
from baton_engine.loading.architecture import CheckpointContents, match_tensors, read_architecture
from baton_engine.loading.files import FLOATS, TensorFiles, main_dtype
from baton_engine.loading.progress import progress
from baton_engine.loading.weights import CheckpointWeights
from baton_engine.models.decoder import Decoder
from baton_engine.models.interface import Model
from baton_engine.models.sharding import Communicator, Shard
from baton_shared.model.folder import ModelFolder, fetch_weights
from baton_shared.model.weight_files import stored_sets
from baton_shared.settings.adapters import AdapterSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadOptions:
    dtype: torch.dtype = torch.float32  # of the weights that are not 8-bit
    quantization: Literal["int8"] | None = None
    max_model_len: int | None = None
    max_loras: int = AdapterSettings.max_loras
    max_lora_rank: int = AdapterSettings.max_lora_rank
    comm: Communicator = field(default_factory=Communicator)


def checkpoint_dtype(folder: ModelFolder) -> torch.dtype:
    """The type that the checkpoint's unquantized weights are stored in."""
    read_architecture(folder)  # a model that is refused is not worth a download
    return main_dtype(TensorFiles(fetch_weights(folder)).tensors)


def load_model(folder: ModelFolder, kernels: Kernels, options: LoadOptions) -> Model:
    architecture = read_architecture(folder)
    context, shard = architecture.context(options.max_model_len), options.comm.shard
    shard.check(architecture.spec)
    files, started = TensorFiles(fetch_weights(folder)), time.monotonic()
    contents = match_tensors(folder, architecture, files.tensors)
    log.info("Loading %s as %s from %s", folder.name, architecture.family.title, describe_files(folder, contents))
    spec = contents.spec
    if architecture.spec.tied and not spec.tied:
        spec = replace(spec, tied=_head_is_a_copy(files, contents, shard))

    weight_specs, int8 = spec.weight_specs(), options.quantization == "int8"
    adapters = AdapterReader(weight_specs, architecture.family.layouts, options.max_loras, options.max_lora_rank)
    with progress(
        "Loading weights", sum(prod(weight_spec.shape) for weight_spec in shard.weight_specs(spec))
    ) as advance:
        stored = contents.layout.checkpoint_tensors(weight_specs)
        source = CheckpointWeights(
            files, stored, architecture.fp8, options.dtype, int8, shard, lambda m: advance(prod(m.shape))
        )
        model = Decoder(spec, kernels, source, adapters, context, architecture.tower, options.comm)
    log.info("Loaded the weights in %.1f s", time.monotonic() - started)
    return model


def describe_files(folder: ModelFolder, contents: CheckpointContents | None) -> str:
    """Which weights were chosen, and how to get the others if the folder has more."""
    first, *rest = folder.weight_files
    text = f"{first} and {len(rest)} more" if rest else first
    if contents:
        text += f" ({contents.layout.title} layout)"
    chosen = stored_sets(folder.files, folder.settings.load_format)[0].load_format
    if others := sorted({each.load_format for each in stored_sets(folder.files)} - {chosen}):
        text += f"; --load-format {' or '.join(others)} would take the folder's other weights"
    return text


def _head_is_a_copy(files: TensorFiles, contents: CheckpointContents, shard: Shard) -> bool:
    """Many saves of a tied model hold the table twice, and some fine-tunes untie it without saying so."""
    names = [f"{contents.layout.names[role]}.weight" for role in ("embed", "head")]
    rows = shard.outputs(contents.spec.outer_weights()["head"])
    tables = (files.read(name)[rows] for name in names)
    if all(files.tensors[name].dtype in FLOATS for name in names) and torch.equal(*tables):
        return True
    log.warning("The config ties %s to %s, but they differ, so both are used.", *names)
    return False
