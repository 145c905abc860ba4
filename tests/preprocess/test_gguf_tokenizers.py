"""The tokenizer in a GGUF file gives the ids of the one that it was made from."""

import random

import pytest
from gguf import TokenType
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, implementations, pre_tokenizers

from baton_shared.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tests.support.gguf_files import GgufModel, byte_level_keys, tokenizer_keys
from tests.support.tokenizer_folders import mistral_file, random_text, smollm_path, tokenizer_of


def in_a_file(folder, keys):
    return tokenizer_of(GgufModel("llama", keys, {}).write(folder / "vocabulary.gguf"))


def texts(*extra):
    rng = random.Random(0)
    return [random_text(rng, extra) for _ in range(300)]


def test_byte_level_bpe(tmp_path):
    original = Tokenizer.from_file(str(smollm_path() / "tokenizer.json"))
    tokenizer = in_a_file(tmp_path, byte_level_keys(smollm_path() / "tokenizer.json", "smollm"))
    for text in texts("<|im_start|>", "<|im_end|>"):
        assert tokenizer.encode(text, True) == original.encode(text).ids, text
    assert tokenizer.vocabulary == tokenizer_of(smollm_path()).vocabulary


def sentencepiece_pair(folder, version):
    proto = mistral_file(version).read_bytes()
    original, pieces = SentencePieceProcessor(model_proto=proto), sentencepiece_model_pb2.ModelProto.FromString(proto)
    fields = {"tokens": "piece", "scores": "score", "token_type": "type"}
    lists = {key: [getattr(piece, field) for piece in pieces.pieces] for key, field in fields.items()}
    return in_a_file(folder, tokenizer_keys(model="llama", **lists)), original


def test_mistrals_control_tokens_are_followed_by_one_space(tmp_path):
    tokenizer, original = sentencepiece_pair(tmp_path, "v3")
    expected = [1, original.piece_to_id("[INST]"), *original.encode("Hello"), original.piece_to_id("[/INST]")]
    assert tokenizer.encode("<s>[INST] Hello[/INST]", False) == expected


def test_sentencepiece(tmp_path):
    tokenizer, original = sentencepiece_pair(tmp_path, "v1")
    for text in texts():
        assert tokenizer.encode(text, True) == original.encode(text, add_bos=True), text


def test_word_piece(tmp_path):
    special, words = (
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
        ["the", "##the", "qui", "##ck", "e", "##e", "日", "."],
    )
    original = implementations.BertWordPieceTokenizer({token: at for at, token in enumerate(special + words)})
    keys = tokenizer_keys(
        model="bert",
        tokens=special + [word[2:] if word.startswith("##") else f"▁{word}" for word in words],
        token_type=[TokenType.CONTROL] * len(special) + [TokenType.NORMAL] * len(words),
        unknown_token_id=1,
        bos_token_id=2,
        seperator_token_id=3,
        add_sep_token=False,  # as the converter writes it, which is about pairs of texts
    )
    tokenizer = in_a_file(tmp_path, keys)
    for text in texts("The", "[MASK]"):
        assert tokenizer.encode(text, True) == original.encode(text).ids, text


def test_unigram(tmp_path):
    proto = sentencepiece_model_pb2.ModelProto()
    proto.trainer_spec.model_type = proto.trainer_spec.UNIGRAM
    words = ["▁", "▁the", "the", "▁quick", *"thequick1.'s", "▁20", "24", "2", "0", "4"]
    tokens = ["<pad>", "</s>", "<s>", "<unk>", *words]
    types = [TokenType.CONTROL] * 3 + [TokenType.UNKNOWN] + [TokenType.NORMAL] * len(words)
    scores = [-random.Random(token).uniform(2, 9) for token in tokens]
    for token, score, kind in zip(tokens, scores, types, strict=True):
        proto.pieces.add(piece=token, score=score, type=kind)
    original = SentencePieceProcessor(model_proto=proto.SerializeToString())
    flags = {"add_space_prefix": True, "remove_extra_whitespaces": True}
    tokenizer = in_a_file(tmp_path, tokenizer_keys(model="t5", tokens=tokens, scores=scores, token_type=types, **flags))
    for text in (" ".join(text.replace("\n", " ").split("\t")) for text in texts()):
        assert tokenizer.encode(text, True) == [*original.encode(text), 1], text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["WeCan", "'t", " 12345", "日本語", "!", "\n"]),
        ("llama-bpe", ["WeCan", "'t", " ", "123", "45", "日本語", "!\n"]),
        ("gpt-4o", ["We", "Can't", " ", "123", "45", "日本語", "!\n"]),
        ("kimi-k2", ["We", "Can't", " ", "123", "45", "日本語", "!\n"]),
        ("tekken", ["We", "Can", "'t", " ", *"12345", "日本語", "!\n"]),
    ],
)
def test_a_pre_tokenizer_splits_words_in_its_own_way(name, words):
    splits = {
        each: pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns])
        for each, pre in PRE_TOKENIZERS.items()  # Every pattern compiles.
    }
    assert [word for word, _ in splits[name].pre_tokenize_str("".join(words))] == words
