"""Gemma 4: a picture keeps its shape, and is scaled up or down to fill a budget of tokens.

A unit is one picture. Its tensor is `pixels`, uint8 [height, width, 3], not yet cut into patches; both sides are whole
pooled patches. Its options are `mean` and `std`.
"""

import math
from collections.abc import Sequence
from typing import Final, Literal

import numpy as np
from PIL.Image import Image, Resampling

from baton_preprocess.media.processors.cost import decoder_of, layers_of
from baton_preprocess.media.processors.interface import Cut, Model, Piece
from baton_preprocess.media.processors.pictures import PictureOptions, Positive
from baton_preprocess.media.processors.placeholders import Placeholders
from baton_shared.messages.preprocess import Chat
from baton_shared.messages.prompt import Prompt

START, ROW, END = "<|image>", "<|image|>", "<image|>"
LOW_DETAIL_TOKENS = 70


class Gemma4Options(PictureOptions, kw_only=True):
    resample: Resampling = Resampling.BICUBIC
    do_normalize: bool = False
    image_mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    image_std: tuple[Positive, Positive, Positive] = (1.0, 1.0, 1.0)
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class Gemma4Processor:
    kind: Final = "image"

    def __init__(self, model: Model) -> None:
        config, vision = model.folder.config, model.folder.config["vision_config"]
        self._options = model.options(Gemma4Options)
        self._placeholders = Placeholders(model, ROW)
        self._pooled = vision.get("pooling_kernel_size", 3)
        self._step = vision.get("patch_size", 16) * self._pooled
        # The 12B model's tower has no layers.
        self._tower, self._decoder = layers_of({"num_hidden_layers": 0} | vision, mlp_matrices=3), decoder_of(config)

    def cut(self, decoded: Image, low_detail: bool = False) -> Cut:
        options, step = self._options, self._step
        columns, rows = _grid(*decoded.size, step, LOW_DETAIL_TOKENS if low_detail else options.max_soft_tokens)
        pixels, tokens = np.asarray(options.resize(decoded, columns * step, rows * step)), columns * rows
        cost = self._tower.cost(tokens * self._pooled**2, self._decoder)
        return Cut([Piece("pixels", pixels, tokens, cost, **options.normalisation)], f"{START}{ROW * tokens}{END}")

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        return self._placeholders.prompt(chat, cuts)


def _grid(width: int, height: int, step: int, max_tokens: int) -> tuple[int, int]:
    """(columns, rows) of tokens. The order of the operations decides the rounding, so it is transformers'."""
    scale = math.sqrt(max_tokens * step**2 / (width * height))
    columns, rows = math.floor(scale * width / step), math.floor(scale * height / step)
    if not rows:
        return min(width // height, max_tokens), 1
    if not columns:
        return 1, min(height // width, max_tokens)
    return columns, rows
