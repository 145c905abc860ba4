"""Whisper: a recording is cut at quiet points into windows of at most 30 s, and each is a request of its own.

A unit is one window, which every token reads through cross-attention: its span is (0, -1). Its tensor is `features`,
the float32 log-mel spectrogram [mel bins, frames]. It has no options.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Final

import numpy as np
from msgspec import Struct

from baton_preprocess.media.processors.cost import Layers
from baton_preprocess.media.processors.interface import Cut, Model, Piece, Samples
from baton_preprocess.media.processors.spectrogram import HOP, log_mel
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat
from baton_shared.messages.prompt import Prompt

SEARCHED_SHARE = 1 / 3  # of a window, at its end, in which a cut may fall
QUIET_HOPS = 30  # loudness is judged over 0.3 s, so that a pause wins over the closure of a consonant


class WhisperProcessor:
    kind: Final = "audio"

    def __init__(self, model: Model) -> None:
        model.options(Struct)
        config, self._name = model.folder.config, model.folder.name
        self._bins, self._keys = config.get("num_mel_bins", 80), config.get("max_source_positions", 1500)
        encoder, decoder = (
            Layers(config.get(f"{half}_layers", 4), config.get("d_model", 384), config.get(f"{half}_ffn_dim", 1536))
            for half in ("encoder", "decoder")
        )
        self._cost = encoder.cost(self._keys, decoder)

    def bounds(self, samples: Samples) -> list[tuple[int, int]]:
        """Each window's (start, stop) in samples."""
        window, cuts = 2 * self._keys * HOP, [0]
        searched = int(2 * self._keys * SEARCHED_SHARE) * HOP
        while len(samples) - cuts[-1] > window:
            first = cuts[-1] + window - searched
            cuts.append(first + _quietest(samples[first : first + searched]))
        return list(pairwise([*cuts, len(samples)]))

    def cut(self, decoded: Samples, low_detail: bool = False) -> Cut:
        """One piece for each of `bounds`."""
        windows = (log_mel(decoded[start:stop], self._bins, 2 * self._keys)[0] for start, stop in self.bounds(decoded))
        return Cut([Piece("features", window, self._keys, self._cost) for window in windows])

    def window_prompt(self, window: Piece, token_ids: list[int]) -> tuple[Prompt, list[bytes]]:
        frames: list[bytes] = []
        return Prompt(token_ids, [window.place(frames, [(0, -1)], cross_attention=True)]), frames

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        raise RequestError(
            f"{self._name} only writes down speech. Send a recording to /v1/audio/transcriptions.",
            code="transcription_only",
        )


def _quietest(samples: Samples) -> int:
    """The middle of the quietest stretch; of equals, the last."""
    energies = np.square(samples, dtype=np.float64).reshape(-1, HOP).sum(1)
    hops = min(QUIET_HOPS, len(energies))
    loudness = np.convolve(energies, np.ones(hops), "valid")
    return (len(loudness) - 1 - int(loudness[::-1].argmin()) + hops // 2) * HOP
