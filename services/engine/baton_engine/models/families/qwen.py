"""Qwen2 and Qwen2.5, which are Llama with biases on q, k and v, and Qwen3, which normalises each head of q and k."""

from typing import Any

from baton_engine.models.families.family import Count, Family, read_keys
from baton_engine.models.families.llama import LAYOUTS, LlamaKeys, llama_like
from baton_engine.models.spec import DecoderSpec


class Qwen2Keys(LlamaKeys):
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    max_position_embeddings: Count = 32768
    sliding_window: int | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, the first layer that has a window

    def used_windows(self) -> list[int]:
        return [window * self.use_sliding_window for window in self.windows(self.max_window_layers)]


class Qwen3Keys(Qwen2Keys):
    head_dim: Count | None = 128


def translate_qwen2(config: dict[str, Any]) -> DecoderSpec:
    keys = read_keys(config, Qwen2Keys)
    return llama_like(config, keys, keys.used_windows(), qkv_bias=True, out_bias=False)


def translate_qwen3(config: dict[str, Any]) -> DecoderSpec:
    keys = read_keys(config, Qwen3Keys)
    return llama_like(config, keys, keys.used_windows(), qk_norm="head")


QWEN2 = Family("Qwen2", translate_qwen2, LAYOUTS)
QWEN3 = Family("Qwen3", translate_qwen3, LAYOUTS)
