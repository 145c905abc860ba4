"""Collects the tokens that end an answer, which a checkpoint states in several files that often disagree."""

from pathlib import Path
from typing import Any

import msgspec

from baton_shared.errors import StartupError
from baton_shared.model.text import read_json, read_text

MISTRAL_END_TOKEN = 2  # </s>, in every tokenizer that mistral-common reads


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    """The one part of tokenizer.json that is needed here. Skipping the vocabulary saves most of the time."""

    added_tokens: list[_AddedToken] = []


def stated_end_tokens(config: dict[str, Any], where: str) -> list[int]:
    """A config's `eos_token_id`, and that of its `text_config`. Some configs write -1 for none."""
    ids = []
    for section in (config, config.get("text_config") or {}):
        if (given := section.get("eos_token_id")) is not None:
            ids += given if isinstance(given, list) else [given]
            if not all(type(each) is int for each in ids):
                raise StartupError(f"{where}: eos_token_id must be a token id or a list of them, not {given!r}.")
    return [each for each in ids if each >= 0]


def collect_end_tokens(trusted: list[int], from_config: list[int], tokenizer_path: Path) -> list[int]:
    """The ids of every source. `trusted` are those of the generation config and of the user's overrides."""
    options = read_json(tokenizer_path / "tokenizer_config.json") or {}
    added = _added_tokens(tokenizer_path, options)
    if trusted and added:
        # config.json often keeps its class's default of 2, which in Llama 3's vocabulary is the text "#".
        from_config = [each for each in from_config if each in added.values()]
    named = (options, read_json(tokenizer_path / "special_tokens_map.json") or {})
    names = [token.get("content") if isinstance(token := each.get("eos_token"), dict) else token for each in named]
    ids = [*trusted, *from_config, *(added[name] for name in names if isinstance(name, str) and name in added)]
    if not ids and ((tokenizer_path / "tekken.json").is_file() or any(tokenizer_path.glob("tokenizer.model*"))):
        return [MISTRAL_END_TOKEN]
    return list(dict.fromkeys(ids))


def _added_tokens(path: Path, options: dict[str, Any]) -> dict[str, int]:
    try:
        if listed := options.get("added_tokens_decoder"):
            return {token["content"]: int(token_id) for token_id, token in listed.items()}
        file = msgspec.json.decode(read_text(path / "tokenizer.json") or "{}", type=_TokenizerFile)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"The tokenizer in {path} cannot be read ({error}). Fetch it again.") from None
    return (read_json(path / "added_tokens.json") or {}) | {token.content: token.id for token in file.added_tokens}
