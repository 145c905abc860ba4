"""A tokenizer in Hugging Face's files or in a GGUF file, run by the `tokenizers` library."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from baton_shared.errors import StartupError
from baton_shared.tokenizer.classes import TO_LATIN_1, Json
from baton_shared.tokenizer.description import decoder_steps, token_ids
from baton_shared.tokenizer.interface import Vocabulary, sentencepiece_bytes

BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
KNOWN_DECODERS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip", "WordPiece"}


class HuggingFaceTokenizer:
    """The encoder and the vocabulary are each built on first use, since detok needs only the second."""

    def __init__(self, file: Path, describe: Callable[[], tuple[Json, dict[str, str]]]) -> None:
        """`describe` reads the file into the form of tokenizer.json, and also gives the named tokens."""
        self._file = file
        try:
            description, self.named_tokens = describe()
        except StartupError:
            raise
        except Exception as error:
            raise self._unreadable(error) from error
        self._description = msgspec.json.encode(description)  # a tenth of the memory of its objects

    @cached_property
    def vocabulary(self) -> Vocabulary:
        description = msgspec.json.decode(self._description)
        steps = {step["type"]: step for step in decoder_steps(description)}
        if unknown := steps.keys() - KNOWN_DECODERS:
            raise StartupError(
                f"{self._file} has a {unknown.pop()} decoder; Baton reads byte-level, SentencePiece and WordPiece ones."
            )
        vocab, added = token_ids(description), description["added_tokens"]
        table = [b""] * (1 + max([*vocab.values(), *(token["id"] for token in added)]))
        for piece, token_id in vocab.items():
            if "ByteLevel" in steps:
                table[token_id] = _byte_level_bytes(piece)
            elif "WordPiece" in steps:
                prefix = steps["WordPiece"]["prefix"]
                table[token_id] = (piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}").encode()
            elif steps:
                is_byte = "ByteFallback" in steps and BYTE_PIECE.fullmatch(piece) is not None
                table[token_id] = sentencepiece_bytes(piece, is_byte)
            else:  # with no decoder, tokens are words
                table[token_id] = b" " + piece.encode()
        for token in added:
            literal = token["special"] or "ByteLevel" in steps
            table[token["id"]] = token["content"].encode() if literal else sentencepiece_bytes(token["content"], False)
        prepends = "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never"
        special_ids = {token["content"]: token["id"] for token in added if token["special"]}
        drops_first_space = prepends or "Strip" in steps or "WordPiece" in steps or not steps
        return Vocabulary(table, special_ids, drops_first_space)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch methods release the GIL.
        ids: list[int] = self._encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids[1:] if add_special_tokens and self._doubles_bos(ids) else ids

    encode_rendered = encode

    def offsets(self, text: str, add_special_tokens: bool) -> list[tuple[int, int]]:
        encoding = self._encoder.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        return list(encoding.offsets[1 if add_special_tokens and self._doubles_bos(encoding.ids) else 0 :])

    def encodings(self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool, offsets: bool) -> list[Any]:
        """The library's own `Encoding` of each text or pair of texts. Offsets take a little longer."""
        encode = self._encoder.encode_batch if offsets else self._encoder.encode_batch_fast
        return list(encode(texts, add_special_tokens=add_special_tokens))

    def token_string(self, token_id: int) -> str:
        return self._encoder.id_to_token(token_id) or ""

    @cached_property
    def _encoder(self) -> Any:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # each text is encoded on its caller's thread
        from tokenizers import Tokenizer

        try:
            return Tokenizer.from_buffer(self._description)
        except Exception as error:
            raise self._unreadable(error) from error

    def _doubles_bos(self, ids: list[int]) -> bool:
        bos = self._encoder.token_to_id(self.named_tokens.get("bos_token", ""))
        return ids[:2] == [bos, bos] and self._encoder.encode("").ids[:1] == [bos]

    def _unreadable(self, error: Exception) -> StartupError:
        return StartupError(
            f"{self._file} cannot be read as a tokenizer ({type(error).__name__}: {error})."
            " Fetch it again, or pass --tokenizer."
        )


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()
