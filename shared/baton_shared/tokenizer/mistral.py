"""A tokenizer in Mistral's own files, tekken.json or tokenizer.model.v*, run by mistral-common."""

import re
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO, cast

from mistral_common.tokens.tokenizers import mistral
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from baton_shared.errors import StartupError
from baton_shared.model.text import open_text
from baton_shared.tokenizer.interface import Vocabulary, sentencepiece_bytes


class MistralTokenizer:
    def __init__(self, file: Path) -> None:
        try:
            self.native = _load(file)  # It also encodes chats.
        except Exception as error:
            raise StartupError(
                f"{file} cannot be read as a Mistral tokenizer ({type(error).__name__}: {error})."
                " Fetch it again, or pass --tokenizer."
            ) from error
        self._tokenizer = self.native.instruct_tokenizer.tokenizer
        self.named_tokens = {
            "bos_token": self.token_string(self._tokenizer.bos_id),
            "eos_token": self.token_string(self._tokenizer.eos_id),
        }

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer = self._tokenizer
        special_ids = {self.token_string(token_id): token_id for token_id in {*tokenizer.special_ids, tokenizer.unk_id}}
        if isinstance(tokenizer, Tekkenizer):
            table = [
                tokenizer.id_to_byte_piece(token_id, SpecialTokenPolicy.KEEP) for token_id in range(tokenizer.n_words)
            ]
            return Vocabulary(table, special_ids, drops_first_space=False)
        table = [sentencepiece_bytes(piece, len(piece) == 6 and piece.startswith("<0x")) for piece in tokenizer.vocab()]
        return Vocabulary(table, special_ids, drops_first_space=True)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, bos=add_special_tokens, eos=False))

    def encode_rendered(self, text: str, add_special_tokens: bool) -> list[int]:
        special_ids, ids = self.vocabulary.special_ids, []
        for part in self._special_names.split(text):
            ids += [special_ids[part]] if part in special_ids else self.encode(part, False)
        return [self._tokenizer.bos_id, *ids] if add_special_tokens and ids[:1] != [self._tokenizer.bos_id] else ids

    def offsets(self, text: str, add_special_tokens: bool) -> list[tuple[int, int]]:
        offsets = [(0, 0)] if add_special_tokens else []
        begun = -1 if self.vocabulary.drops_first_space else 0  # characters whose first byte has been seen
        for token_id in self.encode(text, False):
            first_bytes = [byte & 0xC0 != 0x80 for byte in self.vocabulary.token_bytes[token_id]]
            start = begun if first_bytes[0] else begun - 1
            begun += sum(first_bytes)
            offsets.append((max(start, 0), begun))
        return offsets

    def token_string(self, token_id: int) -> str:
        return str(self._tokenizer.id_to_piece(token_id))

    @cached_property
    def _special_names(self) -> re.Pattern[str]:
        names = sorted(self.vocabulary.special_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names))})")


def _load(file: Path) -> Any:
    """mistral-common reads JSON only from a path, and only as plain UTF-8. An editor may have saved it otherwise."""
    if file.suffix == ".json":
        with open_text(file) as text:
            if cast(TextIO, text).encoding != "utf-8":
                with TemporaryDirectory() as folder:
                    (copy := Path(folder, file.name)).write_text(text.read(), encoding="utf-8")
                    return mistral.MistralTokenizer.from_file(copy)
    return mistral.MistralTokenizer.from_file(file)
