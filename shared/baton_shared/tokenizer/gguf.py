"""Reads a GGUF file's tokenizer into a description, in tokenizer.json's form, of the one that it was made from."""

from base64 import b64encode
from collections.abc import Callable

from baton_shared.errors import StartupError
from baton_shared.model.gguf.checkpoint import GgufCheckpoint, TokenType
from baton_shared.tokenizer.classes import Json
from baton_shared.tokenizer.description import added_token, sentencepiece_merges
from baton_shared.tokenizer.pre_tokenizers import PRE_TOKENIZERS

PREFIX = "tokenizer.ggml."
PASS_TOKENIZER = "Pass --tokenizer with the Hub name or folder of the original model."
# What chat templates call the tokens that a file names. "seperator" is the format's own spelling.
NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep", "mask": "mask"}
DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"eos": 1, "unknown": 2},
}
MAX_PIECE_LENGTH = 256  # Finding a piece's merges takes the square of its length. SentencePiece's own default is 16.
ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


class _StoredTokenizer:
    """The keys that every kind of tokenizer has."""

    def __init__(self, checkpoint: GgufCheckpoint, kind: str) -> None:
        self.checkpoint = checkpoint
        self.tokens: list[str] = checkpoint.get(PREFIX + "tokens", list[str], [])
        all_normal: list[int] = [TokenType.NORMAL] * len(self.tokens)
        self.types: list[int] = checkpoint.get(PREFIX + "token_type", list[int], all_normal)
        stated = {name: token_id for name in NAMED_TOKENS if (token_id := checkpoint.token_id(name)) is not None}
        self.named_ids = DEFAULT_IDS.get(kind, {}) | stated
        if "unknown" not in stated and TokenType.UNKNOWN in self.types:  # XLM-R's is not where T5's is.
            self.named_ids["unknown"] = self.types.index(TokenType.UNKNOWN)

    def flag(self, key: str, default: bool) -> bool:
        return self.checkpoint.get(PREFIX + key, bool, default)

    def scores(self) -> list[float]:
        return self.checkpoint.get(PREFIX + "scores", list[float], [0.0] * len(self.tokens))

    def vocab(self) -> dict[str, int]:
        """Without the placeholders that fill it up to the size of the embedding table."""
        return {
            token: token_id
            for token_id, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            if kind != TokenType.UNUSED or not token.startswith("[PAD")
        }

    def merges(self) -> list[tuple[str, str]]:
        if not (stored := self.checkpoint.get(PREFIX + "merges", list[str], [])):
            raise StartupError(f"{self.checkpoint.path} lacks its tokenizer's merges. {PASS_TOKENIZER}")
        return [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in stored]

    def added_tokens(self) -> list[Json]:
        named = set(self.named_ids.values())
        return [
            added_token(token, token_id, special=kind != TokenType.USER_DEFINED or token_id in named)
            for token_id, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            if kind in ADDED_TYPES and token
        ]

    def post_processor(self, add_bos: bool, add_eos: bool = False, end: str = "eos") -> Json:
        """Two texts are joined as BERT joins them if the end is its separator, and else as RoBERTa does."""
        first = [self.named_ids["bos"]] if self.flag("add_bos_token", add_bos) and "bos" in self.named_ids else []
        last = [self.named_ids[end]] if add_eos and end in self.named_ids else []
        second_type = 1 if end == "seperator" else 0

        def special(ids: list[int], type_id: int) -> list[Json]:
            return [{"SpecialToken": {"id": self.tokens[token_id], "type_id": type_id}} for token_id in ids]

        single = [*special(first, 0), {"Sequence": {"id": "A", "type_id": 0}}, *special(last, 0)]
        between = [] if second_type else special(last, 0)
        pair = [*single, *between, {"Sequence": {"id": "B", "type_id": second_type}}, *special(last, second_type)]
        tokens = {self.tokens[each]: each for each in first + last}
        listed = {token: {"id": token, "ids": [token_id], "tokens": [token]} for token, token_id in tokens.items()}
        return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": listed}


def describe_gguf_tokenizer(checkpoint: GgufCheckpoint) -> tuple[Json, dict[str, str]]:
    """The description, and the named tokens."""
    kind = checkpoint.get(PREFIX + "model", str, "none")
    if kind not in KINDS:
        raise StartupError(
            f"{checkpoint.path} has the tokenizer model {kind[:80]!r}, and Baton reads only {', '.join(KINDS)}. "
            f"{PASS_TOKENIZER}"
        )
    stored = _StoredTokenizer(checkpoint, kind)
    description = {"added_tokens": stored.added_tokens()} | KINDS[kind](stored)
    if (checkpoint.architecture, kind) == ("phi3", "llama"):  # The file does not say that these swallow white space.
        for token in description["added_tokens"]:
            token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    named = {f"{NAMED_TOKENS[name]}_token": stored.tokens[token_id] for name, token_id in stored.named_ids.items()}
    return description, named


