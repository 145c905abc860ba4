"""gpt-oss: attention with sinks and a short window in every other layer, and experts with a clamped activation."""

from dataclasses import replace
from typing import Any

from baton_engine.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT
from baton_engine.models.config import Count, LayerCount, Positive, read_config, refuse
from baton_engine.models.experts_spec import ExpertsSpec, RouterSpec
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, LlamaKeys, text_layouts
from baton_engine.models.families.mixtures import stacked, with_experts
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import MlpSpec

LAYOUT = replace(
    stacked(HUGGING_FACE).with_names(router=LAYER + "mlp.router", sinks=LAYER + "self_attn.sinks"),
    alternating_experts=True,
)
THETA = 150000.0
YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


class GptOssKeys(LlamaKeys):
    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: int | None = 128
    num_local_experts: Count = 128
    num_experts: Count | None = None  # another name for the same
    num_experts_per_tok: Count = 4

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(
            self, head_size, rope_theta=THETA, **({} if self.rope_parameters or self.rope_scaling else YARN)
        )


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, GptOssKeys)
    refuse(config, {"swiglu_alpha": [SWIGLU_ALPHA], "swiglu_limit": [SWIGLU_LIMIT]})
    windows = keys.sliding_layers(lambda layer: layer % 2 == 0)
    experts = ExpertsSpec(
        keys.num_experts or keys.num_local_experts,
        keys.num_experts_per_tok,
        MlpSpec(keys.intermediate_size, "clamped_swiglu", gated=True, bias=True),
        RouterSpec(logit_bias=True),
    )
    return with_experts(keys.decoder(keys.attention(sliding, sinks=True) for sliding in windows), experts)


GPT_OSS = Family("gpt-oss", translate, text_layouts(LAYOUT))
