"""Mistral 3: a picture keeps its shape, and its tokens are written row by row, with a break after each row.

A unit is one picture, with a span for each row. Its tensor is `pixels`, uint8 [height, width, 3]; both sides are whole
merged patches. Its options are `mean` and `std`.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Final

import numpy as np
from PIL.Image import Image, Resampling

from baton_preprocess.chat.interface import NoChat
from baton_preprocess.chat.template import TemplateEncoder
from baton_preprocess.media.processors.cost import decoder_of, layers_of
from baton_preprocess.media.processors.interface import Cut, Model, Piece
from baton_preprocess.media.processors.pictures import CLIP_MEAN, CLIP_STD, Edge, PictureOptions, Positive
from baton_preprocess.media.processors.placeholders import Placeholders, place_in_order
from baton_shared.messages.preprocess import Chat, MediaPart, unreadable
from baton_shared.messages.prompt import Prompt

if TYPE_CHECKING:
    from baton_preprocess.chat.mistral import MistralEncoder

ROW, BREAK, END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
LOW_DETAIL_SIDE = 512


class PixtralOptions(PictureOptions, kw_only=True):
    resample: Resampling = Resampling.BICUBIC
    image_mean: tuple[float, float, float] = CLIP_MEAN
    image_std: tuple[Positive, Positive, Positive] = CLIP_STD
    size: Edge | None = None


class PixtralProcessor:
    kind: Final = "image"

    def __init__(self, model: Model) -> None:
        config, vision = model.folder.config, model.folder.config["vision_config"]
        self._options = options = model.options(PixtralOptions)
        self._placeholders, self._tokenizer = Placeholders(model, ROW), model.tokenizer
        self._mistral = _mistral_encoder(model, self._placeholders.id)
        if model.folder.config_file == "params.json":
            self._merged = vision.get("spatial_merge_size", 1)
        else:
            self._merged = config.get("spatial_merge_size", 2)
        self._step = vision.get("patch_size", 16) * self._merged
        stated = vision.get("max_image_size") or vision.get("image_size", 1024)
        self._longest = options.size.longest_edge if options.size else stated
        self._tower, self._decoder = layers_of(vision, mlp_matrices=3), decoder_of(config)

    def cut(self, decoded: Image, low_detail: bool = False) -> Cut:
        options, step = self._options, self._step
        shrink = max(1, max(decoded.size) / (min(self._longest, LOW_DETAIL_SIDE) if low_detail else self._longest))
        # mistral-common and transformers round a side differently, and each decides for the prompts in its format.
        sides = [round(side / shrink) if self._mistral else math.floor(side / shrink) for side in decoded.size]
        columns, rows = (max(1, math.ceil(side / step)) for side in sides)
        pixels, tokens = np.asarray(options.resize(decoded, columns * step, rows * step)), columns * rows
        cost = self._tower.cost(tokens * self._merged**2, self._decoder)
        text = BREAK.join([ROW * columns] * rows) + END
        return Cut([Piece("pixels", pixels, tokens, cost, **options.normalisation)], text)

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        if self._mistral is None or chat.untemplated:
            return self._placeholders.prompt(chat, cuts)
        encoder, row_id = self._mistral, self._placeholders.id
        # mistral-common may reorder tools' results, so each picture's URL is its index in `cuts`.
        roles = [turn.role for turn in chat.turns for part in turn.parts if isinstance(part, MediaPart)]
        chunks = (
            {"type": "image_url", "image_url": str(index)}
            if role != "tool" or encoder.takes_media_from_tools
            else {"type": "text", "text": unreadable("an image").text}
            for index, role in enumerate(roles)
        )
        marked = encoder.encode_messages(chat, [encoder.message(turn, chunks) for turn in chat.turns])
        cuts = [cuts[int(index)] for index in marked.images]
        ids: list[int] = []
        texts = (cut.text for cut in cuts)
        for token_id in marked.tokens:
            ids += self._tokenizer.encode_rendered(next(texts), False) if token_id == row_id else [token_id]
        frames: list[bytes] = []
        return Prompt(ids, place_in_order(ids, row_id, cuts, frames)), frames


def _mistral_encoder(model: Model, row_id: int) -> "MistralEncoder | None":
    """The chat encoder, if it is mistral-common's. That is made to write one token for a picture and decode nothing."""
    if isinstance(model.chats, TemplateEncoder | NoChat):
        return None
    from baton_preprocess.chat.mistral import MistralEncoder  # takes a second to import
    from baton_shared.tokenizer.mistral import MistralTokenizer

    assert isinstance(model.chats, MistralEncoder) and isinstance(model.tokenizer, MistralTokenizer)
    model.tokenizer.native.instruct_tokenizer.image_encoder = lambda chunk: SimpleNamespace(
        tokens=[row_id], image=np.array(int(chunk.get_url()))
    )
    return model.chats
