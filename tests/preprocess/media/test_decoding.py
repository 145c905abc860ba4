"""Pictures and recordings as people really have them, and files that are built to hurt."""

import io
import random
import struct

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageDraw

from baton_preprocess.media.decoding.audio import AudioDecoder
from baton_preprocess.media.decoding.pictures import FORMATS, PictureDecoder
from baton_shared.errors import RequestError
from baton_shared.settings.media import MediaSettings
from tests.support.media_files import (
    AUDIO_FORMATS,
    RATE,
    compressed_silence,
    noise,
    photo,
    png_that_claims,
    recorded,
    recorded_channels,
    saved,
    tone,
)
from tests.support.media_servers import Origin

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.Image", "ignore:::PIL.TiffImagePlugin")

PHOTO = photo(96, 48)
# What each EXIF orientation does to the stored pixels.
UPRIGHT = {
    2: np.fliplr,
    3: lambda stored: np.rot90(stored, 2),
    4: np.flipud,
    5: lambda stored: stored.swapaxes(0, 1),
    6: lambda stored: np.rot90(stored, -1),
    7: lambda stored: np.rot90(stored, 2).swapaxes(0, 1),
    8: np.rot90,
}


def pixels(content):
    picture = PictureDecoder(MediaSettings.max_image_pixels).decode(content)
    assert picture.mode == "RGB"
    return np.asarray(picture).astype(int)


def samples(content, max_seconds=MediaSettings.max_audio_seconds):
    return AudioDecoder(max_seconds).decode(content)


def refusal(decode, *arguments):
    with pytest.raises(RequestError) as caught:
        decode(*arguments)
    return caught.value


def pitch(sound):
    return np.abs(np.fft.rfft(sound)).argmax() * RATE / len(sound)


@pytest.mark.parametrize("form", FORMATS)
def test_every_picture_format_is_read(form):
    assert np.abs(pixels(saved(PHOTO, form, quality=95) if form != "TIFF" else saved(PHOTO, form)) - PHOTO).mean() < 12


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_orientation_is_applied_once(form):
    stored = pixels(saved(PHOTO, form))
    for orientation, turn in UPRIGHT.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        assert np.array_equal(pixels(saved(PHOTO, form, exif=exif.tobytes())), turn(stored)), orientation


def test_broken_exif_is_passed_over():
    assert np.array_equal(pixels(saved(PHOTO, exif=b"Exif\0\0not TIFF at all")), PHOTO)


def test_what_is_transparent_is_white():
    disc, expected = Image.new("RGBA", (40, 40)), Image.new("RGB", (40, 40), "white")
    for picture in (disc, expected):
        ImageDraw.Draw(picture).ellipse((8, 8, 32, 32), "black")
    keyed = Image.new("RGB", (40, 40), "lime")
    keyed.paste(disc, mask=disc)
    files = [saved(disc), saved(disc.convert("LA")), saved(disc.quantize()), saved(disc, "GIF"), saved(disc, "TIFF")]
    for content in [*files, saved(disc, "WEBP", lossless=True), saved(keyed, transparency=(0, 255, 0))]:
        assert np.array_equal(pixels(content), expected)
    assert (pixels(saved(Image.new("RGBA", (2, 2), (0, 0, 0, 128)))) == 127).all()


@pytest.mark.parametrize(
    ("mode", "value", "form"),
    [
        ("I;16", 32896, "PNG"),
        ("I;16B", 32896, "TIFF"),
        ("I", 32896, "TIFF"),
        ("F", 0.502, "TIFF"),
        ("L", 128, "BMP"),
        ("CMYK", (0, 0, 0, 127), "JPEG"),
        ("YCbCr", (128, 128, 128), "JPEG"),
        ("LAB", (137, 128, 128), "TIFF"),
    ],
)
def test_mid_grey_is_mid_grey_in_any_mode_and_depth(mode, value, form):
    assert np.abs(pixels(saved(Image.new(mode, (8, 8), value), form)) - 128).max() <= (mode == "LAB")


@pytest.mark.parametrize("form", ["GIF", "WEBP", "PNG", "TIFF"])
def test_an_animation_is_its_first_frame(form):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert np.array_equal(pixels(saved(first, form, save_all=True, append_images=[second], lossless=True)), first)


def test_a_claim_of_too_many_pixels_is_refused_unread():
    gif = bytearray(saved(PHOTO, "GIF"))
    gif[6:10] = struct.pack("<HH", 65535, 65535)
    for content in (png_that_claims(40_000, 25_000), png_that_claims(12_000, 12_000), png_that_claims(1, 10**8), gif):
        error = refusal(pixels, bytes(content))
        assert error.status == 413 and "--max-image-pixels" in error.message


def test_files_that_are_only_slow_to_decode_are_refused(monkeypatch):
    jpeg = saved(PHOTO, "JPEG", progressive=True)
    assert np.abs(pixels(jpeg) - PHOTO).mean() < 12
    assert "scans" in refusal(pixels, jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 300 + jpeg[-2:]).message
    assert "packets" in refusal(samples, compressed_silence(hours=0.004, packet_samples=16), 60).message
    monkeypatch.setattr("baton_preprocess.media.decoding.audio.MAX_FORMAT_CHANGES", 2)
    first, second = (recorded(tone(1), "mp3", rate) for rate in (32_000, 48_000))
    assert "changes its format" in refusal(samples, (first + second) * 2).message


