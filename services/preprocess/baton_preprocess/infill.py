"""Builds a fill-in-the-middle prompt, whose answer is the text between a prefix and a suffix."""

from dataclasses import dataclass
from functools import cached_property

from baton_preprocess.answers.token_rules import encode_mid_text
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Text
from baton_shared.tokenizer.interface import Tokenizer


@dataclass(frozen=True)
class InfillFormat:
    """The token before the prefix, the one before the suffix, and the one that opens the answer."""

    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False

    @property
    def tokens(self) -> list[str]:
        return [self.prefix, self.suffix, *([self.middle] if self.middle else [])]


FORMATS = (
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4, OLMo
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    InfillFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    InfillFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    InfillFormat("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)
# A model ends the middle as it ended a file in training, which is often not with the token that ends a chat turn.
END_TOKENS = ("<|endoftext|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|fim_pad|>", "▁<EOT>")


class InfillEncoder:
    def __init__(self, tokenizer: Tokenizer, model_name: str) -> None:
        self._tokenizer = tokenizer
        self._model_name = model_name

    def encode(self, text: Text) -> list[int]:
        layout, ids, encode = self._format, self._token_ids, self._tokenizer.encode
        prefix = [ids[layout.prefix], *encode(text.text, False)]
        suffix = [ids[layout.suffix], *encode_mid_text(self._tokenizer, text.suffix)]
        middle = [ids[layout.middle]] if layout.middle else []
        halves = suffix + prefix if layout.suffix_first else prefix + suffix
        return encode("", text.add_special_tokens) + halves + middle

    @property
    def end_token_ids(self) -> list[int]:
        return [self._token_ids[name] for name in (*END_TOKENS, *self._format.tokens) if name in self._token_ids]

    @cached_property
    def _format(self) -> InfillFormat:
        for layout in FORMATS:
            if all(name in self._token_ids for name in layout.tokens):
                return layout
        raise RequestError(
            f"suffix needs a model with fill-in-the-middle tokens, and {self._model_name} has none. Leave it out.",
            param="suffix",
            code="unsupported_parameter",
        )

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        """Many tokenizers do not mark these tokens as special, so the whole vocabulary is searched."""
        names = [*END_TOKENS, *(name for layout in FORMATS for name in layout.tokens)]
        by_bytes = {spelling.encode(): name for name in names for spelling in (name, name.replace("▁", " "))}
        table = self._tokenizer.vocabulary.token_bytes
        return {by_bytes[utf8]: token_id for token_id, utf8 in enumerate(table) if utf8 in by_bytes}
