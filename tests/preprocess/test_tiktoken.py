"""Kimi's tiktoken.model gives the ids that tiktoken gives."""

import json
import random
from base64 import b64decode

import pytest
import tiktoken

from baton_shared.errors import StartupError
from tests.support.tokenizer_folders import mistral_file, new_folder, open_folder, random_text, tokenizer_of

RANKS = 20000
ADDED = {"[BOS]": RANKS, "[EOS]": RANKS + 1, "<|im_end|>": RANKS + 2, "<think>": RANKS + 22, "[PAD]": RANKS + 255}
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = [r"[\p{Han}]+", f"{LEAD}{UPPER}*{LOWER}+{ENDING}", f"{LEAD}{UPPER}+{LOWER}*{ENDING}"]
PATTERN = "|".join([*WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


@pytest.fixture(scope="module")
def lines():
    """The start of a real vocabulary of this kind, which mistral-common ships."""
    vocab = json.loads(mistral_file("tekken").read_text())["vocab"][:RANKS]
    return [f"{token['token_bytes']} {token['rank']}" for token in vocab]


def kimi_folder(path, lines, tokenizer_class="TikTokenTokenizer"):
    added = {str(token_id): {"content": text, "special": text != "<think>"} for text, token_id in ADDED.items()}
    new_folder(path, "kimi_k2", tokenizer_class=tokenizer_class, added_tokens_decoder=added, eos_token="[EOS]")
    (path / "tiktoken.model").write_text("\n".join(lines) + "\n")
    return path


def test_ids_and_text_match_tiktoken(tmp_path, lines):
    ranks = {b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    expected = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=ADDED)
    tokenizer, rng = tokenizer_of(kimi_folder(tmp_path, lines)), random.Random(0)
    for _ in range(500):
        text = random_text(rng, [*ADDED, "中文", "CamelCase", "HTTP", "WE'LL", "/", "====", "aaa", "12345", "\r\n"])
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == expected.encode(text, allowed_special="all"), text
        assert tokenizer.vocabulary.decode(ids) == text
    assert open_folder(tmp_path).end_token_ids == [RANKS + 1]


@pytest.mark.parametrize(
    ("change", "tokenizer_class", "cause"),
    [
        (lambda lines: lines[:300], "TikTokenTokenizer", "it has 300 tokens, but the special tokens start at 20000"),
        (lambda lines: lines[1:], "TikTokenTokenizer", "its ranks have gaps"),
        (lambda lines: ["<html>"], "TikTokenTokenizer", "tiktoken.model cannot be read as a tokenizer"),
        (lambda lines: lines, "OtherTokenizer", "does not say how text is split"),
    ],
)
def test_a_file_that_is_cut_short_or_another_makers_is_refused(tmp_path, lines, change, tokenizer_class, cause):
    with pytest.raises(StartupError, match=cause):
        tokenizer_of(kimi_folder(tmp_path, change(lines), tokenizer_class))
