"""A real preprocess worker for a media model, with no engine behind it. It must do all this without torch."""

import asyncio
import threading

import psutil
import pytest

from baton_preprocess.preparer import Preparer
from baton_preprocess.threads import LARGE, MEDIA_THREADS, Threads
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, Prepare, Prepared, Text, TextPart, Turn
from baton_shared.messages.session import Cancel, Report
from baton_shared.messages.transcription import Recording
from baton_shared.model.folder import open_model
from baton_shared.settings.markup import MarkupSettings
from baton_shared.settings.model import ModelSettings
from tests.support.lone_worker import lone_worker
from tests.support.media_files import compressed_silence, data_url, png_that_claims, recorded, siren, square
from tests.support.media_servers import NO_PROXIES, Origin
from tests.support.processor_folders import WHISPER

LOCAL = NO_PROXIES | {"BATON_ALLOWED_MEDIA_DOMAINS": "127.0.0.1"}


@pytest.fixture
def origin():
    with Origin() as origin:
        origin.serve("a.png", square("red"))
        yield origin


def showing(number, *urls, kind="image"):
    return Prepare(number, Chat([Turn("user", [MediaPart(kind, url, f"part{at}") for at, url in enumerate(urls)])]))


def cap_memory(worker, more_bytes):
    """Past the cap, an allocation fails and the answer is another than the tests expect. Only Linux has it."""
    if hasattr(process := psutil.Process(worker.process.pid), "rlimit"):
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + more_bytes,) * 2)


async def test_downloads_that_hang_hold_up_nothing_and_are_no_stall(picture_model, origin):
    variables = LOCAL | {"BATON_MEDIA_TIMEOUT": "5", "BATON_STALL_TIMEOUT": "2"}
    async with lone_worker("preprocess", picture_model, **variables) as worker:
        hanging = f"{origin.url}/a.png?fault=hang"
        for number in range(25):
            worker.link.send(showing(number, f"{origin.url}/a.png", hanging, hanging))
        worker.link.send(Cancel([0]))
        worker.link.send(Prepare(25, Text("hi")))
        assert isinstance(await worker.next(), Prepared)
        failures = [await worker.next() for _ in range(24)]
        assert {failure.id for failure in failures} == set(range(1, 25))
        assert {(failure.status, failure.code) for failure in failures} == {(400, "media_timeout")}
        assert all(failure.message.startswith(f"{failure.param}: ") for failure in failures)
        assert origin.asked["/a.png?fault=hang"] >= 48  # A request's parts were fetched side by side.
        assert (await worker.next(Report)).state == "ready"


async def test_text_does_not_queue_behind_media():
    threads, done = Threads(), threading.Event()
    decoding = [asyncio.ensure_future(threads.run(done.wait, 0, media=True)) for _ in range(MEDIA_THREADS + 2)]
    try:
        await asyncio.sleep(0)
        assert [await threads.run(lambda: "text", size) for size in (1, LARGE)] == ["text", "text"]
    finally:
        done.set()
        await asyncio.gather(*decoding)
        threads.close()


async def test_pictures_past_a_limit_are_refused_under_a_memory_cap(picture_model, origin):
    variables = LOCAL | {"BATON_LIMIT_MM_PER_PROMPT": '{"image": 2, "video": 0}'}
    async with lone_worker("preprocess", picture_model, **variables) as worker:
        cap_memory(worker, 250 << 20)
        red = data_url(square("red"))
        for urls, status, words in (
            ([red, data_url(png_that_claims(40_000, 25_000))], 413, "part1: the picture is too large"),
            ([f"{origin.url}/a.png?fault=endless"], 413, "--max-media-bytes"),
            ([red] * 3, 400, "part2: a request may have at most 2 image parts"),
        ):
            failure = await worker.ask(showing(1, *urls))
            assert failure.status == status and words in failure.message
        assert "takes no audio input" in (await worker.ask(showing(2, red, kind="audio"))).message
        assert "takes no audio input" in (await worker.ask(Prepare(3, Recording(b"", "transcribe")))).message
        first, second = (await worker.ask(showing(4, red, f"{origin.url}/a.png"))).prompt.media
        assert first.digest == second.digest


async def test_a_picture_for_a_tower_that_is_not_run_is_refused_with_the_reason(picture_model):
    async def run(step, size, media=False, grammar=False):
        return step()

    def preparer(**settings):
        return Preparer(open_model(ModelSettings(str(picture_model), **settings)), MarkupSettings())

    tower = {"vision_config": {}}
    hello = Prepare(0, Chat([Turn("user", [TextPart("Hello")])]))
    expected, _ = await preparer().prepare(hello, run)
    for settings, reason in (
        ({"language_model_only": True, "hf_overrides": tower}, "started with --language-model-only"),
        ({"hf_overrides": tower | {"model_type": "muse_glimmer"}}, "which Baton does not implement"),
    ):
        text_only = preparer(**settings)
        assert (await text_only.prepare(hello, run))[0].prompt.token_ids == expected.prompt.token_ids
        with pytest.raises(RequestError, match=f"part0: .* takes no image input, only text.*{reason}"):
            await text_only.prepare(showing(1, data_url(square("red"))), run)


async def test_hours_of_silence_are_refused_under_a_memory_cap():
    async with lone_worker("preprocess", WHISPER) as worker:
        cap_memory(worker, 150 << 20)  # An hour's samples alone would take 230 MB.
        failure = await worker.ask(Prepare(1, Recording(compressed_silence(hours=3), "transcribe")))
        assert failure.status == 413 and failure.message.startswith("file: the recording is longer than 3600 s")
        plan = (await worker.ask(Prepare(2, Recording(recorded(siren(1)), "transcribe")))).transcription
        assert (plan.seconds, len(plan.windows), len(plan.languages)) == (1, 1, 99)
