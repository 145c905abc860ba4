"""Which of transformers' tokenizer classes a checkpoint gets, and what that class makes of tokenizer.json.

A class such as `Qwen2Tokenizer` keeps the file's vocabulary and replaces the rest with its own pipeline. Importing
transformers takes seconds and brings in torch, so its rules are repeated here, and the tests compare the two.
A class that is not listed here leaves the file as it is.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Json: TypeAlias = dict[str, Any]

# Byte-level BPE spells the bytes that do not print with the characters from U+0100 on, and the others as Latin-1 does.
UNPRINTABLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(UNPRINTABLE_BYTES)}

QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 counts combining marks as part of a word.
QWEN3_5_SPLIT = QWEN2_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


@dataclass(frozen=True)
class ByteLevelClass:
    default_tokens: dict[str, str]  # the named tokens, where tokenizer_config.json names no others
    normalizer: Literal["NFC"] | None = None
    split_pattern: str | None = None  # in place of GPT-2's
    splits_digits: bool = False
    keeps_post_processor: bool = True
    ignores_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges say

    def rebuild(self, description: Json, options: Json) -> None:
        prefix, has_own_split = bool(options.get("add_prefix_space")), self.split_pattern is not None
        to_bytes = {
            "type": "ByteLevel",
            "add_prefix_space": prefix,
            "trim_offsets": True,
            "use_regex": not has_own_split,
        }
        steps: list[Json] = []
        if self.split_pattern:
            pattern = {"Regex": self.split_pattern}
            steps.append({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False})
        if self.splits_digits:
            steps.append({"type": "Digits", "individual_digits": True})
        description["model"] = _plain_bpe(description, ignore_merges=self.ignores_merges)
        description["normalizer"] = {"type": self.normalizer} if self.normalizer else None
        description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*steps, to_bytes]}
        description["decoder"] = to_bytes
        if not self.keeps_post_processor:
            description["post_processor"] = None


@dataclass(frozen=True)
class SentencePieceClass:
    default_tokens: dict[str, str]
    adds_prefix_space: bool = True  # unless tokenizer_config.json says not to
    reads_legacy: bool = False  # `legacy: true` also puts the space after every special token

    def rebuild(self, description: Json, options: Json) -> None:
        if not self.adds_prefix_space or options.get("add_prefix_space") is False:
            scheme = "never"
        else:
            scheme = "always" if self.reads_legacy and options.get("legacy") else "first"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        description["model"] = _plain_bpe(description, fuse_unk=True, byte_fallback=True)
        description["normalizer"] = None
        description["pre_tokenizer"] = spaces
        description["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]}


def _plain_bpe(description: Json, **options: bool) -> Json:
    model = description["model"]
    return {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"], **options}


GPT2_TOKENS = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
QWEN_TOKENS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
COHERE_TOKENS = {f"{name}_token": f"<{name.upper()}>" for name in ("unk", "pad", "cls", "sep")}
COHERE_TOKENS |= {"bos_token": "<BOS_TOKEN>", "eos_token": "<|END_OF_TURN_TOKEN|>", "mask_token": "<MASK_TOKEN>"}

# By the class's name, less "Tokenizer" and "Fast".
CLASSES: dict[str, ByteLevelClass | SentencePieceClass] = {
    "CodeGen": ByteLevelClass(GPT2_TOKENS),
    "CodeLlama": SentencePieceClass(LLAMA_TOKENS),
    "Cohere": ByteLevelClass(COHERE_TOKENS, "NFC", splits_digits=True),
    "GPT2": ByteLevelClass(GPT2_TOKENS),
    "GPTNeoX": ByteLevelClass(GPT2_TOKENS | {"pad_token": "<|padding|>"}, "NFC", keeps_post_processor=False),
    "Gemma": SentencePieceClass(GEMMA_TOKENS, adds_prefix_space=False),
    "Llama": SentencePieceClass(LLAMA_TOKENS, reads_legacy=True),
    "Qwen2": ByteLevelClass(QWEN_TOKENS, "NFC", QWEN2_SPLIT),
    "Qwen3_5": ByteLevelClass(QWEN_TOKENS, "NFC", QWEN3_5_SPLIT),
}

# The model types that get each class if their files declare none.
DEFAULT_FOR_MODEL_TYPES = {
    "Cohere": "aya_vision cohere cohere2",
    "GPT2": """
        blip-2 codegen dbrx emu3 gpt2 gpt_neo gptj hyperclovax_vision_v2 instructblip instructblipvideo jais2 opt phi
        starcoder2
    """,
    "GPTNeoX": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
    "Gemma": """
        diffusion_gemma gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma shieldgemma2 zaya
    """,
    "Llama": "idefics idefics2",
    "Qwen2": """
        cosmos3_omni dots3_note hunyuan_vl internvl lighton_ocr llava_onevision1_5 moss_transcribe_diarize ovis2
        qianfan_ocr qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe
    """,
    "Qwen3_5": """
        qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen4 qwen4_exp qwen4_moe qwen4_moe_text qwen4_text
    """,
}
# These model types get their default class whatever their files declare. Qwen3.5 declares Qwen2's, for one.
DEFAULT_ALWAYS = "hyperclovax_vision_v2 qwen2 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp"
# These model types get no class, whatever their files declare. OLMo 2 and Granite declare GPT-2's, for two.
NO_CLASS = """
    aria beam bigbird_pegasus ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe
    got_ocr2 gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared hyperclovax internlm3 iquestcoder jamba
    kimi_k25 kimi_linear kosmos-2 llava llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv4_6 minicpmv4_7
    minimax_m2 ministral ministral3 mistral mistral3 mistral_large4 mixtral modernbert-decoder molmo2 nemotron olmo2
    olmo3 olmo_hybrid paddleocr_vl persimmon phi3 phimoe pix2struct smolvlm stablelm vipllava voxtral xlm-roberta-xl
"""


def class_name(options: Json, model_config: Json) -> str:
    """`options` is tokenizer_config.json. The name is empty if there is no class."""
    model_type = model_config.get("model_type", "")
    declared = options.get("tokenizer_class") or model_config.get("tokenizer_class")
    if model_type in NO_CLASS.split():
        return ""
    if declared and model_type not in DEFAULT_ALWAYS.split():
        return str(declared).removesuffix("Fast").removesuffix("Tokenizer")
    return next((name for name, types in DEFAULT_FOR_MODEL_TYPES.items() if model_type in types.split()), "")
