"""Reads Hugging Face tokenizer files into one description, in tokenizer.json's form, of what transformers would build.

transformers does not take tokenizer.json as it is: its model-specific classes keep the vocabulary and rebuild the rest.
Importing it takes seconds and brings in torch, so those rules are repeated here and tested against it.
"""

from pathlib import Path
from typing import Any, TypeAlias

from baton_shared.errors import StartupError
from baton_shared.model.text import read_json, read_text

Json: TypeAlias = dict[str, Any]

CLASS_OF_MODEL_TYPE = {"gpt2": "GPT2", "mpt": "GPTNeoX", "qwen2": "Qwen2", "qwen2_vl": "Qwen2", "qwen3": "Qwen2"}
TAKEN_AS_IT_IS = {"mistral", "smolvlm", "voxtral"}  # model types for which the declared class does not count
END_OF_TEXT = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
DEFAULT_NAMED_TOKENS = {
    "GPT2": END_OF_TEXT,
    "GPTNeoX": END_OF_TEXT | {"pad_token": "<|padding|>"},
    "Qwen2": dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>"),
    "Llama": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
}
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def describe_tokenizer(file: Path, model_config: Json) -> tuple[Json, dict[str, str]]:
    """The description, and the named tokens. `file` is tokenizer.json, vocab.json or tokenizer.model."""
    options = read_json(file.with_name("tokenizer_config.json")) or {}
    if "added_tokens_decoder" not in options:
        options |= read_json(file.with_name("special_tokens_map.json")) or {}
    family = _class_name(options, model_config)
    if file.name == "tokenizer.json":
        description = read_json(file) or {}
        byte_level = any(step["type"] == "ByteLevel" for step in decoder_steps(description))
        # A class of the other kind is a mistake in the files, and would wreck the tokenizer.
        if description["model"].get("type", "BPE") != "BPE" or byte_level == (family == "Llama"):
            family = ""
    elif file.name == "vocab.json":
        description = _from_vocab_and_merges(file)
        family = family if family in ("GPTNeoX", "Qwen2") else "GPT2"
    else:
        description, family = _from_sentencepiece(file), "Llama"

    if family == "Llama":
        _rebuild_as_sentencepiece(description, options)
    elif family in DEFAULT_NAMED_TOKENS:
        _rebuild_as_byte_level(description, options, family)
    named = _named_tokens(DEFAULT_NAMED_TOKENS.get(family, {}) | options)
    _add_tokens(description, file, options, named)
    if file.name != "tokenizer.json":
        description["post_processor"] = _bos_and_eos(description, {"add_bos_token": family == "Llama"} | options, named)
    return description | {"truncation": None, "padding": None}, named


def decoder_steps(description: Json) -> list[Json]:
    decoder = description.get("decoder")
    return decoder.get("decoders", [decoder]) if decoder else []


def token_ids(description: Json) -> dict[str, int]:
    """Of the model's own vocabulary, without the added tokens."""
    vocab = description["model"]["vocab"]
    return vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}


def _class_name(options: Json, model_config: Json) -> str:
    model_type = model_config.get("model_type", "")
    declared = options.get("tokenizer_class") or model_config.get("tokenizer_class")
    if model_type in TAKEN_AS_IT_IS:
        return ""
    if model_type == "qwen2" or not declared:
        return CLASS_OF_MODEL_TYPE.get(model_type, "")
    return str(declared).removesuffix("Fast").removesuffix("Tokenizer")


def _from_vocab_and_merges(file: Path) -> Json:
    merges = read_text(file.with_name("merges.txt"))
    if merges is None:
        raise StartupError(f"{file} needs a merges.txt beside it. Fetch that file, or pass --tokenizer.")
    pairs = [line.split(" ") for line in merges.splitlines() if line and not line.startswith("#version")]
    return {"model": {"vocab": read_json(file), "merges": pairs}}


def _from_sentencepiece(file: Path) -> Json:
    from sentencepiece import sentencepiece_model_pb2 as protos

    model = protos.ModelProto.FromString(file.read_bytes())
    if model.trainer_spec.model_type != protos.TrainerSpec.BPE:
        raise StartupError(f"{file} is not a BPE model. Pass --tokenizer with a folder that has a tokenizer.json.")
    vocab = {entry.piece: index for index, entry in enumerate(model.pieces)}
    # SentencePiece stores no merges: any two pieces merge into the piece that they spell, the earlier ones first.
    halves = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    merges.sort(key=lambda pair: vocab[pair[0] + pair[1]])
    kinds = protos.ModelProto.SentencePiece
    added = [
        _added_token(entry.piece, index, special=entry.type == kinds.CONTROL)
        for index, entry in enumerate(model.pieces)
        if entry.type in (kinds.CONTROL, kinds.USER_DEFINED)
    ]
    return {"model": {"vocab": vocab, "merges": merges}, "added_tokens": added}


def _plain_bpe(description: Json, **options: bool) -> Json:
    return {"type": "BPE", "vocab": token_ids(description), "merges": description["model"]["merges"], **options}


def _rebuild_as_sentencepiece(description: Json, options: Json) -> None:
    prefix = options.get("add_prefix_space") is not False
    scheme = "never" if not prefix else "always" if options.get("legacy") else "first"
    description["model"] = _plain_bpe(description, fuse_unk=True, byte_fallback=True)
    description["normalizer"] = None
    description["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    steps = [{"type": "ByteFallback"}, description["pre_tokenizer"]]
    description["decoder"] = {"type": "Sequence", "decoders": steps}


def _rebuild_as_byte_level(description: Json, options: Json, family: str) -> None:
    to_bytes = {"type": "ByteLevel", "add_prefix_space": bool(options.get("add_prefix_space")), "trim_offsets": True}
    description["model"] = _plain_bpe(description)
    description["normalizer"] = None if family == "GPT2" else {"type": "NFC"}
    description["pre_tokenizer"] = description["decoder"] = to_bytes
    if family == "Qwen2":
        split = {"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
        description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, to_bytes | {"use_regex": False}]}
    if family == "GPTNeoX":
        description["post_processor"] = None


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(options: Json) -> dict[str, str]:
    extra = options.get("extra_special_tokens")
    named = {name: token for name, token in options.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {name: _content(token) for name, token in named.items() if isinstance(_content(token), str)}


def _added_token(content: str, token_id: int, **flags: Any) -> Json:
    return {"id": token_id, "content": content} | {flag: bool(flags.get(flag)) for flag in TOKEN_FLAGS}


def _add_tokens(description: Json, file: Path, options: Json, named: dict[str, str]) -> None:
    """Added tokens are listed in up to three files. tokenizer_config.json has the last word."""
    added = {
        content: _added_token(content, token_id, normalized=True)
        for content, token_id in (read_json(file.with_name("added_tokens.json")) or {}).items()
    }
    added |= {token["content"]: token for token in description.get("added_tokens") or []}
    for token_id, token in (options.get("added_tokens_decoder") or {}).items():
        added[token["content"]] = _added_token(token_id=int(token_id), **token)
    vocab = token_ids(description)
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
    for content in (*named.values(), *map(_content, extra)):
        if content in added and content in named.values():
            added[content]["special"] = True
        elif content not in added and content in vocab:
            added[content] = _added_token(content, vocab[content], special=True)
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
