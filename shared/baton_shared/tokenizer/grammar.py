"""The tokenizer as llguidance needs it. It has detok's table of bytes, so a grammar holds for the very text sent."""

from functools import cached_property

from llguidance import LLTokenizer, TokenizerWrapper

from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder
from baton_shared.tokenizer.interface import Tokenizer
from baton_shared.tokenizer.load import load_tokenizer


def grammar_tokenizer(folder: ModelFolder, vocab_size: int) -> LLTokenizer:
    """`vocab_size` is the width of the logits. A finished grammar allows only the model's end tokens."""
    return wrap_for_grammars(load_tokenizer(folder), folder.end_token_ids, vocab_size)


def wrap_for_grammars(tokenizer: Tokenizer, end_token_ids: list[int], vocab_size: int) -> LLTokenizer:
    ends = [token_id for token_id in end_token_ids if token_id < vocab_size]
    if not ends:
        raise StartupError("Structured output needs an end token: set eos_token_id in generation_config.json.")
    return LLTokenizer(TokenizerWrapper(_WrapperInput(tokenizer, ends, vocab_size)), eos_token=ends)


class _WrapperInput:
    """The attributes that `TokenizerWrapper` reads, and the call that encodes the text that a grammar forces."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, ends: list[int], vocab_size: int) -> None:
        table = tokenizer.vocabulary.token_bytes
        self.tokens = table[:vocab_size] + [b""] * (vocab_size - len(table))
        self.eos_token_id = ends[0]
        self._special = {*tokenizer.vocabulary.special_ids.values(), *ends}
        self.special_token_ids = sorted(token_id for token_id in self._special if token_id < vocab_size)
        self._tokenizer = tokenizer
        # Forced text continues an answer, so it must not get the space that SentencePiece puts before a text.
        self._prefix = "\n" if tokenizer.vocabulary.drops_first_space else ""
        self._num_prefix_tokens = len(tokenizer.encode(self._prefix, False))

    def __call__(self, utf8: bytes) -> list[int]:
        ids = self._tokenizer.encode(self._prefix + utf8.decode(errors="replace"), False)[self._num_prefix_tokens :]
        usable = all(token_id < len(self.tokens) and token_id not in self._special for token_id in ids)
        if usable and b"".join(self.tokens[token_id] for token_id in ids) == utf8:
            return ids
        # The encoder normalized the text, or took a part of it for a special token.
        return [self._byte_tokens[byte] for byte in utf8 if byte in self._byte_tokens]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {token[0]: token_id for token_id, token in enumerate(self.tokens) if len(token) == 1}
