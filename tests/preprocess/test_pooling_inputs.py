"""Inputs to embed or classify get transformers' tokens, and are cut as it cuts them, but never in a special token."""

from itertools import product
from random import Random

import pytest
from transformers import AutoTokenizer

from baton_preprocess.pooling import InputEncoder
from baton_shared.errors import RequestError
from baton_shared.messages.pooling import PoolingInput, PoolingInputs
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from baton_shared.tokenizer.load import load_tokenizer
from tests.support.checkpoints import write_json, write_tokenizer
from tests.support.encoder_checkpoints import MINILM, MPNET, MULTILINGUAL, SST2, WORD_PIECES, add_steps

WORDS = ["Café", "naïve", "the", "unbelievably", "東京", "it's", "🙂", "[SEP]", "</s>", "3.14", "\n", " ", "Ünïcödé"]


def encoder_for(model, **settings):
    folder = open_model(ModelSettings(str(model), **settings))
    tokenizer = load_tokenizer(folder)
    encoder = InputEncoder(folder, folder.pooling, tokenizer)

    def encode(text, query=None, max_tokens=512, **options):
        return encoder.encode(PoolingInputs([PoolingInput("input[4]", text, query)], max_tokens, **options))[0]

    return encode, lambda encoded: tokenizer.vocabulary.decode(encoded.token_ids)


@pytest.fixture
def letters(tmp_path):
    """A BERT each of whose tokens is a letter."""
    write_json(tmp_path / "config.json", {"model_type": "bert"})
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(WORD_PIECES).encode("utf-8-sig"))
    return tmp_path


@pytest.mark.parametrize(
    "model",
    [
        SST2,
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in (MINILM, MPNET, MULTILINGUAL, "FacebookAI/roberta-base")
        ),
    ],
)
def test_texts_and_pairs_are_tokenized_and_cut_as_transformers_does(model):
    (encode, _), theirs, rng = encoder_for(model), AutoTokenizer.from_pretrained(model), Random(0)
    for side, limit, _ in product(["right", "left"], [9, 20, 512], range(20)):
        theirs.truncation_side = side
        query, text = (" ".join(["A", *rng.choices(WORDS, k=rng.randrange(12)), "end"]) for _ in range(2))
        for texts in ([text], [query, text]):
            expected = theirs(*texts, truncation=True, max_length=limit, return_token_type_ids=True)
            found = encode(*reversed(texts), max_tokens=limit, truncate=side)
            assert found.token_ids == expected.input_ids
            if model == MINILM and len(texts) == 2:
                assert found.second_text_start == expected.token_type_ids.index(1)


def test_a_long_input_is_refused_with_its_place_and_the_limit(letters):
    encode, _ = encoder_for(letters)
    assert len(encode("a b c", max_tokens=5).token_ids) == 5
    with pytest.raises(RequestError, match=r"is 5 tokens, but input\[4\] has 6\.") as refusal:
        encode("a b c d", max_tokens=5)
    assert (refusal.value.status, refusal.value.param) == (400, "input[4]")
    with pytest.raises(RequestError, match="has at least"):
        encode("a " * 5_000_000)
    with pytest.raises(RequestError, match="cannot be cut to 4 tokens"):
        encode("a", max_tokens=4, truncate="right", prompt="b c ")


def test_cutting_keeps_the_special_tokens_and_the_prompt(letters):
    encode, decode = encoder_for(letters)
    assert decode(encode("a b c d", max_tokens=6, truncate="left", prompt="q: ")) == "[CLS] q : c d[SEP]"
    assert encode([2, 9, 10, 11, 12, 3], max_tokens=4, truncate="right").token_ids == [2, 9, 10, 3]
    assert decode(encode("a b c", "d e f", max_text_tokens=1, max_query_tokens=2)) == "[CLS] d e[SEP] a[SEP]"
    assert decode(encode("a " + " " * 100_000 + "b " * 100_000, max_tokens=4, truncate="right")) == "[CLS] a b[SEP]"


def test_a_prompt_that_is_not_pooled_is_counted_with_the_token_before_it(letters):
    add_steps(letters, {"include_prompt": False})
    encode, _ = encoder_for(letters)
    assert (encode("a", prompt="q: ").pooling_start, encode("a").pooling_start) == (3, 0)
    assert encode([9] * 8, prompt="q: ").pooling_start == 0  # No prompt is put before token ids.


def test_qwen3s_reranker_keeps_its_whole_prompt_when_a_document_is_cut(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]})
    write_tokenizer(tmp_path)
    encode, decode = encoder_for(tmp_path, hf_overrides={"is_original_qwen3_reranker": True})
    ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    whole = encode("123456789", "Why?", prompt="Judge.")
    assert decode(whole).startswith("<|im_start|>system\nJudge whether the Document meets")
    assert decode(whole).endswith(f"user\n<Instruct>: Judge.\n<Query>: Why?\n<Document>: 123456789{ending}")
    cut = encode("123456789", "Why?", max_tokens=len(whole.token_ids) - 3, truncate="right", prompt="Judge.")
    assert decode(cut) == decode(whole).replace("789", "")
    assert "<Instruct>: Given a web search query" in decode(encode("a", "b"))


def test_a_rerankers_own_template_is_used(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "qwen3", "classifier_from_token": ["no", "he"]})
    write_tokenizer(tmp_path)
    parts = [
        "{{ (messages | selectattr('role', 'eq', '" + role + "') | first).content }}" for role in ("query", "document")
    ]
    (tmp_path / "chat_template.jinja").write_text("Q {} D {} A".format(*parts))
    encode, decode = encoder_for(tmp_path)
    assert decode(encode("text", "why")) == "Q why D text A"
