"""PyAV and pillow-heif bundle GPL codecs. Without them Baton serves everything that needs neither."""

import os

import pytest

from baton_shared.messages.preprocess import Chat, MediaPart, Prepare, Prepared, Text, Turn
from baton_shared.messages.transcription import Recording
from tests.support.checkpoints import write_json
from tests.support.lone_worker import lone_worker
from tests.support.media_files import asking, data_url, photo, recorded, saved, square, tone
from tests.support.processor_folders import WHISPER, write_picture_files
from tests.support.stack import Stack


@pytest.fixture
def uninstalled(tmp_path_factory):
    """Variables under which no Python process can find or import either package."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import sys; sys.modules.update(av=None, pillow_heif=None)")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.mark.full
def test_a_text_model_is_served(tiny_model, uninstalled):
    with Stack(tiny_model, env=uninstalled) as stack:
        body = {"messages": asking("Hello"), "max_tokens": 4, "ignore_eos": True}
        assert stack.request("/v1/chat/completions", body)[1]["usage"]["completion_tokens"] == 4


async def test_a_vision_model_takes_text_and_other_pictures_and_refuses_heic_by_name(tmp_path, uninstalled):
    def showing(content):
        return Chat([Turn("user", [MediaPart("image", data_url(content), "part")])])

    write_json(tmp_path / "config.json", {"model_type": "qwen2_vl", "eos_token_id": 2, "vision_config": {}})
    write_picture_files(tmp_path, "qwen2_vl")
    async with lone_worker("preprocess", tmp_path, **uninstalled) as worker:
        assert isinstance(await worker.ask(Prepare(0, Text("hi"))), Prepared)
        assert len((await worker.ask(Prepare(1, showing(square("red"))))).prompt.media) == 1
        failure = await worker.ask(Prepare(2, showing(saved(photo(64, 64), "HEIF"))))
        assert (failure.status, failure.code) == (400, "media_unsupported") and "pillow-heif" in failure.message
        assert (await worker.ask(Prepare(3, showing(b"no picture")))).code == "media_invalid"


async def test_an_audio_model_starts_and_refuses_a_recording_by_name(uninstalled):
    async with lone_worker("preprocess", WHISPER, **uninstalled) as worker:
        failure = await worker.ask(Prepare(0, Recording(recorded(tone(1)), "transcribe")))
        assert (failure.status, failure.code) == (400, "media_unsupported") and "PyAV" in failure.message
