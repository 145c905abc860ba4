"""Steady sounds never reach a speech model, and speech always does."""

import numpy as np
import pytest

from baton_preprocess.media.decoding.audio import AudioDecoder
from baton_preprocess.media.voice_activity import may_hold_speech
from tests.support.media_files import RATE, noise, recorded, speech, tone

STEADY = {
    "a constant offset": lambda: np.full(RATE, 0.1, np.float32),
    "a tone": lambda: tone(3),
    "mains hum": lambda: sum(tone(3, 50 * n) / (20 * n) for n in range(1, 9)) + noise(3, -70),
    "noise that fades in": lambda: noise(3, -30) * np.linspace(0, 1, 3 * RATE, dtype=np.float32),
    "noise between silences": lambda: np.pad(noise(2, -40), 2 * RATE),
    "noise in an MP3": lambda: AudioDecoder(9).decode(recorded(noise(3, -50), "mp3")),
}


@pytest.mark.parametrize("slope", [0, 1, 2])
@pytest.mark.parametrize(("seconds", "dbfs"), [(1, -15), (2, -70), (10, -40), (31, -55)])
def test_noise_of_any_colour_and_level_is_not_speech(seconds, dbfs, slope):
    assert not may_hold_speech(noise(seconds, dbfs, slope))


@pytest.mark.parametrize("name", STEADY)
def test_a_steady_sound_is_not_speech(name):
    assert not may_hold_speech(STEADY[name]())


@pytest.mark.parametrize("slope", [0, 1, 2])
def test_speech_is_kept_under_noise_ten_decibels_louder(slope):
    assert may_hold_speech(speech() + noise(len(speech()) / RATE, 20 * np.log10(speech().std()) + 10, slope))


def test_faint_speech_and_one_word_in_long_noise_are_kept():
    assert may_hold_speech(speech() / 1000) and may_hold_speech(speech("oh"))
    for start in (0, 15, 29.8, 39):
        sound, first = noise(40, -35), int(start * RATE)
        sound[first : first + len(speech("no"))] += speech("no")
        assert may_hold_speech(sound)
