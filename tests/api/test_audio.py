"""The transcription routes' own work, against stand-in workers: the form, the windows, the times and the formats."""

import aiohttp
import openai
import pytest

from baton_api.dialects.audio.formats import respond
from baton_api.dialects.audio.languages import language_code
from baton_api.dialects.audio.segments import is_speech, segments_of
from baton_api.dialects.audio.transcript import Transcript
from baton_api.generation.events import Answer, Candidate, Echo, Start, Token, TokenLogprobs
from baton_shared.messages.engine import Generate
from baton_shared.messages.preprocess import Prepare, Prepared
from baton_shared.messages.prompt import Prompt
from baton_shared.messages.transcription import Recording, Transcription, Window
from tests.api.stand_ins import stand_in_api, stand_in_model

FILE = ('Grüße; "1".wav', b"\r\n--bytes\r\n\r\n\x00\xff")
TIME, NO_SPEECH = 1000, 999
PLAN = Transcription(3700, [], "en", no_speech_id=NO_SPEECH, first_timestamp_id=TIME)


def plan_two_windows(api, frame_bytes=1, **fields):
    windows = [Window(30 * index, 30 * index + 30, Prompt([7, 0, 8]), (index, index + 1)) for index in range(2)]
    plan = Transcription(60, windows, None, languages={65: "de"}, **fields)
    frames = [b"a" * frame_bytes, b"b" * frame_bytes]
    api.preprocess.answer = lambda message: (Prepared(message.id, Prompt([]), transcription=plan), frames)


def segments(*said, logprob=-0.5, no_speech=-9.0):
    """Of a window from 3600 s to 3610 s, in which the model said these times and words."""

    def token(token_id, text="", top=()):
        return Token(0, token_id, text, TokenLogprobs(Candidate(token_id, b"", False, logprob, 1), list(top)))

    tokens = [token(5, each) if isinstance(each, str) else token(TIME + round(each * 50)) for each in said]
    prompt = [token(1), token(2, top=[Candidate(NO_SPEECH, b"", True, no_speech, 1)])]
    answer = Answer(Start(0, [1, 2], 0, 0, Echo("", prompt)), tokens)
    return segments_of(PLAN, Window(3600, 3610, Prompt([]), (0, 0)), answer, 0.0)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on translations
async def test_the_detected_language_goes_into_each_window_with_its_own_frames():
    async with stand_in_api() as api:
        plan_two_windows(api, logit_bias={9: -100.0})
        answer = await api.client.audio.translations.create(
            model="whisper-1",
            file=FILE,
            prompt="42",
            response_format="verbose_json",
            extra_body={"max_completion_tokens": 3},
        )
        assert api.preprocess.messages(Prepare)[-1].input == Recording(
            FILE[1], "translate", None, "42", timestamps=True
        )
        asked = [(each.prompt.token_ids, frames) for each, frames in api.engine.heard if isinstance(each, Generate)]
        assert asked == [([7], [b"a"]), ([7, 65, 8], [b"a"]), ([7, 65, 8], [b"b"])]
        assert api.engine.messages(Generate)[-1].sampling.logit_bias == {9: -100.0}
        assert (answer.language, answer.duration, len(answer.text)) == ("de", 60, 6)
        assert [(each.id, each.start, each.end) for each in answer.segments] == [(0, 0, 30), (1, 30, 60)]


async def test_a_window_that_loops_to_its_limit_is_tried_again_with_seeded_noise(monkeypatch):
    monkeypatch.setattr("tests.api.stand_ins.Engine.context", 8)
    async with stand_in_api() as api:
        plan_two_windows(api, first_timestamp_id=200)
        await api.client.audio.transcriptions.create(model="stand-in", file=FILE)
        draws = [each.sampling for each in api.engine.messages(Generate)[1:]]
        assert [each.temperature for each in draws] == [0, 0, 0.4, 0.4, 0.8, 0.8]
        assert {each.seed for each in draws[2:]} == {0}