def test_what_is_not_a_whole_picture_is_refused_with_the_reason():
    assert "web page" in refusal(pixels, b"\n<!doctype html>").message
    assert "empty" in refusal(pixels, b"").message
    assert "Send JPEG" in refusal(pixels, saved(PHOTO, "EPS")).message
    for form in ("JPEG", "PNG"):
        assert "cut short" in refusal(pixels, (whole := saved(PHOTO, form))[: len(whole) * 2 // 3]).message


@pytest.mark.parametrize("extension", AUDIO_FORMATS)
def test_every_audio_format_is_read(extension):
    sound = samples(recorded(tone(2), extension, 48_000, "stereo"))
    assert sound.dtype == np.float32
    assert len(sound) / RATE == pytest.approx(2, abs=0.06) and pitch(sound) == pytest.approx(440, abs=1)


@pytest.mark.parametrize("rate", [8000, 11_025, 22_050, 44_100, 48_000, 192_000])
def test_any_rate_plays_at_the_right_speed(rate):
    sound = samples(recorded(tone(5), rate=rate))
    assert len(sound) == 5 * RATE and np.abs(sound - tone(5))[100:-100].max() < 0.01


@pytest.mark.parametrize(("channels", "subtype"), [(2, "PCM_U8"), (3, "PCM_24"), (8, "FLOAT"), (11, "DOUBLE")])
def test_any_channels_of_any_depth_are_averaged(channels, subtype):
    tracks = np.zeros((RATE, channels), np.float32)
    tracks[:, -1] = tone(1)
    soundfile.write(file := io.BytesIO(), tracks, RATE, subtype, format="WAV")
    np.testing.assert_allclose(samples(file.getvalue()), tone(1) / channels, atol=0.01)


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.8), (0, 1, -1), (1, -1, 0, 0, 1, -1)])
@pytest.mark.parametrize("form", ["WAV", "OGG"])
def test_channels_that_would_cancel_give_the_sound_of_one(gains, form):
    hiss = noise(3, -60)  # which is in phase
    sound = samples(recorded_channels(*(gain * tone(3) + hiss for gain in gains), form=form))
    assert min(np.std(sound - tone(3)), np.std(sound + tone(3))) < 0.02


def test_channels_that_cancel_in_one_part_are_still_averaged_in_the_rest():
    left, right = tone(4), np.concatenate([tone(2, 700), -tone(2)])
    expected = np.concatenate([(tone(2) + tone(2, 700)) / 2, tone(2)])
    np.testing.assert_allclose(samples(recorded_channels(left, right)), expected, atol=1e-3)


def test_recordings_that_were_joined_or_cut_off_are_read():
    joined = recorded(tone(2), "mp3", 44_100, "stereo") + recorded(tone(2), "mp3", 22_050)
    assert len(samples(joined)) / RATE == pytest.approx(4, abs=0.3)
    for extension in ("wav", "mp3", "flac", "webm"):
        whole = recorded(tone(8), extension)
        assert 2 < len(samples(whole[: len(whole) // 2])) / RATE < 6


def test_samples_that_are_not_numbers_do_not_reach_the_model():
    soundfile.write(
        file := io.BytesIO(), np.array([np.nan, np.inf, 1e38] * 99, np.float32), RATE, "FLOAT", format="WAV"
    )
    assert np.abs(samples(file.getvalue())).max() <= 32_768


def test_a_recording_that_is_too_long_is_refused():
    silence = compressed_silence(hours=1.1)
    assert len(silence) < 100_000
    soundfile.write(slow := io.BytesIO(), np.zeros(100_000), 1, format="WAV")
    for content, limit in ((silence, 3600), (slow.getvalue(), 3600), (recorded(tone(3), "ogg"), 2)):
        error = refusal(samples, content, limit)
        assert error.status == 413 and "--max-audio-seconds" in error.message
    assert len(samples(recorded(tone(2), "mp3"), 2)) == 2 * RATE


def test_what_is_not_audio_is_refused_with_the_list_of_formats():
    for content in (b"", b"<html>", saved(PHOTO), random.Random(0).randbytes(5000), recorded(tone(1))[:44]):
        assert "WAV, MP3" in refusal(samples, content).message


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(recorded(tone(1)))
    refusal(samples, b"ffconcat version 1.0\nfile own.wav\n")
    with Origin() as origin:
        url = origin.serve("a.mp3", recorded(tone(1), "mp3"))
        refusal(samples, f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n".encode())
        assert not origin.requests


def test_a_damaged_file_is_decoded_or_refused_and_nothing_else():
    rng, small = random.Random(0), photo(24, 16)
    files = [(PictureDecoder(10_000).decode, saved(small, form)) for form in FORMATS]
    files += [(AudioDecoder(5).decode, recorded(tone(0.2), extension)) for extension in AUDIO_FORMATS]
    outcomes = set()
    for decode, whole in files * 25:
        content = bytearray(whole)
        for _ in range(rng.randint(1, 4)):
            content[rng.randrange(min(len(content), rng.choice([60, 600, 6000])))] = rng.choice(
                [0, 255, rng.randrange(256)]
            )
        try:
            decode(bytes(content))
            outcomes.add(200)
        except RequestError as error:
            outcomes.add(error.status)
    assert outcomes == {200, 400, 413}
