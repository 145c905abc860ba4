"""The real whisper-tiny, through all four services and the official client, on synthesised speech."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from baton_preprocess.media.decoding.audio import AudioDecoder
from tests.support.media_files import RATE, SENTENCE, asking, noise, recorded, recorded_channels, speech
from tests.support.processor_folders import WHISPER
from tests.support.stack import Stack, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on translations

GERMAN = "Guten Morgen, ich möchte Ihnen heute eine Frage stellen."
REPEATS, PERIOD = 15, 4.7  # 70.5 s, with speech across both the 30th and the 60th second


@pytest.fixture(scope="module")
def stack():
    speech()  # skips before a server is started
    with Stack(WHISPER) as stack:
        yield stack


def padded(seconds):
    return np.pad(speech(), (0, round(seconds * RATE) - len(speech())))


def transcribe(stack, content, name="speech.wav", **fields):
    return stack.client().audio.transcriptions.create(model=WHISPER, file=(name, content), **fields)


def words(text):
    return re.sub(r"[^\w ]", "", text).lower().strip()


def generated_tokens(stack):
    return float(re.search(r"^\S*generation_tokens_total\S* (\S+)", stack.request("/metrics")[1], re.MULTILINE)[1])


def test_it_hears_the_sentence_with_the_logprobs_of_transformers(stack):
    content = recorded(padded(5))
    answer = transcribe(stack, content, include=["logprobs"])
    assert words(answer.text) == words(SENTENCE) and answer.usage.seconds == 5
    processor, model = (
        WhisperProcessor.from_pretrained(WHISPER),
        WhisperForConditionalGeneration.from_pretrained(WHISPER),
    )
    features = processor(AudioDecoder(5).decode(content), sampling_rate=RATE, return_tensors="pt").input_features
    opening = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    ids = processor.tokenizer.encode(f"{opening} {answer.text}", add_special_tokens=False, return_tensors="pt")
    with torch.no_grad():
        expected = model(features, decoder_input_ids=ids).logits[0, 3:-1].log_softmax(1).gather(1, ids[:, 4:].T)[:, 0]
    assert (torch.tensor([each.logprob for each in answer.logprobs]) - expected).abs().max() < 0.1


@pytest.mark.parametrize(
    ("extension", "rate"),
    [
        ("mp3", 44_100),
        ("webm", 48_000),
        *(pytest.param("wav", rate, marks=pytest.mark.full) for rate in (8000, 22_050, 44_100, 48_000)),
        *(pytest.param(extension, 48_000, marks=pytest.mark.full) for extension in ("flac", "ogg", "m4a")),
    ],
)
def test_any_format_and_rate_gives_the_same_words_under_a_wrong_name(stack, extension, rate):
    answer = transcribe(
        stack, recorded(padded(5), extension, rate, "stereo"), "wrong.txt", response_format="verbose_json"
    )
    assert words(answer.text) == words(SENTENCE) and answer.duration == pytest.approx(5, abs=0.06)


def test_every_response_format(stack):
    content, times = recorded(padded(5)), r"00:00:00{0}\d{{3}} --> 00:00:0[345]{0}\d{{3}}\n{1}\.\n\n"
    text, srt, vtt = (
        transcribe(stack, content, response_format=form, language="en") for form in ("text", "srt", "vtt")
    )
    assert text == f"{SENTENCE}.\n"
    assert re.fullmatch("1\n" + times.format(",", SENTENCE), srt)
    assert re.fullmatch("WEBVTT\n\n" + times.format(r"\.", SENTENCE), vtt)


@pytest.mark.full
def test_a_prompt_steers_the_spelling(stack):
    answer = transcribe(stack, recorded(padded(5)), prompt="hello there i like to write in lower case <|endoftext|>")
    assert answer.text.startswith("i would like")


def test_the_language_is_detected_and_translated_only_on_request(stack):
    content = recorded(speech(GERMAN, "de"))
    answer = transcribe(stack, content, response_format="verbose_json")
    assert answer.language == "de" and "guten morgen" in words(answer.text)
    english = words(stack.client().audio.translations.create(model=WHISPER, file=content).text).split()
    assert "i" in english and "ich" not in english


def test_silence_has_no_words(stack):
    assert transcribe(stack, recorded(np.zeros(RATE, np.float32))).text == ""


def footsteps(seconds):
    """Their spectrum changes, so only the model can tell them from speech."""
    fading = np.exp(-25 * (np.arange(seconds * RATE) / RATE % 0.7)).astype(np.float32)
    return noise(seconds, -60) + noise(seconds, -25, slope=2) * fading


@pytest.mark.parametrize("form", ["json", pytest.param("verbose_json", marks=pytest.mark.full)])
def test_noise_has_no_words(stack, form):
    sounds = [noise(seconds, dbfs) for seconds in (2, 5, 10) for dbfs in (-70, -55, -40)] + [noise(0.4, -40)]
    assert {transcribe(stack, recorded(sound), response_format=form).text for sound in sounds} == {""}


@pytest.mark.parametrize("intro", [noise(30, -50), footsteps(30)], ids=["hiss", "footsteps"])
def test_a_window_without_speech_decides_neither_the_language_nor_any_word(stack, intro):
    content = recorded(np.concatenate([intro, speech(GERMAN, "de")]))
    answer = transcribe(stack, content, response_format="verbose_json")
    assert answer.language == "de" and words(answer.text).startswith("guten morgen")


@pytest.mark.full
def test_channels_that_cancel_give_the_words_of_one(stack):
    assert words(transcribe(stack, recorded_channels(padded(5), -padded(5))).text) == words(SENTENCE)


def test_what_it_cannot_do_is_refused_with_advice(stack):
    with pytest.raises(openai.BadRequestError, match=r"file is empty.*WAV, MP3"):
        transcribe(stack, b"")
    with pytest.raises(openai.BadRequestError, match="language must be one of af, am"):
        transcribe(stack, recorded(padded(5)), language="xx")
    with pytest.raises(openai.BadRequestError, match="/v1/audio/transcriptions"):
        stack.client().chat.completions.create(model=WHISPER, messages=asking("Hello"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hello", [50258, 50259]])
def test_a_completion_is_refused_and_told_where_to_go(stack, prompt, stream):
    with pytest.raises(openai.BadRequestError, match="Send a recording to /v1/audio/transcriptions"):
        stack.client().completions.create(model=WHISPER, prompt=prompt, stream=stream)


@pytest.mark.full
def test_a_long_recording_is_whole_and_an_engines_death_changes_nothing(stack):
    content, before = recorded(np.tile(padded(PERIOD), REPEATS)), generated_tokens(stack)
    victim = stack.replicas("engine")[0]["pid"]
    with ThreadPoolExecutor() as threads:
        disturbed = threads.submit(transcribe, stack, content, include=["logprobs"])
        wait_for(lambda: generated_tokens(stack) > before + 1 or disturbed.done(), "the first word")
        os.kill(victim, signal.SIGKILL)
    answer = transcribe(stack, content, response_format="verbose_json", include=["logprobs"])
    assert disturbed.result().text == answer.text and stack.replicas("api")[0]["resumes"] > 0
    assert [each.logprob for each in disturbed.result().logprobs] == [each["logprob"] for each in answer.logprobs]
    assert words(answer.text) == " ".join([words(SENTENCE)] * REPEATS)
    times = [time for segment in answer.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and times[-1] <= answer.duration == REPEATS * PERIOD
    assert np.abs(times[::2] - PERIOD * np.arange(REPEATS)).max() < 1.5
