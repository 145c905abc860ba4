"""Loading a tokenizer, and its ids and text against transformers."""

import codecs
import json
import random

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from baton_shared.errors import StartupError
from baton_shared.tokenizer.grammar import wrap_for_grammars
from tests.support.tokenizer_folders import (
    mistral_folder,
    new_folder,
    random_text,
    sentencepiece_folder,
    smollm_folder,
    tokenizer_of,
)


def vocab_and_merges(path):
    path = smollm_folder(path, "gpt2", add_bos_token=True)
    Tokenizer.from_file(str(path / "tokenizer.json")).model.save(str(path))
    (path / "tokenizer.json").unlink()
    return path


def llama_2(path, model_type="llama", **changes):
    """Its tokenizer.json puts the first space in with a normalizer, which transformers replaces for some models."""
    AutoTokenizer.from_pretrained(sentencepiece_folder(path)).backend_tokenizer.save(str(path / "tokenizer.json"))
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    old = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    (path / "tokenizer.json").write_text(json.dumps(json.loads((path / "tokenizer.json").read_text()) | old))
    return new_folder(path, model_type, tokenizer_class="LlamaTokenizer", bos_token="<s>", **changes)


FOLDERS = {
    "smollm": smollm_folder,
    "as it is": lambda path: smollm_folder(path, tokenizer_class="PreTrainedTokenizerFast"),
    "qwen2": lambda path: smollm_folder(path, "qwen2"),
    "mpt": lambda path: smollm_folder(path, "mpt", tokenizer_class="GPTNeoXTokenizer", add_prefix_space=True),
    "wrong class": lambda path: smollm_folder(path, tokenizer_class="LlamaTokenizerFast"),
    "vocab and merges": vocab_and_merges,
    "sentencepiece": sentencepiece_folder,
    "llama 2": llama_2,
    "llama 2, legacy": lambda path: llama_2(path, legacy=True),
    "llama 2, no space": lambda path: llama_2(path, add_prefix_space=False),
    "mistral": lambda path: llama_2(path, "mistral"),
}
QUICK = {"smollm", "qwen2", "vocab and merges", "sentencepiece", "llama 2"}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[] if k in QUICK else pytest.mark.full) for k in FOLDERS])
def test_ids_and_text_equal_those_of_transformers(tmp_path, kind):
    path = FOLDERS[kind](tmp_path)
    ours, theirs, rng = tokenizer_of(path), AutoTokenizer.from_pretrained(path), random.Random(0)
    assert ours.named_tokens == theirs.special_tokens_map
    assert set(theirs.all_special_ids) <= set(ours.vocabulary.special_ids.values())
    for _ in range(300):
        text, add = random_text(rng, ["<|im_end|>", "</s>"]), rng.random() < 0.5
        expected = theirs(text, add_special_tokens=add, return_offsets_mapping=True)
        assert ours.encode(text, add) == expected.input_ids, text
        assert ours.offsets(text, add) == expected.offset_mapping
        spelled = b"".join(ours.vocabulary.token_bytes[token] for token in expected.input_ids).decode()
        assert spelled.removeprefix(" " * ours.vocabulary.drops_first_space) == theirs.decode(expected.input_ids)


def test_a_prompt_that_starts_with_bos_gets_no_second_one(tmp_path):
    tokenizer = tokenizer_of(sentencepiece_folder(tmp_path))
    assert tokenizer.encode("hi", True).count(1) == tokenizer.encode("<s>hi", True).count(1) == 1
    assert len(tokenizer.offsets("<s>hi", True)) == len(tokenizer.encode("<s>hi", True))


@pytest.mark.parametrize("write", [vocab_and_merges, smollm_folder])
def test_files_with_a_bom_and_crlf_load_like_clean_ones(tmp_path, write):
    clean = tokenizer_of(write(tmp_path))
    for file in tmp_path.iterdir():
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert tokenizer_of(tmp_path).encode("one, two 🦊", True) == clean.encode("one, two 🦊", True)


def test_truncation_saved_in_the_file_cuts_no_prompt(tmp_path):
    saved = Tokenizer.from_file(str(smollm_folder(tmp_path) / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert len(tokenizer_of(tmp_path).encode(" a" * 50, False)) == 50


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    smollm_folder(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert tokenizer_of(tmp_path).encode("hi", False) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "tokenizer.model.v3", "tekken.json", "other"])
def test_a_broken_or_missing_tokenizer_is_named(tmp_path, name):
    (new_folder(tmp_path) / name).write_text("{}")
    with pytest.raises(StartupError, match="--tokenizer" if name == "other" else name):
        tokenizer_of(tmp_path)


def test_tokenizer_mode_chooses_between_two_sets_of_files(tmp_path):
    mistral_folder(smollm_folder(tmp_path), "v3")
    for mode, size in {"mistral": 32768, "hf": 49152, "auto": 49152}.items():  # The template is not Mistral's.
        assert len(tokenizer_of(tmp_path, tokenizer_mode=mode).vocabulary.token_bytes) == size


@pytest.mark.parametrize("write", [smollm_folder, sentencepiece_folder, lambda path: mistral_folder(path, "v3")])
def test_a_grammar_allows_exactly_its_text_and_then_an_end_token(tmp_path, write):
    tokenizer, text = tokenizer_of(write(tmp_path)), "yes: </s><|im_end|> e\u0301🦊"
    table = tokenizer.vocabulary.token_bytes
    wrapped = wrap_for_grammars(tokenizer, [1, 2], len(table) + 64)
    matcher, spelled = LLMatcher(wrapped, f"start: {json.dumps(text, ensure_ascii=False)}"), b""
    while (allowed := [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]) != [1, 2]:
        assert matcher.consume_token(allowed[-1]) and allowed[-1] not in tokenizer.vocabulary.special_ids.values()
        spelled += table[allowed[-1]]
    assert spelled.decode() == text and wrapped.vocab_size == len(table) + 64
