"""Reads Hugging Face tokenizer files into a description, in tokenizer.json's form, of what transformers builds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baton_shared.errors import StartupError
from baton_shared.model.pooling import ENCODER_TYPES
from baton_shared.model.text import read_json, read_text
from baton_shared.tokenizer.classes import CLASSES, ByteLevelClass, Json, SentencePieceClass, class_name
from baton_shared.tokenizer.tiktoken import KIMI_CLASS, read_ranks

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
BYTE_LEVEL_SPACE = "Ġ"
BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
NEEDS_TOKENIZER_JSON = "Pass --tokenizer with a folder that has a tokenizer.json, as `save_pretrained` writes one."


def describe_tokenizer(file: Path, model_config: Json) -> tuple[Json, dict[str, str]]:
    """The description, and the named tokens. `file` is one of `load.HUGGING_FACE_FILES`."""
    options = read_json(file.with_name("tokenizer_config.json")) or {}
    if "added_tokens_decoder" not in options:
        options |= read_json(file.with_name("special_tokens_map.json")) or {}
    # The tokenizer may come from another model's folder, whose config then decides its class.
    tokenizer_class = CLASSES.get(class_name(options, read_json(file.with_name("config.json")) or model_config))
    if file.name == "tokenizer.json":
        description = read_json(file) or {}
        if not _suits(tokenizer_class, description):
            tokenizer_class = None
    elif file.name == "vocab.txt":
        options = BERT_TOKENS | options
        description, tokenizer_class = _from_word_pieces(file, options), None
    elif file.name == "vocab.json":
        description = _from_vocab_and_merges(file)
        if not isinstance(tokenizer_class, ByteLevelClass):
            tokenizer_class = CLASSES["GPT2"]
    elif file.name == "tiktoken.model":
        description, tokenizer_class = _from_ranks(read_ranks(file, options), options), KIMI_CLASS
    else:
        description, model = _from_sentencepiece(file)
        if not isinstance(tokenizer_class, SentencePieceClass):
            tokenizer_class = None
            _follow_sentencepiece_model(description, options, model, file)
        options.setdefault("add_bos_token", True)

    if tokenizer_class:
        tokenizer_class.rebuild(description, options)
    named = _named_tokens((tokenizer_class.default_tokens if tokenizer_class else {}) | options)
    _add_tokens(description, file, options, named)
    if file.name == "vocab.txt" or model_config.get("model_type") in ENCODER_TYPES:
        _follow_encoder_options(description, options, named)
    elif file.name != "tokenizer.json":
        description["post_processor"] = _bos_and_eos(description, options, named)
    return description | {"truncation": None, "padding": None}, named


def _suits(tokenizer_class: ByteLevelClass | SentencePieceClass | None, description: Json) -> bool:
    """A class for another kind of vocabulary is a mistake in the files, and would wreck the tokenizer."""
    is_bpe = description["model"].get("type", "BPE") == "BPE" and "merges" in description["model"]
    is_byte_level = any(step["type"] == "ByteLevel" for step in decoder_steps(description))
    return is_bpe and is_byte_level == isinstance(tokenizer_class, ByteLevelClass)


def decoder_steps(description: Json) -> list[Json]:
    decoder = description.get("decoder")
    return decoder.get("decoders", [decoder]) if decoder else []


def token_ids(description: Json) -> dict[str, int]:
    """Of the model's own vocabulary, without the added tokens."""
    vocab = description["model"]["vocab"]
    return vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}


def _from_vocab_and_merges(file: Path) -> Json:
    merges = read_text(file.with_name("merges.txt"))
    if merges is None:
        raise StartupError(f"{file} needs a merges.txt beside it. Fetch that file, or pass --tokenizer.")
    pairs = [line.split(" ") for line in merges.splitlines() if line and not line.startswith("#version")]
    vocab = read_json(file) or {}
    if BYTE_LEVEL_SPACE not in vocab:  # BioGPT and CTRL have the same two files, and Python code that splits the words.
        raise StartupError(f"{file} is not a byte-level vocabulary. {NEEDS_TOKENIZER_JSON}")
    return {"model": {"vocab": vocab, "merges": pairs}}


def _from_word_pieces(file: Path, options: Json) -> Json:
    """Only a line feed ends a token: multilingual vocabularies hold the other characters that can end a line."""
    vocab = {piece: index for index, piece in enumerate((read_text(file) or "").removesuffix("\n").split("\n"))}
    model = {"type": "WordPiece", "vocab": vocab, "unk_token": _content(options["unk_token"])}
    return {
        "model": model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _follow_encoder_options(description: Json, options: Json, named: dict[str, str]) -> None:
    """BERT's options overrule tokenizer.json, as in transformers. The other files do not say what frames a text."""
    normalizer = description.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        keys = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}
        normalizer |= {key: bool(options[option]) for option, key in keys.items() if option in options}
        normalizer["strip_accents"] = options.get("strip_accents", normalizer.get("strip_accents"))
    if description.get("post_processor") is None:
        ids = token_ids(description) | {token["content"]: token["id"] for token in description["added_tokens"]}
        cls, sep = named.get("cls_token", "<s>"), named.get("sep_token", "</s>")
        frame = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
        if cls == BERT_TOKENS["cls_token"]:
            frame = {"type": "BertProcessing"}
        if cls in ids and sep in ids:
            description["post_processor"] = frame | {"cls": (cls, ids[cls]), "sep": (sep, ids[sep])}


