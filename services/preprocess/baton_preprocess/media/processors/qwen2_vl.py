"""Qwen2-VL and its successors: a picture keeps its shape, and its tokens get rows and columns as positions (M-RoPE).

A unit is one picture. Its tensor is `pixels`, uint8 [height, width, 3], not yet cut into patches; both sides are whole
merged patches. Its options are `mean`, `std` and `grid`, which is [1, rows, columns] in unmerged patches.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Final, TypeAlias

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from baton_preprocess.media.processors.cost import Layers, decoder_of
from baton_preprocess.media.processors.interface import Cut, Model, Piece
from baton_preprocess.media.processors.pictures import CLIP_MEAN, CLIP_STD, PictureOptions, Positive
from baton_preprocess.media.processors.placeholders import Placeholders
from baton_shared.errors import RequestError, StartupError
from baton_shared.links.tensors import attach
from baton_shared.messages.preprocess import Chat
from baton_shared.messages.prompt import MediaUnit, Prompt

Area: TypeAlias = Annotated[int, Meta(ge=1, le=1 << 26)]

MAX_ASPECT_RATIO = 200
LOW_DETAIL_PIXELS = 512 * 512  # there are no tiles to turn off, so `low` means what it does at OpenAI


class Bounds(Struct, frozen=True):
    """In pixels of area, whatever the names say. Older checkpoints have the second pair."""

    shortest_edge: Area | None = None
    longest_edge: Area | None = None
    min_pixels: Area | None = None
    max_pixels: Area | None = None


class Qwen2VLOptions(PictureOptions, kw_only=True):
    resample: Resampling = Resampling.BICUBIC
    image_mean: tuple[float, float, float] = CLIP_MEAN
    image_std: tuple[Positive, Positive, Positive] = CLIP_STD
    size: Bounds = Bounds()
    min_pixels: Area | None = None
    max_pixels: Area | None = None


class Qwen3VLOptions(Qwen2VLOptions, kw_only=True):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)


class Qwen2VlProcessor:
    kind: Final = "image"
    options_class = Qwen2VLOptions
    default_patch_size = 14

    def __init__(self, model: Model) -> None:
        config, vision = model.folder.config, model.folder.config.get("vision_config") or {}
        self._options = options = model.options(self.options_class)
        self._placeholders = Placeholders(model, "<|image_pad|>", ("<|vision_start|>", "<|vision_end|>"))
        self._patch = vision.get("patch_size", self.default_patch_size)
        self._merged = vision.get("spatial_merge_size", 2)
        # A `size` that the user gives wins over the checkpoint's `min_pixels` and `max_pixels`.
        size, given = options.size, model.kwargs
        least = options.min_pixels if "min_pixels" in given or "size" not in given else None
        most = options.max_pixels if "max_pixels" in given or "size" not in given else None
        self._least = least or size.shortest_edge or size.min_pixels or options.min_pixels or 56 * 56
        self._most = most or size.longest_edge or size.max_pixels or options.max_pixels or 28 * 28 * 1280
        if self._least > self._most:
            raise StartupError(f"min_pixels is {self._least}, which is more than max_pixels, {self._most}.")
        width = vision.get("embed_dim") or vision.get("hidden_size", 1280)
        self._tower = Layers(vision.get("depth", 32), width, 4 * width)
        self._decoder = decoder_of(config)

    def cut(self, decoded: Image, low_detail: bool = False) -> Cut:
        if max(decoded.size) > MAX_ASPECT_RATIO * min(decoded.size):
            raise RequestError(
                f"the picture is {decoded.width} x {decoded.height}, but this model takes none whose longer side is"
                f" more than {MAX_ASPECT_RATIO} times its shorter."
            )
        most = min(self._most, LOW_DETAIL_PIXELS) if low_detail else self._most
        width, height = _fitted(*decoded.size, self._patch * self._merged, min(self._least, most), most)
        pixels = np.asarray(self._options.resize(decoded, width, height))
        patches, grid = width * height // self._patch**2, [1, height // self._patch, width // self._patch]
        rows, cost = patches // self._merged**2, self._tower.cost(patches, self._decoder)
        piece = Piece("pixels", pixels, rows, cost, grid=grid, **self._options.normalisation)
        return Cut([piece], self._placeholders.name * rows)

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        prompt, frames = self._placeholders.prompt(chat, cuts)
        if prompt.media:
            prompt.positions = attach(frames, self._positions(len(prompt.token_ids), prompt.media))
        return prompt, frames

    def _positions(self, length: int, units: list[MediaUnit]) -> NDArray[np.int32]:
        """[3, length]. Text counts on from the largest position of the picture before it."""
        positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
        for unit in units:
            (start, stop), (_, rows, columns) = unit.spans[0], unit.options["grid"]
            offsets = np.indices((1, rows // self._merged, columns // self._merged)).reshape(3, -1)
            positions[:, start:stop] = positions[0, start] + offsets
            positions[:, stop:] -= stop - start - (int(offsets.max()) + 1)
        return positions


class Qwen3VlProcessor(Qwen2VlProcessor):
    options_class = Qwen3VLOptions
    default_patch_size = 16


def _fitted(width: int, height: int, step: int, least: int, most: int) -> tuple[int, int]:
    """The nearest size in whole steps whose area is from `least` to `most`."""
    across, down = round(width / step), round(height / step)
    if across * down * step**2 > most:
        shrink = math.sqrt(height * width / most)
        across, down = (max(1, math.floor(side / shrink / step)) for side in (width, height))
    elif across * down * step**2 < least:
        grow = math.sqrt(least / (height * width))
        across, down = (math.ceil(side * grow / step) for side in (width, height))
    return across * step, down * step
