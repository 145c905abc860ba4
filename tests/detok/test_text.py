"""Token ids become text delta by delta, up to a stop string."""

import random

import pytest
from tokenizers import Tokenizer

from baton_detok.detokenizer import Detokenizer
from baton_shared.messages.detok import Job, TextOptions, TokenBytes
from tests.support.detok_jobs import detokenize, letters, random_cuts
from tests.support.tokenizer_folders import (
    mistral_folder,
    random_text,
    sentencepiece_folder,
    smollm_folder,
    smollm_path,
    tokenizer_of,
)

FOLDERS = {
    "byte-level": smollm_folder,
    "sentencepiece": sentencepiece_folder,
    "mistral v3": lambda path: mistral_folder(path, "v3"),
    "tekken": lambda path: mistral_folder(path, "tekken"),
}
PLAIN = TextOptions()


@pytest.fixture(scope="module", params=FOLDERS)
def tokenizer(request, tmp_path_factory):
    return tokenizer_of(FOLDERS[request.param](tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def detok(tokenizer):
    return Detokenizer(tokenizer.vocabulary)


def joined(deltas):
    return "".join(delta.text for delta in deltas)


def test_streamed_text_is_the_text_that_was_encoded_for_any_split(tokenizer, detok):
    rng = random.Random(0)
    for _ in range(300):
        text = "x" + random_text(rng)
        ids = tokenizer.encode(text, True)
        whole = detokenize(detok, PLAIN, ids)
        assert joined(whole[0]) == text
        assert detokenize(detok, PLAIN, ids, random_cuts(rng, ids)) == whole


def test_an_answer_goes_on_from_its_prompt_with_its_space_and_its_half_character(tokenizer, detok):
    text = "one two 𒀱 three"
    ids = tokenizer.encode(text, True)
    for cut in range(1, len(ids)):
        prompt = detok.run(Job(PLAIN, ids[:cut])).deltas
        answer = detok.run(Job(PLAIN, ids[cut:], context_ids=ids[:cut][-8:], final=True)).deltas
        assert joined(prompt + answer) == text


def test_only_a_character_that_the_limit_cuts_is_replaced(tokenizer, detok):
    ids = tokenizer.encode("𒀱🦊𒀱🦊", False)
    for count in range(1, len(ids) + 1):
        text = joined(detokenize(detok, PLAIN, ids[:count], range(count))[0])
        assert "𒀱🦊𒀱🦊".startswith(text.removesuffix("\ufffd"))
    assert text == "𒀱🦊𒀱🦊"


def test_any_ids_give_the_text_that_the_tokenizers_library_gives():
    theirs = Tokenizer.from_file(str(smollm_path() / "tokenizer.json"))
    detok, rng = Detokenizer(tokenizer_of(smollm_path()).vocabulary), random.Random(1)
    for _ in range(500):
        ids, skip = [rng.randrange(rng.choice([300, 49152])) for _ in range(12)], rng.random() < 0.5
        deltas, _ = detokenize(detok, TextOptions(skip_special_tokens=skip), ids, random_cuts(rng, ids))
        assert joined(deltas) == theirs.decode(ids, skip_special_tokens=skip)


def test_an_id_beyond_the_vocabulary_has_no_text(tokenizer, detok):
    beyond, end = len(tokenizer.vocabulary.token_bytes), tokenizer.named_tokens["eos_token"]
    job = Job(TextOptions(return_token_bytes=True), [beyond], top_ids=[[tokenizer.vocabulary.special_ids[end]]])
    (delta,) = detok.run(job).deltas
    assert (delta.text, delta.token_bytes) == ("", [TokenBytes(b"", False), TokenBytes(end.encode(), True)])


def stopped(tokens, cuts=(), **options):
    detok, ids = letters(tokens)
    deltas, stop = detokenize(detok, TextOptions(**options), ids, cuts)
    return [delta.text for delta in deltas], stop


def test_the_start_of_a_stop_string_is_never_streamed():
    assert stopped([" five", ",", " six", ",", " seven", ","], stop=["ix, sev"]) == (
        [" five", ",", " s", "", ""],
        "ix, sev",
    )


def test_text_that_was_held_back_is_released_at_the_end():
    assert stopped([" five", ",", " six"], stop=["six, NOPE"]) == ([" five", ",", " six"], None)


def test_a_job_may_have_no_tokens():
    detok, ids = letters(["ab"])
    options = TextOptions(stop=["abc"])
    assert detok.run(Job(options, [], final=True)).deltas == []
    assert joined(detok.run(Job(options, [], detok.run(Job(options, ids)).state, final=True)).deltas) == "ab"


@pytest.mark.parametrize(("include", "text"), [(False, "a"), (True, "ab")])
def test_a_stop_token_shows_only_on_request(include, text):
    detok, ids = letters(["a", "b"])
    assert (
        joined(detok.run(Job(TextOptions(include_stop=include), ids, final=True, ends_on_stop_token=True)).deltas)
        == text
    )


def test_stop_strings_act_as_a_plain_search_of_the_whole_text_would():
    rng = random.Random(2)

    def word(longest):
        return "".join(rng.choices("abé", k=rng.randint(1, longest)))

    for _ in range(2000):
        tokens, stops = [word(3) for _ in range(10)], [word(7) for _ in range(3)]
        include, least, text = rng.random() < 0.5, rng.choice([0, 0, 4]), "".join(tokens)
        ends = range(len("".join(tokens[:least])) + 1, len(text) + 1)
        found = [(end, end - len(stop), stop) for end in ends for stop in stops if text[:end].endswith(stop)]
        end, start, stop = min(found, default=(len(text), len(text), None))
        texts, matched = stopped(tokens, random_cuts(rng, tokens), stop=stops, include_stop=include, min_tokens=least)
        assert ("".join(texts), matched) == (text[: end if include else start], stop)


def test_the_state_does_not_grow_with_the_answer():
    detok, ids = letters(["a"] * 3000)
    options = TextOptions(stop=["a" * 1000 + str(number) for number in range(16)])
    result = detok.run(Job(options, ids))
    assert joined(result.deltas) == "a" * 2000 and len(result.state) < 1020
