"""The published SmolVLM and Whisper give transformers' logprobs with default settings."""

import pytest

from tests.support.engines import Engine
from tests.support.media_cases import TOP, Case, Reference, run
from tests.support.media_files import photo, speech
from tests.support.processor_folders import SMOLVLM, WHISPER

pytestmark = pytest.mark.full  # tests/stack compares both models with transformers through a server.

MATCH = 0.1
TRANSCRIBE_ENGLISH = [50258, 50259, 50359, 50363]


def test_smolvlm_matches_on_one_tile():
    reference = Reference(SMOLVLM, "idefics3", do_image_splitting=False)
    case = reference.case([photo(320, 240), "Describe the colours."])
    [answer] = run(Engine(SMOLVLM), case, max_tokens=8, prompt_logprobs=TOP)
    assert len(case.prompt.media) == 1 and reference.distance(case, answer) < MATCH


def test_whisper_matches_on_a_spoken_sentence():
    reference = Reference(WHISPER, "whisper")
    window = reference.processor.cut(speech()).pieces[0]
    case = Case(*reference.processor.window_prompt(window, TRANSCRIBE_ENGLISH), [speech()])
    [answer] = run(Engine(WHISPER), case, max_tokens=12, prompt_logprobs=TOP)
    assert reference.distance(case, answer) < MATCH
