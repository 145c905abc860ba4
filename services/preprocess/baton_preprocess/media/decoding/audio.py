"""Decodes a recording into mono samples at the models' rate, with FFmpeg's libraries."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer

from baton_preprocess.media.decoding.unknown import describe_unknown
from baton_preprocess.media.processors.interface import SAMPLE_RATE, Samples
from baton_shared.errors import RequestError

OPTIONS = {
    # Other formats, such as playlists, name more files or URLs, which FFmpeg would open past every guard.
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,flac,ogg,mov,matroska,mpeg,amr",
    "protocol_whitelist": "none",
    "max_pixels": str(1 << 24),  # Probing a file decodes a frame of its video or cover.
}
FORMATS = "Send WAV, MP3, FLAC, Ogg, M4A or WebM."
MAX_RATE = 768_000
# Silence compresses to nothing, so the work is bounded too: to that of the longest recording as 48 kHz with 8 channels.
VALUES_PER_SECOND = 48_000 * 8
PACKETS_PER_SECOND = 200  # likewise; a usual packet is four times as long
MAX_FORMAT_CHANGES = 1000
MIX_SAMPLES = SAMPLE_RATE // 2  # How to mix the channels is decided anew for each frame of this length.
LOUDEST = 32_768.0  # full scale is 1, but a file of floats can hold anything


class AudioDecoder:
    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds

    def decode(self, content: bytes) -> Samples:
        try:
            with _open(content) as container:
                self._check_packets(container)
            with _open(content) as container:
                chunks = list(_resampled(self._frames(container)))
        except (av.FFmpegError, ValueError):
            raise RequestError(f"{describe_unknown(content)} {FORMATS}", code="media_invalid") from None
        if not chunks:
            raise RequestError(f"the file holds no audio that can be decoded. {FORMATS}", code="media_invalid")
        return np.concatenate(chunks)

    def _check_packets(self, container: InputContainer) -> None:
        """Adds up the length without decoding. A header's own figure may be missing, a guess or a lie."""
        stream, ticks = container.streams.audio[0], 0
        tick, values = float(stream.time_base or 0), stream.rate * stream.channels
        most_packets = max(self._max_seconds, 60) * PACKETS_PER_SECOND
        for count, packet in enumerate(_packets(container)):
            if count > most_packets:
                raise RequestError(f"the recording has more than {most_packets:.0f} packets.", status=413)
            ticks += packet.duration or 0
            self._check(ticks * tick, ticks * tick * values)

    def _frames(self, container: InputContainer) -> Iterator[av.AudioFrame]:
        seconds = values = 0.0
        stream = container.streams.audio[0]
        for packet in _packets(container):
            with suppress(av.InvalidDataError):  # Players skip a bad packet too; tags at an MP3's end look like one.
                for frame in stream.decode(packet):
                    if not 0 < frame.sample_rate <= MAX_RATE:
                        raise RequestError(f"the sample rate is {frame.sample_rate}; at most {MAX_RATE} is taken.")
                    seconds += frame.samples / frame.sample_rate
                    values += frame.samples * frame.layout.nb_channels
                    self._check(seconds, values)
                    frame.pts = None
                    yield frame

    def _check(self, seconds: float, values: float) -> None:
        limit = self._max_seconds + 0.2  # Encoders pad a recording at both ends.
        if seconds > limit or values > limit * VALUES_PER_SECOND:
            raise RequestError(
                f"the recording is longer than {self._max_seconds:g} s (--max-audio-seconds), or has more samples"
                " than that length has at 48 kHz with 8 channels.",
                status=413,
            )


def _open(content: bytes) -> InputContainer:
    container = av.open(io.BytesIO(content), "r", options=OPTIONS, metadata_errors="ignore")
    if not container.streams.audio or container.streams.audio[0].codec_context is None:
        container.close()
        raise RequestError(f"the file has no audio track that can be decoded. {FORMATS}", code="media_invalid")
    return container


def _packets(container: InputContainer) -> Iterator["av.Packet[av.AudioStream]"]:
    """Up to the end, or to the point at which a recorder was cut off."""
    with suppress(av.InvalidDataError, av.EOFError):
        yield from container.demux(container.streams.audio[0])


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[Samples]:
    """Mono samples at the models' rate. The channels are mixed here, since FFmpeg mixes only layouts that it knows."""
    runs = groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate))
    for changes, (_, run) in enumerate(runs):
        if changes > MAX_FORMAT_CHANGES:
            raise RequestError(f"the recording changes its format more than {MAX_FORMAT_CHANGES} times.", status=413)
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=MIX_SAMPLES)
        for frame in chain(run, [None]):  # None flushes the resampler.
            yield from map(_mono, resampler.resample(frame))


def _mono(frame: av.AudioFrame) -> Samples:
    """The average of the channels, or one of them where they cancel, as when a microphone is wired in reverse."""
    channels = frame.to_ndarray().reshape(frame.samples, -1).T.astype(np.float32, order="C")
    channels = np.nan_to_num(channels, copy=False).clip(-LOUDEST, LOUDEST)
    mono: Samples = channels.mean(0)
    powers = channels.var(1)
    # The sum of unrelated channels has the sum of their powers, and that of channels in phase has more.
    if channels.sum(0).var() < powers.sum() / 2:
        # The loudest could be another channel in each frame, and the sign would flip at every change.
        mono = channels[np.argmax(powers >= powers.max() / 2)].copy()
    return mono
