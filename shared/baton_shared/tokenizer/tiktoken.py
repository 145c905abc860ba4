"""Reads Kimi's tiktoken.model, which lists tokens by rank, without the Python code that comes with it."""

from base64 import b64decode
from pathlib import Path

from baton_shared.errors import StartupError
from baton_shared.model.text import read_text
from baton_shared.tokenizer.classes import TO_LATIN_1, ByteLevelClass, Json
from baton_shared.tokenizer.pre_tokenizers import KIMI

KIMI_CLASS = ByteLevelClass({"bos_token": "[BOS]", "eos_token": "[EOS]"}, split_pattern=KIMI, ignores_merges=True)
FROM_LATIN_1 = {byte: character for character, byte in TO_LATIN_1.items()}


def read_ranks(file: Path, options: Json) -> dict[str, int]:
    """The vocabulary in byte-level spelling, in the order of its ids. `options` is tokenizer_config.json."""
    if options.get("tokenizer_class") != "TikTokenTokenizer":
        raise StartupError(
            f"{file} does not say how text is split into words, and Baton knows that only for Kimi's tokenizer. "
            "Pass --tokenizer with a folder that has a tokenizer.json."
        )
    lines = (line.split() for line in (read_text(file) or "").splitlines() if line.strip())
    ranked = sorted((int(rank), b64decode(token, validate=True)) for token, rank in lines)
    if [rank for rank, _ in ranked] != list(range(max(256, len(ranked)))):
        raise ValueError("its ranks have gaps or do not cover all bytes")
    first_special = min(map(int, options.get("added_tokens_decoder") or [len(ranked)]))
    if first_special != len(ranked):  # It may have been cut at the end of a line.
        raise ValueError(f"it has {len(ranked)} tokens, but the special tokens start at {first_special}")
    return {token.decode("latin-1").translate(FROM_LATIN_1): rank for rank, token in ranked}
