"""Llama 3.2 Vision: a picture is fitted to a canvas of a few tiles, and text reads it through cross-attention.

A unit is one picture. Its tensor is `pixels`, uint8 [tiles, side, side, 3], row by row and black where the picture does
not reach. The tower pads that to its full number of tiles with zeros, after normalising. Its options are `mean`, `std`
and `aspect_ratio_id`. `cross_keys` counts the patches and the class token of the real tiles, and `padding_keys` those
of the others.
"""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np
from PIL import Image

from baton_preprocess.media.processors.cost import Layers, decoder_of, layers_of
from baton_preprocess.media.processors.interface import Cut, Model, Piece
from baton_preprocess.media.processors.pictures import PictureOptions
from baton_preprocess.media.processors.placeholders import Placeholders
from baton_shared.messages.preprocess import Chat
from baton_shared.messages.prompt import Prompt


class MllamaProcessor:
    kind: Final = "image"

    def __init__(self, model: Model) -> None:
        config, vision = model.folder.config, model.folder.config.get("vision_config") or {}
        self._options = model.options(PictureOptions)
        self._placeholders = Placeholders(model, "<|image|>")
        # The tower has position tables for one size of tile and one list of grids, so neither is an option.
        self._side, most = vision.get("image_size", 448), vision.get("max_num_tiles", 4)
        self._grids = [(rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)]
        self._keys_per_tile = (self._side // vision.get("patch_size", 14)) ** 2 + 1
        local = layers_of(vision)
        tower = Layers(local.count + vision.get("num_global_layers", 8), local.width, local.inner)
        self._all_keys = most * self._keys_per_tile
        self._cost = tower.cost(self._all_keys, decoder_of(config))

    def cut(self, decoded: Image.Image, low_detail: bool = False) -> Cut:
        side = self._side
        rows, columns = grid = (1, 1) if low_detail else self._best_grid(*decoded.size)
        canvas = Image.new("RGB", (columns * side, rows * side))
        canvas.paste(self._options.resize(decoded, *_fitted(*decoded.size, canvas.size, side)))
        tiles = np.asarray(canvas).reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
        options = {"aspect_ratio_id": self._grids.index(grid) + 1, **self._options.normalisation}
        piece = Piece("pixels", tiles, len(tiles) * self._keys_per_tile, self._cost, **options)
        return Cut([piece], self._placeholders.name)

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        """Text sees the last picture before it, and those whose placeholders directly precede that one's."""
        ids = self._placeholders.encode(chat, cuts)
        starts = [index for index, token_id in enumerate(ids) if token_id == self._placeholders.id]
        groups = [start for start in starts if start - 1 not in starts]
        frames: list[bytes] = []
        units = [
            cut.pieces[0].place(
                frames, [(start, next((group for group in groups if group > start), -1))], cross_attention=True
            )
            for cut, start in zip(cuts, starts, strict=True)
        ]
        for unit in units:
            unit.padding_keys = self._all_keys - unit.cross_keys
        return Prompt(ids, units), frames

    def _best_grid(self, width: int, height: int) -> tuple[int, int]:
        """The one that enlarges the picture least, or else shrinks it least; of equals, the smallest."""
        scales = {grid: min(grid[0] * self._side / height, grid[1] * self._side / width) for grid in self._grids}
        best = min((scale for scale in scales.values() if scale >= 1), default=max(scales.values()))
        return min((grid for grid, scale in scales.items() if scale == best), key=math.prod)


def _fitted(width: int, height: int, canvas: tuple[int, int], side: int) -> tuple[int, int]:
    """The picture's size on the canvas. It is enlarged to fill one tile, but no further."""
    room_across, room_down = min(max(width, side), canvas[0]), min(max(height, side), canvas[1])
    across, down = room_across / width, room_down / height
    if across < down:
        return room_across, min(math.floor(height * across) or 1, room_down)
    return min(math.floor(width * down) or 1, room_across), room_down
