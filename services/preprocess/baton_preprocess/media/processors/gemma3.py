"""Gemma 3: a picture is stretched to one square. With pan and scan, crops along its longer side follow it.

A unit is one square. Its tensor is `pixels`, uint8 [side, side, 3]; its options are `mean` and `std`.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Final

import numpy as np
from msgspec import Meta
from PIL.Image import Image

from baton_preprocess.media.processors.cost import decoder_of, layers_of
from baton_preprocess.media.processors.interface import Cut, Model, Piece
from baton_preprocess.media.processors.pictures import PictureOptions, Positive, Side
from baton_preprocess.media.processors.placeholders import Placeholders
from baton_shared.messages.preprocess import Chat
from baton_shared.messages.prompt import Prompt

START, ROW, END, PAD = "<start_of_image>", "<image_soft_token>", "<end_of_image>", "<pad>"


class Gemma3Options(PictureOptions, kw_only=True):
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Side = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: Positive = 1.2


class Gemma3Processor:
    kind: Final = "image"

    def __init__(self, model: Model) -> None:
        config, vision = model.folder.config, model.folder.config["vision_config"]
        self._options = model.options(Gemma3Options)
        # Many GGUF files end their vocabulary just before ROW. The tower's output replaces it, so any token will do.
        is_token = {name: len(model.tokenizer.encode_rendered(name, False)) == 1 for name in (ROW, PAD)}
        self._row = PAD if is_token[PAD] and not is_token[ROW] else ROW
        self._placeholders = Placeholders(model, START, row_token=self._row)
        self._side, self._rows = vision.get("image_size", 224), config.get("mm_tokens_per_image", 256)
        self._cost = layers_of(vision).cost((self._side // vision.get("patch_size", 16)) ** 2, decoder_of(config))

    def cut(self, decoded: Image, low_detail: bool = False) -> Cut:
        options = self._options
        crops = self._crops(decoded) if options.do_pan_and_scan and not low_detail else []
        squares = [np.asarray(options.resize(each, self._side, self._side)) for each in (decoded, *crops)]
        text = f"\n\n{START}{self._row * self._rows}{END}\n\n"
        if crops:  # The model was trained with these words.
            shown = " ".join([text] * len(crops))
            text = f"Here is the original image {text} and here are some crops to help you see better {shown}"
        return Cut([Piece("pixels", each, self._rows, self._cost, **options.normalisation) for each in squares], text)

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        return self._placeholders.prompt(chat, cuts)

    def _crops(self, picture: Image) -> list[Image]:
        """None if the picture is nearly square, or if they would be small."""
        options, (width, height) = self._options, picture.size
        shorter, longer = sorted(picture.size)
        count = min(math.floor(longer / shorter + 0.5), longer // options.pan_and_scan_min_crop_size)
        count = min(max(2, count), options.pan_and_scan_max_num_crops)
        length = math.ceil(longer / count)
        is_nearly_square = longer / shorter < options.pan_and_scan_min_ratio_to_activate
        if is_nearly_square or min(length, shorter) < options.pan_and_scan_min_crop_size:
            return []
        bounds = [(start, min(start + length, longer)) for start in range(0, longer, length)]
        if width >= height:
            return [picture.crop((start, 0, stop, height)) for start, stop in bounds]
        return [picture.crop((0, start, width, stop)) for start, stop in bounds]
