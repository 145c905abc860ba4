"""Fetches, decodes and processes a request's media. Downloads run on the event loop, the rest on the media threads."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from baton_preprocess.media.budget import REQUEST_BYTES, ByteBudget, Reservation
from baton_preprocess.media.cache import CutCache
from baton_preprocess.media.decoding.pictures import PictureDecoder
from baton_preprocess.media.fetching.download import Downloader
from baton_preprocess.media.fetching.local import LocalReader, check_size, scheme_of
from baton_preprocess.media.processors.interface import Cut, Model, Processor, Samples
from baton_preprocess.media.transcribers import load_transcriber
from baton_preprocess.threads import SLOWEST_RATE, RunStep
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.preprocess import MediaPart
from baton_shared.messages.transcription import Recording, Transcription
from baton_shared.settings.media import MediaSettings

DEFAULT_PARTS = 64
# A file's size says little about the work in it, so each step is given what the largest may need on a loaded machine.
STEP_SIZE = 120 * SLOWEST_RATE


class MediaLoader:
    def __init__(self, model: Model, processor: Processor, settings: MediaSettings) -> None:
        self._processor = processor
        self._transcriber = load_transcriber(model, processor)
        self.max_parts = _part_limit(settings.limit_mm_per_prompt or {}, processor.kind)
        self._max_bytes = settings.max_media_bytes
        self._downloader, self._local = Downloader(settings), LocalReader(settings)
        self._pictures = PictureDecoder(settings.max_image_pixels)
        self._decode_audio = _audio_decoder(settings.max_audio_seconds)
        self._budget = ByteBudget(max(REQUEST_BYTES, 2 * settings.max_media_bytes))
        self._cache = CutCache()

    @asynccontextmanager
    async def cuts(self, parts: list[MediaPart], run: RunStep) -> AsyncIterator[list[Cut]]:
        """Each part's tensors, which count against the budget until the block ends. A failed part cancels the rest."""
        self._check_count([part.where for part in parts])
        decode_lock = asyncio.Lock()  # One part is decoded at a time, so that other requests' parts come in between.
        with self._budget.reserve() as reservation:
            tasks = [asyncio.create_task(self._load(part, run, reservation, decode_lock)) for part in parts]
            try:
                yield await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def transcription(self, recording: Recording, run: RunStep) -> tuple[Transcription, list[bytes]]:
        transcriber = self._transcriber
        assert transcriber is not None  # Every audio model has one.
        self._check_count(["file"])
        transcriber.check(recording)
        with _errors_at("file"), self._budget.reserve() as reservation:
            check_size(len(recording.content), self._max_bytes)
            reservation.add(len(recording.content))
            plan, frames = await run(
                lambda: transcriber.plan(recording, self._decode_audio(recording.content)), STEP_SIZE, media=True
            )
            reservation.add(sum(map(len, frames)))
            return plan, frames

    async def _load(self, part: MediaPart, run: RunStep, reservation: Reservation, decode_lock: asyncio.Lock) -> Cut:
        with _errors_at(part.where):
            reservation.add(len(part.url))  # A data: URL is the file.
            is_remote = scheme_of(part.url) in ("http", "https")
            downloaded = await self._downloader.download(part.url, reservation) if is_remote else None
            async with decode_lock:
                cut = await run(lambda: self._cut(part, downloaded), STEP_SIZE, media=True)
                reservation.release(len(downloaded or b""))
                reservation.add(cut.nbytes)
            return cut

    def _cut(self, part: MediaPart, downloaded: bytes | None) -> Cut:
        content = self._local.read(part.url) if downloaded is None else downloaded
        decode = self._pictures.decode if part.kind == "image" else self._decode_audio
        return self._cache.get(content, part.low_detail, lambda: self._processor.cut(decode(content), part.low_detail))

    def _check_count(self, places: list[str]) -> None:
        if len(places) > self.max_parts:
            where = places[self.max_parts]
            raise RequestError(
                f"{where}: a request may have at most {self.max_parts} {self._processor.kind} parts"
                f" (--limit-mm-per-prompt), and this one has {len(places)}.",
                param=where,
            )


def _audio_decoder(max_seconds: float) -> Callable[[bytes], Samples]:
    """PyAV's wheels bundle GPL codecs, so an installation may leave it out."""
    try:
        from baton_preprocess.media.decoding.audio import AudioDecoder
    except ImportError:
        return _refuse_audio
    return AudioDecoder(max_seconds).decode


def _refuse_audio(content: bytes) -> Samples:
    raise RequestError(
        "this server cannot decode audio, because PyAV is not installed there (`pip install av`).",
        code="media_unsupported",
    )


@contextmanager
def _errors_at(where: str) -> Iterator[None]:
    """Puts a part's place in the request before the message of any error that the block raises."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{where}: {error.message}", param=where, status=error.status, code=error.code) from None


def _part_limit(limits: dict[str, int], kind: str) -> int:
    """A limit of 0 is accepted for any kind of media, since vLLM's users often write "video": 0."""
    for name, limit in limits.items():
        if limit < 0 or (limit and name not in ("image", "audio")):
            raise StartupError(f'--limit-mm-per-prompt cannot set "{name}" to {limit}: it counts "image" and "audio".')
    return limits.get(kind, DEFAULT_PARTS)
