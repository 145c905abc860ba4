"""What the loader counts as held, and what it remembers."""

import numpy as np
import pytest

from baton_preprocess.media import cache, loader
from baton_preprocess.media.processors.interface import Cut, Piece
from baton_preprocess.preparer import Preparer
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, Prepare, Turn
from baton_shared.messages.transcription import Recording
from baton_shared.settings.markup import MarkupSettings
from baton_shared.settings.media import MediaSettings
from tests.support.media_files import data_url, recorded, siren, square
from tests.support.media_servers import NO_PROXIES, Origin
from tests.support.processor_folders import WHISPER
from tests.support.tokenizer_folders import open_folder

LIMIT = 200_000
FILE = square("red") + bytes(LIMIT // 4)  # Its tensor has about 10,000 bytes.


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(loader, "REQUEST_BYTES", LIMIT)
    for name, value in NO_PROXIES.items():
        monkeypatch.setenv(name, value)


async def prepare(model, given):
    async def run(step, size, media=False, grammar=False):
        return step()

    settings = MediaSettings(max_media_bytes=LIMIT // 2, allowed_media_domains=("127.0.0.1",))
    return (await Preparer(open_folder(model), MarkupSettings(), settings).prepare(Prepare(0, given), run))[0]


def showing(*urls):
    return Chat([Turn("user", [MediaPart("image", url, "part") for url in urls])])


async def test_a_transcriptions_tensors_count_as_held():
    with pytest.raises(RequestError, match=f"file: the request's media takes more than {LIMIT} bytes"):
        await prepare(WHISPER, Recording(recorded(siren(1)), "transcribe"))


async def test_data_urls_count_as_held(picture_model):
    assert len((await prepare(picture_model, showing(*[data_url(FILE)] * 2))).prompt.media) == 2
    with pytest.raises(RequestError, match=f"takes more than {LIMIT} bytes"):
        await prepare(picture_model, showing(*[data_url(FILE)] * 3))


async def test_a_download_no_longer_counts_once_it_is_decoded(picture_model):
    with Origin() as origin:
        url = origin.serve("a.png", square("red") + bytes(LIMIT // 2 - 2000))
        assert len((await prepare(picture_model, showing(url, url))).prompt.media) == 2


def test_a_cut_too_large_to_remember_pushes_out_no_other(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 10)
    small, large = (Cut([Piece("pixels", np.zeros(size, np.uint8), 1, 1)]) for size in (10, 11))
    cuts = cache.CutCache()
    cuts.get(b"small", False, lambda: small)
    assert cuts.get(b"large", False, lambda: large) is large
    assert cuts.get(b"small", False, lambda: large) is small
