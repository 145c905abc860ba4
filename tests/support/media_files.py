"""Makes pictures and recordings, as files and as the parts of a message."""

import base64
import io
import shutil
import struct
import subprocess
import zlib
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pillow_heif
import pytest
import soundfile
from PIL import Image

from baton_preprocess.media.decoding.audio import AudioDecoder

SENTENCE = "I would like to ask you a question about the computer"
RATE = 16_000
# By extension: FFmpeg's names for the container and the codec.
AUDIO_FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("mp4", "aac"),
    "webm": ("webm", "libopus"),
}

pillow_heif.register_heif_opener()


def saved(picture, form="PNG", **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def square(colour, side=64):
    return saved(Image.new("RGB", (side, side), colour))


def photo(width, height, seed=0):
    """Smooth random colours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def png_that_claims(width, height):
    """A few dozen bytes."""
    content = square("red", 1)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def data_url(content, label="image/png"):
    return f"data:{label};base64,{base64.b64encode(content).decode()}"


def image_part(source, detail="auto"):
    return {
        "type": "image_url",
        "image_url": {"url": source if isinstance(source, str) else data_url(source), "detail": detail},
    }


def audio_part(content):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(content).decode(), "format": "wav"}}


def asking(*parts):
    """The messages of one user's turn."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def tone(seconds, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * RATE)) / RATE)).astype(np.float32)


def siren(seconds):
    """Its pitch moves, so it reaches a speech model, as a steady tone does not."""
    times = np.arange(int(seconds * RATE)) / RATE
    return (0.5 * np.sin(2 * np.pi * 1000 * times + 300 * np.sin(2 * np.pi * 2 * times))).astype(np.float32)


def noise(seconds, dbfs, slope=0):
    """White, or with a `slope` of 1 pink and of 2 brown."""
    count = round(seconds * RATE)
    spectrum = np.fft.rfft(np.random.default_rng(count).normal(size=count))
    samples = np.fft.irfft(spectrum * np.fft.rfftfreq(count, 1 / RATE).clip(20) ** (-slope / 2), count)
    return (samples / samples.std() * 10 ** (dbfs / 20)).astype(np.float32)


def recorded_channels(*channels, form="WAV"):
    soundfile.write(file := io.BytesIO(), np.stack(channels, 1), RATE, format=form)
    return file.getvalue()


def recorded(samples, extension="wav", rate=RATE, layout="mono"):
    """`samples` are mono at RATE, and are converted."""
    form, codec = AUDIO_FORMATS[extension]
    with av.open(file := io.BytesIO(), "w", format=form) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def compressed_silence(hours, packet_samples=32_000):
    """FLAC in Matroska that is written as a stream, so that no header tells its length."""
    with av.open(file := io.BytesIO(), "w", format="matroska", options={"live": "1"}) as container:
        stream = container.add_stream("flac", rate=RATE, layout="mono", options={"frame_size": str(packet_samples)})
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2 * RATE), np.int16), "s16", "mono")
        frame.sample_rate, frame.time_base = RATE, Fraction(1, RATE)
        for index in range(int(hours * 1800)):
            frame.pts = index * frame.samples
            container.mux(stream.encode(frame))
    return file.getvalue()


@cache
def speech(text=SENTENCE, voice="en-us"):
    """Samples at RATE. Skips the test if there is no synthesiser."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng to speak a sentence")
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return AudioDecoder(600).decode(subprocess.run(command, capture_output=True, check=True).stdout)
