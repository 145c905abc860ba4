"""SmolVLM and Idefics3: a picture becomes a grid of square tiles, and then one tile that shows all of it.

A unit is one tile. Its tensor is `pixels`, uint8 [side, side, 3], with no padding; its options are `mean` and `std`.
"""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np
from PIL.Image import Image, Resampling

from baton_preprocess.media.processors.cost import decoder_of, layers_of
from baton_preprocess.media.processors.interface import Cut, Model, Piece
from baton_preprocess.media.processors.pictures import Edge, PictureOptions
from baton_preprocess.media.processors.placeholders import Placeholders
from baton_shared.errors import StartupError
from baton_shared.messages.preprocess import Chat
from baton_shared.messages.prompt import Prompt

AROUND = "<fake_token_around_image>"
MAX_SIDE = 4096


class Idefics3Options(PictureOptions, kw_only=True):
    resample: Resampling = Resampling.LANCZOS
    do_resize: bool = True
    size: Edge = Edge(4 * 364)  # of the picture, before it is split
    max_image_size: Edge = Edge(364)  # of a tile
    do_image_splitting: bool = True


class Idefics3Processor:
    kind: Final = "image"

    def __init__(self, model: Model) -> None:
        config, vision = model.folder.config, model.folder.config.get("vision_config") or {}
        self._options = model.options(Idefics3Options)
        self._placeholders = Placeholders(model, "<image>")
        self._side = self._options.max_image_size.longest_edge
        patches, merged = self._side // vision.get("patch_size", 32), config.get("scale_factor", 2)
        if not patches or patches % merged:
            raise StartupError(f"max_image_size is {self._side}, which is not a multiple of {merged} patches.")
        self._rows = (patches // merged) ** 2
        self._cost = layers_of(vision).cost(patches**2, decoder_of(config))

    def cut(self, decoded: Image, low_detail: bool = False) -> Cut:
        options, side, picture = self._options, self._side, decoded
        longest = options.size.longest_edge if options.do_resize else max(picture.size)
        if options.do_resize or longest > MAX_SIDE:
            picture = options.resize(picture, *_scaled(*picture.size, longest))
        tiles, text, slots = [], "", self._placeholders.name * self._rows
        if options.do_image_splitting and not low_detail:
            columns, rows = _grid(*picture.size, side)
            picture = options.resize(picture, columns * side, rows * side)
            if rows * columns > 1:
                for row in range(rows):
                    for column in range(columns):
                        tiles.append(picture.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
                        text += f"{AROUND}<row_{row + 1}_col_{column + 1}>{slots}"
                    text += "\n"
                text += "\n"
        tiles.append(options.resize(picture, side, side))
        pieces = [Piece("pixels", np.asarray(tile), self._rows, self._cost, **options.normalisation) for tile in tiles]
        return Cut(pieces, f"{text}{AROUND}<global-img>{slots}{AROUND}")

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        return self._placeholders.prompt(chat, cuts)


def _scaled(width: int, height: int, longest: int) -> tuple[int, int]:
    """The shorter side is made even. The order of the operations decides the rounding, so it is transformers'."""
    ratio = width / height
    shorter = int(longest / ratio) if width >= height else int(longest * ratio)
    shorter = max(1, shorter + shorter % 2)
    width, height = (longest, shorter) if width >= height else (shorter, longest)
    if longest <= MAX_SIDE:
        return width, height
    ratio = width / height
    return (MAX_SIDE, max(1, int(MAX_SIDE / ratio))) if width >= height else (max(1, int(MAX_SIDE * ratio)), MAX_SIDE)


def _grid(width: int, height: int, side: int) -> tuple[int, int]:
    """(columns, rows): the longer side is stretched to whole tiles, and then the shorter."""
    ratio, along = width / height, math.ceil(max(width, height) / side)
    shorter = int(along * side / ratio) if width >= height else int(along * side * ratio)
    across = max(1, math.ceil(shorter / side))
    return (along, across) if width >= height else (across, along)
