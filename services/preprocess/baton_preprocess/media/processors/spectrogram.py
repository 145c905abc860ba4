"""Whisper's log-mel spectrogram, which Voxtral reads too."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from baton_preprocess.media.processors.interface import SAMPLE_RATE, Samples

FRAME = 400  # samples
HOP = 160
RANGE = 8.0  # powers of ten that are kept below the loudest value

# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
KNEE_HERTZ, KNEE_MELS, LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


def log_mel(samples: Samples, bins: int, window_frames: int) -> NDArray[np.float32]:
    """[windows, bins, window_frames], of the samples padded with silence to whole windows."""
    window = window_frames * HOP
    count = max(1, -(-len(samples) // window))
    padded = np.pad(np.pad(samples, (0, count * window - len(samples))), FRAME // 2, mode="reflect")
    frames = sliding_window_view(padded, FRAME)[::HOP][:-1].reshape(count, window_frames, FRAME)
    taper = np.hanning(FRAME + 1)[:-1]
    energies = np.empty((count, bins, window_frames), np.float32)
    for out, own in zip(energies, frames, strict=True):
        spectrum = np.fft.rfft(own * taper)
        power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
        # Each filter covers a few frequencies. A matrix product would also wake BLAS threads on the engine's cores.
        for row, (first, weights) in zip(out, _filters(bins), strict=True):
            row[:] = (weights[:, None] * power[first : first + len(weights)]).sum(0)
    np.log10(np.maximum(energies, 1e-10, out=energies), out=energies)
    np.maximum(energies, energies.max() - RANGE, out=energies)
    energies += 4
    energies /= 4
    return energies


@cache
def _filters(bins: int) -> list[tuple[int, NDArray[np.float64]]]:
    """Triangles of equal area, each as its first frequency's index and its weights."""
    top = SAMPLE_RATE / 2
    mels = np.linspace(0, KNEE_MELS + np.log(top / KNEE_HERTZ) / LOG_STEP, bins + 2)
    corners = KNEE_HERTZ * np.where(mels < KNEE_MELS, mels / KNEE_MELS, np.exp(LOG_STEP * (mels - KNEE_MELS)))
    frequencies = np.linspace(0, top, FRAME // 2 + 1)
    filters = []
    for low, peak, high in sliding_window_view(corners, 3):
        first, stop = np.searchsorted(frequencies, [low, high])
        filters.append((int(first), np.interp(frequencies[first:stop], [low, peak, high], [0, 2 / (high - low), 0])))
    return filters
