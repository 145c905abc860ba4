"""Every family's token ids equal transformers', whichever class its files declare."""

import json
import random
from functools import cache

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.models.auto import modeling_auto, tokenization_auto

from baton_shared.errors import StartupError
from baton_shared.tokenizer.classes import CLASSES, class_name
from tests.support.tokenizer_folders import new_folder, open_folder, random_text, sentencepiece_folder, tokenizer_of

SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]
NAMED = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
MORE_TEXT = ["<|end|>", "</s>", "हिन्दी", "12345", "Camel", "'S", "\r\n"]


@cache
def tokenizer_json(kind):
    """Its merges cross every boundary and its pipeline is no class's, so any wrong rule gives other ids."""
    tokenizer, rng = Tokenizer(models.BPE(byte_fallback=kind == "pieces")), random.Random(1)
    if kind == "bytes":
        tokenizer.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder, alphabet = decoders.Sequence(steps), list("".join(SPECIAL))
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator((random_text(rng, MORE_TEXT[2:]) for _ in range(500)), trainer)
    if kind == "bytes":
        split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}|\p{Lu}"), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def assert_same_as_transformers(path, texts=100):
    ours, theirs, rng = tokenizer_of(path), AutoTokenizer.from_pretrained(path), random.Random(0)
    assert ours.named_tokens.items() <= theirs.special_tokens_map.items()
    assert ours.named_tokens.keys() >= {"bos_token", "eos_token"} & theirs.special_tokens_map.keys()
    added = [
        token.content for token in theirs.added_tokens_decoder.values() if token.content in ours.vocabulary.special_ids
    ]
    for _ in range(texts):
        text, add = "a" + random_text(rng, [*MORE_TEXT, *added[:2], *added[-3:]]), rng.random() < 0.5
        if rng.random() < 0.5 and not text.startswith("a<"):  # Baton does not double a BOS at the start.
            text = text.removeprefix("a")
        expected = theirs.encode(text, add_special_tokens=add)
        assert ours.encode(text, add) == expected, text
        decoded = ours.vocabulary.decode(expected)
        decoded = decoded.removeprefix(" ") if ours.vocabulary.drops_first_space else decoded
        assert decoded == theirs.decode(expected, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize(
    ("model_type", "declared", "kind"),
    [
        ("gemma2", "GemmaTokenizer", "pieces"),
        ("gemma3", "GemmaTokenizerFast", "pieces"),
        ("gemma3_text", None, "pieces"),
        ("gemma4", "GemmaTokenizer", "pieces"),
        ("phi3", "LlamaTokenizer", "pieces"),
        ("phi3", "GPT2Tokenizer", "bytes"),
        ("granite", "GPT2Tokenizer", "bytes"),
        ("granitemoehybrid", "GPT2Tokenizer", "bytes"),
        ("mistral3", "LlamaTokenizerFast", "bytes"),
        ("ministral3", "TokenizersBackend", "bytes"),
        ("glm4", "PreTrainedTokenizer", "bytes"),
        ("smollm3", "PreTrainedTokenizerFast", "bytes"),
        ("olmo2", "GPT2Tokenizer", "bytes"),
        ("olmo3", "GPT2Tokenizer", "bytes"),
        ("gpt_neox", "GPTNeoXTokenizer", "bytes"),
        ("muse_glimmer", "TokenizersBackend", "bytes"),
        ("qwen2_5_vl", "Qwen2Tokenizer", "bytes"),
        ("qwen3_vl", None, "bytes"),
        ("qwen3_5", "Qwen2Tokenizer", "bytes"),
        ("cohere2", "CohereTokenizer", "bytes"),
        ("phi", "CodeGenTokenizer", "bytes"),
        ("llama", "CodeLlamaTokenizer", "pieces"),
        ("llama", "LlamaTokenizerFast", "bytes"),
        ("llama", None, "pieces"),
    ],
)
def test_a_familys_ids_and_text_equal_those_of_transformers(tmp_path, model_type, declared, kind):
    path = new_folder(tmp_path, model_type, **NAMED | ({"tokenizer_class": declared} if declared else {}))
    (path / "tokenizer.json").write_text(tokenizer_json(kind), encoding="utf-8")
    assert_same_as_transformers(path)


def test_every_model_type_gets_the_class_that_transformers_gives_it():
    generating = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    for model_type in generating:
        default = tokenization_auto.TOKENIZER_MAPPING_NAMES.get(model_type) or ""
        name = default.removesuffix("Fast").removesuffix("Tokenizer")
        config, expected = {"model_type": model_type}, name if name in CLASSES else ""
        assert class_name({}, config) == expected, model_type
        always = (
            default.endswith("Backend") or model_type in tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
        )
        assert class_name({"tokenizer_class": "OtherTokenizer"}, config) == (expected if always else "Other"), (
            model_type
        )


def test_a_tokenizer_from_another_models_folder_gets_that_models_class(tmp_path):
    other = new_folder(tmp_path / "other", "olmo2", tokenizer_class="GPT2Tokenizer")
    (other / "tokenizer.json").write_text(tokenizer_json("bytes"), encoding="utf-8")
    borrowed = tokenizer_of(new_folder(tmp_path / "model"), tokenizer=str(other))
    assert borrowed.encode("12345 a's", False) == AutoTokenizer.from_pretrained(other).encode("12345 a's")[1:]


def test_a_vocabulary_that_needs_its_classs_own_code_is_refused(tmp_path):
    path = new_folder(tmp_path, "biogpt", tokenizer_class="BioGptTokenizer")
    (path / "vocab.json").write_text(json.dumps({"a": 0, "b</w>": 1, "ab</w>": 2}))
    (path / "merges.txt").write_text("a b</w> 7\n")
    with pytest.raises(StartupError, match="not a byte-level vocabulary"):
        tokenizer_of(path)


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "declared"),
    [("gemma2", "GemmaTokenizer"), ("phi3", "LlamaTokenizer"), ("mistral", "LlamaTokenizer")],
)
def test_a_bare_sentencepiece_model_equals_transformers(tmp_path, model_type, declared):
    assert_same_as_transformers(
        sentencepiece_folder(tmp_path, model_type=model_type, tokenizer_class=declared, **NAMED)
    )


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "EleutherAI/pythia-70m",
        "allenai/OLMo-2-0425-1B-Instruct",
        "HuggingFaceTB/SmolLM3-3B",
        "ibm-granite/granite-4.0-350m",
    ],
)
def test_a_published_tokenizer_equals_transformers(name):
    assert_same_as_transformers(open_folder(name).path, texts=1000)
