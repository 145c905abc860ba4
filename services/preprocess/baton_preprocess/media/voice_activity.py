"""Tells whether a stretch of audio may hold speech. Speech models make words up for one that does not.

Speech moves its energy from band to band several times a second. Hiss, rumble, hum and tones keep the shape of their
spectrum, however loud they are and however their loudness changes. Whatever else is not speech is left to the model.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from baton_preprocess.media.processors.interface import SAMPLE_RATE, Samples

SILENCE = 1e-4  # of full scale: three steps of 16-bit audio
BLOCK = SAMPLE_RATE // 8  # samples, a little less than a syllable
STRIDE = BLOCK // 4
FIRST_BIN, BANDS, BAND_BINS = 25, 12, 40  # A bin is 8 Hz, so the bands are 320 Hz wide and reach from 200 to 4,040 Hz.
RANGE_DB = 40.0  # Bands that are further below a block's loudest hold only leakage and rounding.
MIN_CHANGE_DB = 5.0  # Chance moves a band of steady noise by up to 4 dB.
MIN_BLOCKS = 16  # Half a second. A shorter sound may be one steady vowel.
CHUNK = 30 * SAMPLE_RATE  # the most samples that are analysed at a time, which bounds the memory


def may_hold_speech(samples: Samples) -> bool:
    return any(map(_is_active, np.array_split(samples, math.ceil(len(samples) / CHUNK))))


def _is_active(samples: Samples) -> bool:
    if np.ptp(samples) <= 2 * SILENCE:
        return False
    blocks = sliding_window_view(np.pad(samples, (0, max(0, BLOCK - len(samples)))), BLOCK)[::STRIDE]
    # A block that is partly silent holds the edge of a sound, and an edge has energy in every band.
    blocks = blocks[np.ptp(blocks.reshape(len(blocks), -1, STRIDE), axis=2).min(1) > SILENCE / 2]
    if len(blocks) < MIN_BLOCKS:
        return True
    levels = _band_levels(blocks)
    change = levels - np.median(levels, axis=0)  # from each band's usual level
    change -= np.median(change, axis=1, keepdims=True)  # less what all bands share, which is only loudness
    return bool(change.max() > MIN_CHANGE_DB)


def _band_levels(blocks: Samples) -> NDArray[np.float64]:
    """[blocks, BANDS], in decibels."""
    spectrum = np.fft.rfft(blocks * np.hanning(BLOCK))[:, FIRST_BIN : FIRST_BIN + BANDS * BAND_BINS]
    energies = np.square(np.abs(spectrum)).reshape(len(blocks), BANDS, BAND_BINS).sum(2)
    levels: NDArray[np.float64] = 10 * np.log10(energies + 1e-20)
    return levels.clip(min=levels.max(1, keepdims=True) - RANGE_DB)
