"""What the services may ask of a tokenizer, whichever files it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Vocabulary:
    """Decoded text is the tokens' bytes, end to end."""

    token_bytes: list[bytes]  # by id; the model's embedding may be padded beyond it
    special_ids: Mapping[str, int]  # the tokens that mark structure and are not text
    drops_first_space: bool  # SentencePiece puts a space before the text, and decoding takes it off

    def decode(self, token_ids: list[int]) -> str:
        """With the special tokens, and with that first space."""
        return b"".join(self.token_bytes[token_id] for token_id in token_ids).decode(errors="replace")


class Tokenizer(Protocol):
    """Safe to use from several threads. Long texts are encoded with the GIL released."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, as chat templates read them."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The ids of a prompt. Adding special tokens never doubles a BOS that the text has already."""

    def encode_rendered(self, text: str, add_special_tokens: bool) -> list[int]:
        """The ids of a chat template's output, in which a special token's name is that token."""

    def offsets(self, text: str, add_special_tokens: bool) -> list[tuple[int, int]]:
        """The characters of `text` that each token of `encode` covers."""

    def token_string(self, token_id: int) -> str:
        """The token as the vocabulary spells it."""


def sentencepiece_bytes(piece: str, is_byte: bool) -> bytes:
    """A piece is text with ▁ for a space, or one byte as <0x0A>."""
    return bytes.fromhex(piece[3:5]) if is_byte else piece.replace("▁", " ").encode()
