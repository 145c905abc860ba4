"""What a family is: a translation of its config, and the names that its checkpoints give the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import Tower


@dataclass(frozen=True)
class Family:
    title: str
    translate: Callable[[dict[str, Any]], DecoderSpec]
    layouts: Sequence[Layout]
    tower: Callable[[], type[Tower]] | None = None  # a function, so that only such a model imports transformers
    tower_kind: Literal["image", "audio"] = "image"
    needs_float32_keys: bool = False  # its scores are so large that rounding the keys to 16 bits changes answers
    overflows_float16: bool = False  # its activations are known to pass 65,504
