"""Completions through the real stack and the official client, on the real model where the text matters."""

import pytest
from openai import BadRequestError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of this whole route.

COUNT = "one, two, three, four,"


@pytest.fixture(scope="module")
def complete(smol_stack):
    with smol_stack.client() as client:

        def complete(prompt=COUNT, temperature=0, max_tokens=5, extra=None, **fields):
            return client.completions.create(
                model=smol_stack.model,
                prompt=prompt,
                temperature=temperature,
                max_tokens=max_tokens,
                extra_body=extra,
                **fields,
            )

        yield complete


@pytest.fixture(scope="module")
def both_ways(complete):
    """The one choice, having checked that it is the same when streamed."""

    def both_ways(*args, **fields):
        whole = complete(*args, **fields)
        *chunks, last = complete(*args, **fields, stream=True, stream_options={"include_usage": True})
        [choice], parts = whole.choices, [chunk.choices[0] for chunk in chunks]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
        for name, column in choice.logprobs or ():
            assert [value for part in parts if part.logprobs for value in getattr(part.logprobs, name)] == column
        return choice, whole.usage

    return both_ways


def test_characters_that_span_tokens_arrive_whole(both_ways):
    texts = [both_ways("🦊" * 6, max_tokens=count)[0].text for count in range(1, 8)]
    assert any("🦊" in text for text in texts)
    assert all("\ufffd" not in text.removesuffix("\ufffd") for text in texts)


def test_the_start_of_a_stop_string_is_never_sent_and_usage_ends_at_its_last_token(both_ways):
    choice, usage = both_ways(stop=["ix, sev"], max_tokens=50)
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" five, s", "stop", "ix, sev")
    assert usage.completion_tokens == 5


def test_text_held_back_for_a_stop_string_is_released_at_the_end(both_ways):
    choice, _ = both_ways(stop=["six, NOPE"], max_tokens=3)
    assert (choice.text, choice.finish_reason) == (" five, six", "length")


def test_a_stop_string_or_token_can_be_kept(both_ways, smol_stack):
    [comma] = smol_stack.request("/tokenize", {"prompt": ","})[1]["tokens"]
    keep = {"include_stop_str_in_output": True}
    assert both_ways(stop="ix", extra=keep)[0].text == " five, six"
    assert both_ways(extra=keep | {"stop_token_ids": [comma]})[0].text == " five,"
    choice, usage = both_ways(extra={"stop_token_ids": [comma]})
    assert (choice.text, choice.stop_reason, usage.completion_tokens) == (" five", comma, 2)


def test_min_tokens_holds_off_a_stop_string(both_ways):
    assert both_ways(stop=",", extra={"min_tokens": 3})[0].text == " five, six"


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-4},
        {"temperature": 1e-9},
        {"temperature": 1e-40},
        {"temperature": 1e-300},
        {"temperature": 2, "top_p": 0},
        {"temperature": 2, "extra": {"top_k": 1}},
        {"temperature": 2, "extra": {"min_p": 1}},
    ],
)
def test_sampling_that_leaves_one_token_gives_the_greedy_text(complete, fields):
    assert complete(**fields).choices[0].text == " five, six, seven"


def test_a_prompt_can_be_scored_without_generating(both_ways):
    choice, usage = both_ways(echo=True, logprobs=1, max_tokens=0)
    assert (choice.text, usage.completion_tokens) == (COUNT, 0)
    assert choice.logprobs.token_logprobs[0] is None and choice.logprobs.top_logprobs[0] is None
    assert len(choice.logprobs.token_logprobs) == usage.prompt_tokens
    assert all(logprob < 0 for logprob in choice.logprobs.token_logprobs[1:])


def test_echoed_logprobs_are_whole_with_a_cached_prefix_and_their_offsets_fit_the_text(both_ways):
    choice, usage = both_ways("<|im_start|>" + "the cat sat on the mat. " * 15, echo=True, logprobs=2)
    logprobs = choice.logprobs
    assert len(logprobs.tokens) == usage.total_tokens > 100
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert choice.text[offset:].startswith(token)
    for token, logprob, top in list(zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True))[
        1:
    ]:
        assert next(iter(top.items())) == (token, logprob) and len(top) in (2, 3)


def test_prompt_logprobs_in_vllms_shape_agree_with_echo(complete):
    echoed = complete(echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs
    [choice] = complete(extra={"prompt_logprobs": 1, "return_token_ids": True}).choices
    assert choice.text == " five, six, seven" and len(choice.token_ids) == 5 and choice.prompt_logprobs[0] is None
    own = [
        entry[str(token)] for token, entry in zip(choice.prompt_token_ids[1:], choice.prompt_logprobs[1:], strict=True)
    ]
    assert [entry["logprob"] for entry in own] == echoed[1:]
    assert own[-1]["rank"] == 1 and own[-1]["decoded_token"] == ","


def test_a_prompt_may_be_text_ids_or_a_batch_of_either(complete, smol_stack):
    texts = [COUNT, "a, b, c,"]
    ids = [smol_stack.request("/tokenize", {"prompt": text})[1]["tokens"] for text in texts]
    assert smol_stack.request("/detokenize", {"tokens": ids[0]})[1]["prompt"] == COUNT
    alone = [complete(text, n=2, seed=3, temperature=1) for text in texts]
    expected = [choice.text for answer in alone for choice in answer.choices]
    for batch in (texts, ids):
        answer = complete(batch, n=2, seed=3, temperature=1)
        assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids[0] + ids[1]), 20)
    assert complete(ids[0], echo=True).choices[0].text == COUNT + " five, six, seven"


def test_an_empty_prompt_is_refused(complete):
    for prompt in ("", [""], [], [[]]):
        with pytest.raises(BadRequestError) as refusal:
            complete(prompt)
        assert refusal.value.param == "prompt"


def test_a_bad_word_is_banned_with_or_without_its_space_in_text_and_after_ids(complete, smol_stack):
    ids = smol_stack.request("/tokenize", {"prompt": COUNT})[1]["tokens"]
    for prompt in (COUNT, ids):
        assert "five" not in complete(prompt, extra={"bad_words": ["five"]}).choices[0].text
    text = complete(extra={"bad_words": ["five, six"]}).choices[0].text
    assert text.startswith(" five,") and not text.startswith(" five, six")


def test_the_logprobs_of_chosen_tokens_are_those_that_they_have_among_the_best(complete, smol_stack):
    as_ids = {"return_tokens_as_token_ids": True}
    [best] = complete(max_tokens=1, logprobs=5, extra=as_ids).choices[0].logprobs.top_logprobs
    first, *_, fifth = best
    chosen = as_ids | {"logprob_token_ids": [int(fifth.removeprefix("token_id:"))]}
    [top] = complete(max_tokens=1, logprobs=3, extra=chosen).choices[0].logprobs.top_logprobs
    assert top == {first: best[first], fifth: best[fifth]}
