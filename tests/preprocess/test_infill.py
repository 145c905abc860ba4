"""A prompt with a suffix is laid out as its model was trained, whichever fill-in-the-middle tokens that has."""

import pytest
from mistral_common.protocol.fim.request import FIMRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from tokenizers import Tokenizer

from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Text
from tests.support.prompts import Prompts
from tests.support.tokenizer_folders import mistral_file, mistral_folder, smollm_folder

PREFIX, SUFFIX = "def add(a, b):\n    ", "return c\n"


@pytest.mark.parametrize(
    "tokens",
    [["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]],
)
def test_the_prefix_and_suffix_go_between_the_tokens_and_the_end_of_a_file_ends_the_answer(tmp_path, tokens):
    file = smollm_folder(tmp_path) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.add_tokens(tokens)
    tokenizer.save(str(file))
    prepared = Prompts(tmp_path).prepare(Text(PREFIX, suffix=SUFFIX))
    assert prepared.prompt.token_ids == tokenizer.encode(f"{tokens[0]}{PREFIX}{tokens[1]}{SUFFIX}{tokens[2]}").ids
    assert set(prepared.end_token_ids) == set(map(tokenizer.token_to_id, [*tokens, "<|endoftext|>", "<file_sep>"]))


@pytest.mark.parametrize("version", ["v3", pytest.param("tekken", marks=pytest.mark.full)])
def test_codestrals_prompt_is_the_one_that_mistral_common_makes(tmp_path, version):
    reference = MistralTokenizer.from_file(mistral_file(version)).encode_fim(FIMRequest(prompt=PREFIX, suffix=SUFFIX))
    assert Prompts(mistral_folder(tmp_path, version)).ids(Text(PREFIX, suffix=SUFFIX)) == reference.tokens


def test_a_model_without_the_tokens_refuses_a_suffix(tmp_path):
    with pytest.raises(RequestError, match="fill-in-the-middle") as refusal:
        Prompts(smollm_folder(tmp_path)).ids(Text(PREFIX, suffix=SUFFIX))
    assert refusal.value.param == "suffix"
