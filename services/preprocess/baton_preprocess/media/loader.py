"""Takes each part of a request from its URL to its cut: downloads on the event loop, the rest on the media threads."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from baton_preprocess.media.decoding.audio import AudioDecoder
from baton_preprocess.media.decoding.pictures import PictureDecoder
from baton_preprocess.media.fetching.download import Downloader
from baton_preprocess.media.fetching.local import LocalReader, check_size, scheme_of
from baton_preprocess.media.holdings import REQUEST_BYTES, Holdings, Share
from baton_preprocess.media.processors.interface import Cut, Model, Processor
from baton_preprocess.media.recent import RecentCuts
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
        self._audio = AudioDecoder(settings.max_audio_seconds)
        self._holdings = Holdings(max(REQUEST_BYTES, 2 * settings.max_media_bytes))
        self._recent = RecentCuts()

    @asynccontextmanager
    async def cuts(self, parts: list[MediaPart], run: RunStep) -> AsyncIterator[list[Cut]]:
        """They count as held until the block ends. The first part to fail ends the others."""
        self._check_count([part.where for part in parts])
        turn = asyncio.Lock()  # One part at a time is decoded, so that other requests' parts come in between.
        with self._holdings.share() as share:
            tasks = [asyncio.create_task(self._load(part, run, share, turn)) for part in parts]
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
        with _naming("file"), self._holdings.share() as share:
            check_size(len(recording.content), self._max_bytes)
            share.hold(len(recording.content))
            plan, frames = await run(
                lambda: transcriber.plan(recording, self._audio.decode(recording.content)), STEP_SIZE, media=True
            )
            share.hold(sum(map(len, frames)))
            return plan, frames

    async def _load(self, part: MediaPart, run: RunStep, share: Share, turn: asyncio.Lock) -> Cut:
        with _naming(part.where):
            share.hold(len(part.url))  # A data: URL is the file.
            is_remote = scheme_of(part.url) in ("http", "https")
            downloaded = await self._downloader.download(part.url, share) if is_remote else None
            async with turn:
                cut = await run(lambda: self._cut(part, downloaded), STEP_SIZE, media=True)
                share.release(len(downloaded or b""))
                share.hold(cut.nbytes)
            return cut

    def _cut(self, part: MediaPart, downloaded: bytes | None) -> Cut:
        content = self._local.read(part.url) if downloaded is None else downloaded
        decode = self._pictures.decode if part.kind == "image" else self._audio.decode
        return self._recent.get(content, part.low_detail, lambda: self._processor.cut(decode(content), part.low_detail))

    def _check_count(self, places: list[str]) -> None:
        if len(places) > self.max_parts:
            where = places[self.max_parts]
            raise RequestError(
                f"{where}: a request may have at most {self.max_parts} {self._processor.kind} parts"
                f" (--limit-mm-per-prompt), and this one has {len(places)}.",
                param=where,
            )


@contextmanager
def _naming(where: str) -> Iterator[None]:
    """The steps of a part word their errors to follow its name."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{where}: {error.message}", param=where, status=error.status, code=error.code) from None


def _part_limit(limits: dict[str, int], kind: str) -> int:
    """vLLM's users write "video": 0 by habit, and that limit is kept."""
    for name, limit in limits.items():
        if limit < 0 or (limit and name not in ("image", "audio")):
            raise StartupError(f'--limit-mm-per-prompt cannot set "{name}" to {limit}: it counts "image" and "audio".')
    return limits.get(kind, DEFAULT_PARTS)
