"""Turns a section of a config into transformers' class for it, and gives its layers Baton's attention function."""

from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from baton_engine.models.config import ConfigError, LayerCount, read_keys
from baton_engine.models.towers.tower import ON_PROGRESS

ATTENTION = "baton"
SLICE_SCORES = 1 << 24  # for each head: about a second of work for two cores


class Depths(Struct):
    """Every other size costs nothing on the meta device, and is then held against the tensors."""

    depth: LayerCount = 1
    encoder_layers: LayerCount = 1
    num_global_layers: LayerCount = 1
    num_hidden_layers: LayerCount = 1


def tower_config(kind: Any, config: dict[str, Any], section: str | None = None) -> Any:
    keys = (config.get(section) or {}) if section else config
    if not isinstance(keys, dict):
        raise ConfigError(f"{section} must be an object")
    read_keys(keys, Depths)
    # A config can name attention code on the Hub, and choose what a model returns. Neither is up to it.
    settled = ("implementation", "output_attentions", "output_hidden_states", "return_dict", "quantization_config")
    keys = {key: value for key, value in keys.items() if not any(word in key for word in settled)}
    return kind(**keys, attn_implementation=ATTENTION)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """All are [batch, heads, rows, head size]. Off a GPU one call could take minutes, so the queries go in slices."""
    size = q.shape[2] if q.is_cuda else max(1, SLICE_SCORES // k.shape[2])
    slices = []
    for start in range(0, q.shape[2], size):
        mask = None if attention_mask is None else attention_mask[:, :, start : start + size]
        queries = q[:, :, start : start + size]
        attended = scaled_dot_product_attention(queries, k, v, mask, scale=scaling, enable_gqa=q.shape[1] > k.shape[1])
        slices.append(attended.transpose(1, 2))
        ON_PROGRESS.get()()
    return torch.cat(slices, dim=1) if len(slices) > 1 else slices[0].contiguous(), None


AttentionInterface.register(ATTENTION, _attention)
