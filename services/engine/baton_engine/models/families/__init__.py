"""The table of families. Each is a translation of its config and a table of tensor names."""

from typing import Any

from baton_engine.models.config import ConfigError
from baton_engine.models.families.bert import BERT, DISTILBERT, MPNET, ROBERTA
from baton_engine.models.families.deepseek import DEEPSEEK_V3, GLM_FLASH, KIMI_K25, MISTRAL4
from baton_engine.models.families.family import Family
from baton_engine.models.families.gemma2 import GEMMA2
from baton_engine.models.families.gemma3 import GEMMA3
from baton_engine.models.families.gemma4 import GEMMA4, GEMMA4_UNIFIED
from baton_engine.models.families.glm import GLM4
from baton_engine.models.families.glm_moe import GLM_MOE
from baton_engine.models.families.gpt2 import GPT2
from baton_engine.models.families.gpt_neox import GPT_NEOX
from baton_engine.models.families.gpt_oss import GPT_OSS
from baton_engine.models.families.granite import GRANITE
from baton_engine.models.families.granite_hybrid import GRANITE4
from baton_engine.models.families.granite_moe import GRANITE_MOE
from baton_engine.models.families.idefics3 import IDEFICS3
from baton_engine.models.families.laguna import LAGUNA
from baton_engine.models.families.lfm2 import LFM2, LFM2_MOE
from baton_engine.models.families.llama import LLAMA
from baton_engine.models.families.mistral import MINISTRAL3, MISTRAL
from baton_engine.models.families.mistral3 import MISTRAL3
from baton_engine.models.families.mixtral import MINIMAX_M2, MIXTRAL
from baton_engine.models.families.mllama import MLLAMA
from baton_engine.models.families.modernbert import MODERNBERT
from baton_engine.models.families.mpt import MPT
from baton_engine.models.families.muse_glimmer import MUSE_GLIMMER
from baton_engine.models.families.nemotron_h import NEMOTRON_H
from baton_engine.models.families.olmo import OLMO2, OLMO3
from baton_engine.models.families.phi import PHI3
from baton_engine.models.families.qwen import QWEN2, QWEN3
from baton_engine.models.families.qwen2_vl import QWEN2_5_VL, QWEN2_VL
from baton_engine.models.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE, QWEN3_5_MOE_TEXT, QWEN3_5_TEXT, QWEN3_NEXT
from baton_engine.models.families.qwen3_vl import QWEN3_VL
from baton_engine.models.families.qwen3_vl_moe import QWEN3_VL_MOE
from baton_engine.models.families.qwen_moe import QWEN2_MOE, QWEN3_MOE
from baton_engine.models.families.rotary_bert import GTE, NOMIC_BERT
from baton_engine.models.families.smollm3 import SMOLLM3
from baton_engine.models.families.voxtral import VOXTRAL
from baton_engine.models.families.whisper import WHISPER

# By `model_type`, since one architecture may be spelt in several ways.
FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "ministral": MISTRAL,
    "ministral3": MINISTRAL3,
    "mistral3": MISTRAL3,
    "mistral4": MISTRAL4,
    "mixtral": MIXTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen2_moe": QWEN2_MOE,
    "qwen3_moe": QWEN3_MOE,
    "gemma2": GEMMA2,
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "gemma4_unified": GEMMA4_UNIFIED,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "phi3": PHI3,
    "granite": GRANITE,
    "granitemoe": GRANITE_MOE,
    "granitemoehybrid": GRANITE4,
    "qwen3_5": QWEN3_5,
    "qwen3_5_text": QWEN3_5_TEXT,
    "qwen3_5_moe": QWEN3_5_MOE,
    "qwen3_5_moe_text": QWEN3_5_MOE_TEXT,
    "qwen3_next": QWEN3_NEXT,
    "lfm2": LFM2,
    "lfm2_moe": LFM2_MOE,
    "nemotron_h": NEMOTRON_H,
    "glm": GLM4,
    "glm4": GLM4,
    "glm4_moe": GLM_MOE,
    "minimax_m2": MINIMAX_M2,
    "glm4_moe_lite": GLM_FLASH,
    "deepseek_v3": DEEPSEEK_V3,
    "kimi_k2": DEEPSEEK_V3,
    "kimi_k25": KIMI_K25,
    "gpt_oss": GPT_OSS,
    "laguna": LAGUNA,
    "smollm3": SMOLLM3,
    "olmo2": OLMO2,
    "olmo3": OLMO3,
    "muse_glimmer": MUSE_GLIMMER,
    "gpt_neox": GPT_NEOX,
    "gpt2": GPT2,
    "mpt": MPT,
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
    "qwen2_vl": QWEN2_VL,
    "qwen2_5_vl": QWEN2_5_VL,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL_MOE,
    "mllama": MLLAMA,
    "voxtral": VOXTRAL,
    "whisper": WHISPER,
    "bert": BERT,
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "camembert": ROBERTA,
    "mpnet": MPNET,
    "modernbert": MODERNBERT,
    "nomic_bert": NOMIC_BERT,
    "gte": GTE,
    "new": GTE,
}


def family_of(config: dict[str, Any]) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ConfigError(f"model_type is {kind!r}, and Baton implements only {', '.join(FAMILIES)}")
    return FAMILIES[kind]
