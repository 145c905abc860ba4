"""What can be said about a checkpoint's weights without downloading or reading them."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod

import torch

from baton_engine.cache_groups import CacheGroup
from baton_engine.kernels.interface import block_elements
from baton_engine.kernels.quantize import BYTES_PER_WEIGHT
from baton_engine.loading.architecture import Architecture, CheckpointContents
from baton_engine.loading.files import TensorFiles, merge_headers
from baton_engine.loading.formats.fp8 import SCALE_BYTES
from baton_engine.loading.formats.interface import format_of
from baton_engine.loading.weights import Quantization, quantization_of
from baton_engine.models.kv_pool import bytes_of_block, lay_out
from baton_engine.models.sharding import Shard
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import tower_dtype
from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder
from baton_shared.model.headers import TensorInfo
from baton_shared.settings.adapters import AdapterSettings

log = logging.getLogger(__name__)

PARALLEL_REQUESTS = 8


def read_tensor_headers(folder: ModelFolder, architecture: Architecture) -> dict[str, TensorInfo] | None:
    """None if the files are still on the Hub, and are torch's, which have no header, or cannot be read in part."""
    if folder.gguf and architecture.gguf_rewrites and folder.weight_files:
        return architecture.gguf_rewrites.headers(folder.gguf.tensors)
    paths = [folder.path / file for file in folder.weight_files]
    if folder.snapshot is None or all(path.is_file() for path in paths):
        return TensorFiles(paths).tensors
    if any(path.suffix != ".safetensors" for path in paths):
        return None
    try:
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            headers = list(pool.map(folder.snapshot.remote_header, folder.weight_files))
    except StartupError as error:  # A mirror may serve only whole files.
        log.warning("The tensors cannot be checked before their download: %s", error)
        return None
    return merge_headers(headers)


def parameter_count(spec: DecoderSpec) -> int:
    return sum(weight_spec.size for weight_spec in spec.weight_specs())


def weight_bytes(
    architecture: Architecture,
    contents: CheckpointContents | None,
    tensors: Mapping[str, TensorInfo],
    dtype: torch.dtype,
    quantization: Quantization,
    device: torch.device,
    shard: Shard,
) -> int:
    """Once loaded. A head that the config ties is taken to be a copy."""
    layout = contents.layout if contents else architecture.family.layouts[0]
    total = 0.0
    for stored in layout.checkpoint_tensors(shard.weight_specs(architecture.spec)):
        size = sum(prod(part.shape) * shard.fraction(part) for part in stored.parts) * (stored.stacked or 1)
        if stored.parts[0].in_tower and not stored.parts[0].is_tower_linear:
            total += size * tower_dtype(device, dtype).itemsize
        elif len(stored.shape) == 1:
            total += 4 * stored.shape[0]
        elif weight_format := format_of(architecture.formats, stored, tensors):
            total += size * weight_format.bytes_per_weight(stored, tensors)
        elif kind := quantization_of(stored.parts[0], quantization):
            total += size * (1 + SCALE_BYTES / stored.shape[1] if kind == "fp8" else BYTES_PER_WEIGHT[kind])
        else:
            total += size * dtype.itemsize
    return int(total)


def block_bytes(spec: DecoderSpec, groups: Sequence[CacheGroup], dtype: torch.dtype, shard: Shard) -> int:
    """What one block of the KV pool takes on this rank, apart from any padding that a back end adds."""

    def layer_bytes(kv_heads: int, head_size: int, latent_size: int) -> int:
        return block_elements(kv_heads, head_size, latent_size) * dtype.itemsize

    caches = lay_out(groups, shard.layers(len(spec.layers)), shard.tp_size, layer_bytes)
    return bytes_of_block(caches.values())


def adapter_bytes(spec: DecoderSpec, dtype: torch.dtype, shard: Shard, settings: AdapterSettings) -> int:
    """What a GPU reserves for every slot."""
    projections = [x for x in shard.weight_specs(spec) if x.is_projection]
    width: int = sum(side.stop - side.start for x in projections for side in (shard.inputs(x), shard.outputs(x)))
    return settings.max_loras * settings.max_lora_rank * width * dtype.itemsize
