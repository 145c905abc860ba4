"""Qwen3-VL: a Qwen3 whose positions have three rows, which the rotary frequencies read in turn (interleaved M-RoPE)."""

from typing import Any

from baton_engine.models.config import Count, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE
from baton_engine.models.families.nested import as_in_memory, in_text_config
from baton_engine.models.families.qwen import Qwen3Keys
from baton_engine.models.families.rotary import RotaryKeys, read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import Tower


def interleaved_rotary(keys: RotaryKeys, head_size: int) -> RotarySpec:
    return read_rotary(keys, head_size, rope_theta=5e5, mrope_section=(24, 20, 20), mrope_interleaved=True)


class Qwen3VlKeys(Qwen3Keys):
    max_position_embeddings: Count = 128000

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return interleaved_rotary(self, head_size)


def translate(config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, Qwen3VlKeys).qwen(qk_norm="head")


def tower() -> type[Tower]:
    from baton_engine.models.towers.qwen3_vl import Qwen3VlTower

    return Qwen3VlTower


QWEN3_VL = Family("Qwen3-VL", in_text_config(translate), [as_in_memory(HUGGING_FACE)], tower)
