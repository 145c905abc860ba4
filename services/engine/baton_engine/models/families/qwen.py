"""Qwen2 and Qwen2.5, which are Llama with biases on q, k and v, and Qwen3, which normalises each head of q and k."""

from dataclasses import replace
from typing import Any

from msgspec import Struct

from baton_engine.models.config import Count, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import LlamaKeys, text_layouts
from baton_engine.models.spec import DecoderSpec


class DualChunkKeys(Struct):
    chunk_size: Count = 8192
    original_max_position_embeddings: Count | None = None


class Qwen2Keys(LlamaKeys):
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    max_position_embeddings: Count = 32768
    sliding_window: int | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, the first layer that has a window
    dual_chunk_attention_config: DualChunkKeys | None = None

    def qwen(self, windows: list[bool] | None = None, **attention_changes: Any) -> DecoderSpec:
        layers = windows or self.sliding_layers(lambda layer: layer >= self.max_window_layers)
        spec = self.decoder(self.attention(each and self.use_sliding_window, **attention_changes) for each in layers)
        if dual := self.dual_chunk_attention_config:
            # Up to this length dual chunk attention is ordinary attention, so the context ends there.
            length = min(dual.chunk_size, dual.original_max_position_embeddings or dual.chunk_size)
            return replace(spec, max_positions=min(spec.max_positions, length))
        return spec


class Qwen3Keys(Qwen2Keys):
    head_dim: Count | None = 128


def translate_qwen2(config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, Qwen2Keys).qwen(qkv_bias=True, out_bias=False)


def translate_qwen3(config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, Qwen3Keys).qwen(qk_norm="head")


QWEN2 = Family("Qwen2", translate_qwen2, text_layouts())
QWEN3 = Family("Qwen3", translate_qwen3, text_layouts())
