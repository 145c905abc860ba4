"""How each byte-level tokenizer splits text into words. A GGUF file holds only the name of its way."""

from dataclasses import dataclass

from baton_shared.tokenizer.classes import QWEN2_SPLIT, QWEN3_5_SPLIT

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
GPT4 = QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
DEEPSEEK_V3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# The letters that have a case, which DeepSeek's first tokenizer lists one range at a time.
DEEPSEEK_LLM = (r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+")


def _by_case(after_word: str, digits: str, also: str = "", after_signs: str = r"\r\n/") -> str:
    """The pattern of GPT-4o's tokenizer and its relatives, in which a capital starts a new word.

    `also` ends each class of letters.
    """
    lead, uncased = r"[^\r\n\p{L}\p{N}]?", r"\p{Lm}\p{Lo}\p{M}" + also
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}{uncased}]", rf"[\p{{Ll}}{uncased}]"
    words = f"{lead}{upper}*{lower}+{after_word}|{lead}{upper}+{lower}*{after_word}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT4O = _by_case(CONTRACTION, r"\p{N}{1,3}")
KIMI = r"[\p{Han}]+|" + _by_case(CONTRACTION, r"\p{N}{1,3}", also=r"&&[^\p{Han}]", after_signs=r"\r\n")


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before has made
    nfc: bool = False  # the text is normalized first
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    add_bos: bool = False  # where the file does not say


# By `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 roberta-bpe jina-v2-code mellum gigachat a.x-4.0 trillion granite-docling": PreTokenizer((GPT2,)),
        "mpt olmo modern-bert": PreTokenizer((GPT2,), nfc=True),
        "smollm starcoder refact codeshell exaone minerva-7b": PreTokenizer((r"\p{N}", GPT2)),
        "command-r": PreTokenizer((r"\p{N}", GPT2), nfc=True),
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
            (GPT4,), ignore_merges=True, add_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": PreTokenizer((GPT4,)),
        "glm4 glm5": PreTokenizer((GPT4,), ignore_merges=True),
        "qwen2 deepseek-r1-qwen megrez": PreTokenizer((QWEN2_SPLIT,), nfc=True),
        "qwen35": PreTokenizer((QWEN3_5_SPLIT,), nfc=True),
        "stablelm2 hunyuan solar-open grok-2": PreTokenizer((QWEN2_SPLIT,)),
        "tekken pixtral": PreTokenizer((_by_case("", r"\p{N}"),), ignore_merges=True, add_bos=True),
        "gpt-4o llama4 kanana2": PreTokenizer((GPT4O,)),
        "kimi-k2": PreTokenizer((KIMI,), ignore_merges=True),
        "laguna": PreTokenizer((r"\n+", QWEN2_SPLIT)),
        "minimax-m2": PreTokenizer((GPT4O,), nfc=True),
        "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer((r"\p{N}{1,3}", CJK, DEEPSEEK_V3)),
        "deepseek-llm": PreTokenizer((r"[\r\n]", *DEEPSEEK_LLM, r"\s+$", DEEPSEEK_CJK, r"\p{N}")),
        "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, r"\p{N}")),
        "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]")),
        "minicpm5": PreTokenizer((r"\p{N}{1,3}", QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}+|")), ignore_merges=True),
        "seed-coder": PreTokenizer((QWEN2_SPLIT.replace(r"\p{N}]+[\r\n]*", r"\p{N}\r\n]+"),), nfc=True),
    }.items()
    for name in names.split()
}