async def test_admission_counts_a_recordings_tensors():
    async with stand_in_api(max_held_bytes=100_000) as api:
        plan_two_windows(api, frame_bytes=60_000)
        with pytest.raises(openai.BadRequestError, match="--max-held-bytes"):
            await api.client.audio.transcriptions.create(model="stand-in", file=FILE)
        assert api.server.admission.bytes.used == 0


async def test_a_bad_form_is_refused_by_the_name_of_its_field():
    async with stand_in_api() as api:

        async def refusal(data, **options):
            async with api.http.post("/v1/audio/transcriptions", data=data, **options) as response:
                return response.status, (await response.json())["error"]["param"]

        for name, value in (
            ("temperature", "warm"),
            ("temperature", "NaN"),
            ("response_format", "diarized_json"),
            ("language", "Klingon"),
            ("stream", "True"),
            ("timestamp_granularities[]", "word"),
            ("prompt", b"\xff"),
            ("beam_size", "5"),
            ("file", b"again"),
        ):
            form = aiohttp.FormData(default_to_multipart=True)
            form.add_field("file", FILE[1], filename=FILE[0])
            form.add_field(name, value, filename="f" if isinstance(value, bytes) else None)
            assert await refusal(form) == (400, name.removesuffix("[]"))
        assert (await refusal(b"{}"))[0] == 415
        for body in (b"", b"--b\r\nContent-Disposition: form-data; name=file\r\n\r\nhalf", b"--b\r\n\r\n\r\n--b--"):
            assert (await refusal(body, headers={"Content-Type": "multipart/form-data; boundary=b"}))[0] == 400
        assert not any(isinstance(each.input, Recording) for each in api.preprocess.messages(Prepare))


def test_a_language_is_a_code_a_locale_or_any_name_that_whisper_has_for_it():
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert {name: language_code(name.title()) for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE
    assert [language_code(given) for given in ("DE", "pt-BR", "auto", None)] == ["de", "pt", None, None]


def test_times_are_offset_and_neither_fall_nor_leave_their_window():
    found = segments(0.5, " One", 4, 3, " two", " three", 6, 7, " ", 8, 8, " four", 11, 11, " made up", 12)
    spans = [(each.start - 3600, each.end - 3600, each.text) for each in found]
    assert spans == [(0.5, 4, " One"), (4, 6, " two three"), (8, 10, " four")]


def test_a_window_is_silent_only_if_the_model_says_so_and_is_unsure():
    assert not is_speech(segments(" you", logprob=-1.2, no_speech=-0.2))
    assert is_speech(segments(" you", logprob=-0.2, no_speech=-0.2)) and is_speech(segments(" you", logprob=-1.2))


def test_subtitles_keep_their_form_whatever_is_said():
    transcript = Transcript("transcribe", "en", 3700, segments(0.5, " a <b>\n\n--> c", 1.26, 2, " d"))
    first, second = "01:00:00,500 --> 01:00:01,260", "01:00:02,000 --> 01:00:10,000"
    assert respond(transcript, "srt").text == f"1\n{first}\na <b> -> c\n\n2\n{second}\nd\n\n"
    cues = f"{first}\na &lt;b&gt; -&gt; c\n\n{second}\nd\n\n".replace(",", ".")
    assert respond(transcript, "vtt").text == f"WEBVTT\n\n{cues}"


async def test_among_several_models_openais_name_means_the_one_that_transcribes(tmp_path, monkeypatch):
    async with stand_in_api() as chat, stand_in_api(served_model_name=("ears",)) as ears:
        plan_two_windows(ears)
        ears.server.default_deployment.folder = stand_in_model(tmp_path, model_type="whisper")
        with monkeypatch.context() as patch:
            patch.setattr(chat.server, "deployments", [*chat.server.deployments, *ears.server.deployments])
            answer = await chat.client.audio.transcriptions.create(
                model="whisper-1", file=FILE, extra_body={"max_completion_tokens": 3}
            )
        assert len(answer.text) == 6 and not chat.engine.messages(Generate)