def sentencepiece_merges(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """SentencePiece stores no merges: any two pieces merge into the piece that they spell, the earlier ones first."""
    known = set(pieces)
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in known and right in known]


def _from_ranks(ranks: dict[str, int], options: Json) -> Json:
    """tiktoken merges as SentencePiece does. An added token keeps its id past a gap only if the vocabulary has it."""
    added = {token["content"]: int(token_id) for token_id, token in (options.get("added_tokens_decoder") or {}).items()}
    return {"model": {"vocab": ranks | added, "merges": sentencepiece_merges(list(ranks))}}


def _from_sentencepiece(file: Path) -> tuple[Json, Any]:
    """The vocabulary and merges, and SentencePiece's own record of the model."""
    from sentencepiece import sentencepiece_model_pb2 as protos

    model = protos.ModelProto.FromString(file.read_bytes())
    if model.trainer_spec.model_type != protos.TrainerSpec.BPE:
        raise StartupError(f"{file} is not a BPE model. {NEEDS_TOKENIZER_JSON}")
    vocab = {entry.piece: index for index, entry in enumerate(model.pieces)}
    merges = sentencepiece_merges(list(vocab))
    kinds = protos.ModelProto.SentencePiece
    added = [
        added_token(entry.piece, index, special=entry.type == kinds.CONTROL)
        for index, entry in enumerate(model.pieces)
        if entry.type in (kinds.CONTROL, kinds.USER_DEFINED)
    ]
    return {"model": {"vocab": vocab, "merges": merges}, "added_tokens": added}, model


def _follow_sentencepiece_model(description: Json, options: Json, model: Any, file: Path) -> None:
    """With no class, the model's own rules decide the order of merges and where a space is put."""
    normalizer, scores = model.normalizer_spec, {entry.piece: entry.score for entry in model.pieces}
    description["model"]["merges"].sort(key=lambda pair: -scores[pair[0] + pair[1]])
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
        raise StartupError(f"{file} has rules that normalize text. {NEEDS_TOKENIZER_JSON}")
    is_legacy = options.get("legacy", True)
    CLASSES["Llama"].rebuild(description, {"add_prefix_space": normalizer.add_dummy_prefix, "legacy": is_legacy})
    if normalizer.add_dummy_prefix and is_legacy:  # Even a text that starts with a space gets one more.
        description["normalizer"] = {"type": "Replace", "pattern": {"Regex": r"\A[ ▁]"}, "content": "▁▁"}
    options |= CLASSES["Llama"].default_tokens | options


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(options: Json) -> dict[str, str]:
    extra = options.get("extra_special_tokens")
    named = {name: token for name, token in options.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {name: _content(token) for name, token in named.items() if isinstance(_content(token), str)}


def added_token(content: str, token_id: int, **flags: Any) -> Json:
    return {"id": token_id, "content": content} | {flag: bool(flags.get(flag)) for flag in TOKEN_FLAGS}


def _add_tokens(description: Json, file: Path, options: Json, named: dict[str, str]) -> None:
    """Added tokens are listed in up to three files. tokenizer_config.json has the last word."""
    added = {
        content: added_token(content, token_id, normalized=True)
        for content, token_id in (read_json(file.with_name("added_tokens.json")) or {}).items()
    }
    added |= {token["content"]: token for token in description.get("added_tokens") or []}
    for token_id, token in (options.get("added_tokens_decoder") or {}).items():
        added[token["content"]] = added_token(token_id=int(token_id), **token)
    vocab = token_ids(description)
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
    for content in (*named.values(), *map(_content, extra)):
        if content in added and content in named.values():
            added[content]["special"] = True
        elif content not in added and content in vocab:
            added[content] = added_token(content, vocab[content], special=True)
    description["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])


def _bos_and_eos(description: Json, options: Json, named: dict[str, str]) -> Json:
    ids = {token["content"]: token["id"] for token in description["added_tokens"]}
    before, after = (
        [named[name]] if options.get(f"add_{name}") and named.get(name) in ids else []
        for name in ("bos_token", "eos_token")
    )
    single = [{"SpecialToken": {"id": token, "type_id": 0}} for token in before + after]
    single.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    special = {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in before + after}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}