def _byte_level(stored: _StoredTokenizer) -> Json:
    checkpoint = stored.checkpoint
    # Files from before April 2024 name none. GPT-2's and GPT-NeoX's are the ones that can be told without it.
    unnamed = {"gpt2": "gpt-2", "gptneox": "olmo", "mpt": "mpt"}.get(checkpoint.architecture, "default")
    name = checkpoint.get(PREFIX + "pre", str, unnamed)
    if (pre := PRE_TOKENIZERS.get(name)) is None:
        raise StartupError(
            f"{checkpoint.path} has the pre-tokenizer {name[:80]!r} (tokenizer.ggml.pre), so Baton does not know how "
            f"its text is split into words. {PASS_TOKENIZER}"
        )
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {
        "model": {
            "type": "BPE",
            "vocab": stored.vocab(),
            "merges": stored.merges(),
            "ignore_merges": pre.ignore_merges,
        },
        "normalizer": {"type": "NFC"} if stored.flag("normalizer.nfc", pre.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "post_processor": stored.post_processor(pre.add_bos, stored.flag("add_eos_token", False)),
        "decoder": to_bytes,
    }


def _sentencepiece(stored: _StoredTokenizer) -> Json:
    scores, vocab = stored.scores(), stored.vocab()
    pieces = {token: index for token, index in vocab.items() if stored.types[index] == TokenType.NORMAL}
    if (longest := max(map(len, pieces), default=0)) > MAX_PIECE_LENGTH:
        raise StartupError(
            f"{stored.checkpoint.path} has a token of {longest:,} characters, and the limit is {MAX_PIECE_LENGTH}. "
            f"{PASS_TOKENIZER}"
        )
    # A file that was made from a tokenizer.json has equal scores. Its ids have their order, but for runs of spaces.
    ranked = sorted(pieces, key=lambda piece: (-scores[pieces[piece]], not piece.strip("▁")))
    adds_space = stored.flag("add_space_prefix", True)
    # Mistral's templates write a space after its control tokens, and the model was trained with no second one.
    usual = "always" if "[INST]" in vocab else ""
    scheme = stored.checkpoint.get(PREFIX + "metaspace.prepend_scheme", str, usual) if adds_space else "never"
    description = _with_byte_fallback(stored, vocab, sentencepiece_merges(ranked), scheme or "always")
    if not scheme:  # As in SentencePiece itself, even a text that starts with a space gets one more.
        description["normalizer"] = {"type": "Prepend", "prepend": "▁"}
    return description


def _gemma4(stored: _StoredTokenizer) -> Json:
    return _with_byte_fallback(stored, stored.vocab(), stored.merges(), "never")


def _with_byte_fallback(
    stored: _StoredTokenizer, vocab: dict[str, int], merges: list[tuple[str, str]], prepend_scheme: str
) -> Json:
    unknown = stored.tokens[stored.named_ids["unknown"]] if "unknown" in stored.named_ids else None
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": False}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": unknown}
    return {
        "model": model | {"fuse_unk": True, "byte_fallback": True},
        "pre_tokenizer": spaces,
        "post_processor": stored.post_processor(True, stored.flag("add_eos_token", False)),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]},
    }


def _word_piece(stored: _StoredTokenizer) -> Json:
    """The file marks the start of a word with ▁, where BERT marks the rest with ##."""
    stored.tokens = [
        token if kind in (TokenType.CONTROL, TokenType.UNKNOWN) else token[1:] if token[:1] == "▁" else f"##{token}"
        for token, kind in zip(stored.tokens, stored.types, strict=True)
    ]
    if (cls := stored.checkpoint.token_id("cls")) is not None:
        stored.named_ids["bos"] = cls
    lowercase = stored.flag("normalizer.lowercase", True)
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": lowercase}
    model = {"type": "WordPiece", "vocab": stored.vocab(), "unk_token": stored.tokens[stored.named_ids["unknown"]]}
    return {
        "added_tokens": stored.added_tokens(),
        "model": model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        "normalizer": normalizer | {"strip_accents": stored.flag("normalizer.strip_accents", lowercase)},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": stored.post_processor(True, True, "seperator"),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _unigram(stored: _StoredTokenizer) -> Json:
    normalizers: list[Json] = []
    if table := stored.checkpoint.keys.get(PREFIX + "precompiled_charsmap"):
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": b64encode(table).decode()})
    scheme = "always" if stored.flag("add_space_prefix", False) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    steps = [{"type": "WhitespaceSplit"}, spaces] if stored.flag("remove_extra_whitespaces", False) else [spaces]
    vocab = list(zip(stored.tokens, stored.scores(), strict=True))
    return {
        "model": {"type": "Unigram", "vocab": vocab, "unk_id": stored.named_ids["unknown"]},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": stored.post_processor(False, stored.flag("add_eos_token", True)),
        "decoder": spaces,
    }


# By `tokenizer.ggml.model`.
KINDS: dict[str, Callable[[_StoredTokenizer], Json]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _word_piece,
    "t5": _unigram,
}
