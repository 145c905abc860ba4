"""The table of families. Each is a translation of its config and a table of tensor names."""

from typing import Any

from baton_engine.models.families.family import ConfigError, Family
from baton_engine.models.families.gpt2 import GPT2
from baton_engine.models.families.idefics3 import IDEFICS3
from baton_engine.models.families.llama import LLAMA
from baton_engine.models.families.mistral import MISTRAL
from baton_engine.models.families.mllama import MLLAMA
from baton_engine.models.families.mpt import MPT
from baton_engine.models.families.qwen import QWEN2, QWEN3
from baton_engine.models.families.qwen2_vl import QWEN2_5_VL, QWEN2_VL
from baton_engine.models.families.voxtral import VOXTRAL
from baton_engine.models.families.whisper import WHISPER

# By `model_type`, since one architecture may be spelt in several ways.
FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "ministral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gpt2": GPT2,
    "mpt": MPT,
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
    "qwen2_vl": QWEN2_VL,
    "qwen2_5_vl": QWEN2_5_VL,
    "mllama": MLLAMA,
    "voxtral": VOXTRAL,
    "whisper": WHISPER,
}


def family_of(config: dict[str, Any]) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ConfigError(f"model_type is {kind!r}, and Baton implements only {', '.join(FAMILIES)}")
    return FAMILIES[kind]
