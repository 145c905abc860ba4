"""Undoes what llama.cpp's converter does to recurrent layers and to latent attention, beyond renaming their tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.loading.formats.gguf_blocks import read_rows
from baton_engine.loading.formats.gguf_towers import TowerTensor, with_tower_names
from baton_engine.models.recurrent_spec import DeltaNetSpec
from baton_engine.models.spec import DecoderSpec
from baton_shared.model.headers import TensorInfo

# These names are without their layer's prefix.
VECTORS = ("ssm_a", "ssm_d", "ssm_norm.weight")
CONVOLUTIONS = ("ssm_conv1d.weight", "shortconv.conv.weight")
KEYS_UP, VALUES_UP, KV_UP = "attn_k_b.weight", "attn_v_b.weight", "attn_kv_b.weight"
# Gemma 4 has its router's factor for each expert under the name that NVFP4's scales have in other models.
NVFP4_SCALES, EXPERT_SCALES = "ffn_down_exps.scale", "ffn_gate_inp.expert_scales"
TILED_ARCHITECTURES = ("qwen35", "qwen35moe")


@dataclass(frozen=True)
class GgufRewrites:
    architecture: str
    # The delta net, if the file has its value heads tiled: the first head of each key, then the second, and so on.
    tiled: DeltaNetSpec | None
    tower: Mapping[str, TowerTensor] = field(default_factory=dict, hash=False)  # if there is an mmproj file

    @staticmethod
    def of(architecture: str, spec: DecoderSpec) -> "GgufRewrites":
        delta_nets = (each for layer in spec.layers for each in layer if isinstance(each, DeltaNetSpec))
        return GgufRewrites(architecture, next(delta_nets, None) if architecture in TILED_ARCHITECTURES else None)

    def headers(self, stored: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        """The tensors, with the names and shapes that `GgufTensors` gives them."""
        tensors = {}
        for name, info in stored.items():
            prefix, kind = _split_name(name)
            if kind in VECTORS:
                info = replace(info, shape=(prod(info.shape),))
            elif kind in CONVOLUTIONS:
                info = replace(info, shape=(*info.shape[:-1], 1, info.shape[-1]))
            elif kind == "ffn_gate_inp_shexp.weight":  # The quantizer drops a first axis of length 1.
                info = replace(info, shape=(prod(info.shape[:-1]), info.shape[-1]))
            elif kind == NVFP4_SCALES and self.architecture == "gemma4":
                name = prefix + EXPERT_SCALES
            elif kind in (KEYS_UP, VALUES_UP) and (joined := _kv_up_header(prefix, stored)):
                name, info = prefix + KV_UP, joined
            tensors[name] = info
        return with_tower_names(tensors, self.tower) if self.tower else tensors

    def row_order(self, name: str, rows: int) -> Tensor | None:
        """For each row in the decoder's order, the file's row. None if the orders are the same."""
        if (net := self.tiled) is None or net.heads == net.key_heads:
            return None
        kind = _split_name(name)[1]
        if kind in ("attn_qkv.weight", "attn_qkv_gate.weight", "ssm_conv1d.weight"):
            return _untiled(net, rows, net.value_size, start=2 * net.key_heads * net.key_size)
        if kind == "attn_gate.weight":
            return _untiled(net, rows, net.value_size)
        if kind in ("ssm_alpha.weight", "ssm_beta.weight", "ssm_beta_alpha.weight", "ssm_a", "ssm_dt.bias"):
            return _untiled(net, rows, 1)
        return None

    def column_order(self, name: str, columns: int) -> Tensor | None:
        """As `row_order`. The quantized blocks of a row cannot be reordered, so they are left to the format."""
        if (net := self.tiled) is None or net.heads == net.key_heads or not name.endswith(".ssm_out.weight"):
            return None
        return _untiled(net, columns, net.value_size)


class GgufTensors(TensorFiles):
    """A GGUF checkpoint's tensors, with the rewrites undone."""

    def __init__(self, paths: Sequence[Path], rewrites: GgufRewrites) -> None:
        self._stored, self._rewrites = TensorFiles(paths), rewrites
        self.tensors = rewrites.headers(self._stored.tensors)

    def read(self, name: str) -> Tensor:
        if tensor := self._rewrites.tower.get(name):
            if tensor.undo:
                return tensor.undo([self._dequantized(source) for source in tensor.sources])
            return torch.cat([self._stored.read(source) for source in tensor.sources])
        (prefix, kind), info = _split_name(name), self.tensors[name]
        if name not in self._stored.tensors:
            return self._kv_up(prefix) if kind == KV_UP else self._stored.read(prefix + NVFP4_SCALES)
        values = self._stored.read(name).view(*info.shape[:-1], -1)
        if (rows := self._rewrites.row_order(name, len(values))) is not None:
            values = values[rows]
        if info.dtype in FLOATS and (columns := self._rewrites.column_order(name, info.shape[-1])) is not None:
            values = values[:, columns]
        return values.float().neg().log() if kind == "ssm_a" else values  # The file has -exp(A_log).

    def _kv_up(self, prefix: str) -> Tensor:
        """The keys' half is transposed, and so quantized along the other axis. Only as floats can it be joined."""
        keys, values = (self._dequantized(prefix + kind) for kind in (KEYS_UP, VALUES_UP))
        return torch.cat([keys.transpose(1, 2), values], dim=1).flatten(0, 1)

    def _dequantized(self, name: str) -> Tensor:
        info, data = self._stored.tensors[name], self._stored.read(name)
        real = data.float() if info.dtype in FLOATS else read_rows(info.dtype, data.flatten(0, -2)).dequantize()
        return real.reshape(info.shape)


def _split_name(name: str) -> tuple[str, str]:
    """blk.7.attn_q.weight has the prefix blk.7. and the kind attn_q.weight."""
    kind = name.split(".", 2)[-1] if name.startswith("blk.") else name
    return name.removesuffix(kind), kind


def _kv_up_header(prefix: str, stored: Mapping[str, TensorInfo]) -> TensorInfo | None:
    """None unless the layer has two halves that fit each other. Accounting then names them."""
    keys, values = stored.get(prefix + KEYS_UP), stored.get(prefix + VALUES_UP)
    if keys is None or values is None or prefix + KV_UP in stored:
        return None
    match keys.shape, values.shape:
        case (heads, latent, key_size), (value_heads, value_size, inputs) if (heads, latent) == (value_heads, inputs):
            return TensorInfo(values.file, "F32", (heads * (key_size + value_size), latent))
    return None


def _untiled(net: DeltaNetSpec, length: int, head_size: int, start: int = 0) -> Tensor:
    """From `start` on there are one or more runs of all the value heads."""
    tiled = torch.arange(start, length).view(-1, net.heads // net.key_heads, net.key_heads, head_size)
    return torch.cat([torch.arange(start), tiled.transpose(1, 2).flatten()])
