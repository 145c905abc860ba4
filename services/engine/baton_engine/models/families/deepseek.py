"""DeepSeek V3 and R1, and the families that have its latent attention: Kimi K2, GLM-4.7-Flash and Mistral Small 4."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from baton_engine.kernels.interface import MAX_HEAD_SIZE, MAX_LATENT_ROTARY
from baton_engine.models.config import Count, LayerCount, Positive, Size, read_config, unimplemented
from baton_engine.models.experts_spec import RouterSpec
from baton_engine.models.families import glm_moe
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import LAYER, text_layouts
from baton_engine.models.families.mixtures import by_expert, stacked
from baton_engine.models.families.nested import as_in_memory, as_published, in_text_config
from baton_engine.models.families.rotary import latent_score_factor, read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import LatentAttentionSpec
from baton_engine.models.weight_spec import NormSpec

ATTENTION = LAYER + "self_attn."
LAYOUT = glm_moe.LAYOUT.with_names(
    q_down=ATTENTION + "q_a_proj",
    q_latent_norm=ATTENTION + "q_a_layernorm",
    q_up=ATTENTION + "q_b_proj",
    kv_down=ATTENTION + "kv_a_proj_with_mqa",
    kv_latent_norm=ATTENTION + "kv_a_layernorm",
    kv_up=ATTENTION + "kv_b_proj",
)
FORMS = (stacked(LAYOUT), by_expert(LAYOUT))
LAYOUTS = [layout for form in FORMS for layout in text_layouts(form)]
WRAPPED_LAYOUTS = [wrap(form) for form in FORMS for wrap in (as_published, as_in_memory)]
# transformers saves Kimi K2.5's layers under the name of its tower's.
KIMI_LAYOUTS = [*WRAPPED_LAYOUTS, as_published(by_expert(LAYOUT).with_prefix("model.layers.", "model.blocks."))]
LATENT_NORM = NormSpec(1e-6)  # whatever rms_norm_eps is
MISTRAL4_ROPE = {
    "rope_type": "yarn",
    "factor": 128,
    "original_max_position_embeddings": 8192,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}

LatentSize = Annotated[int, Meta(ge=1, le=MAX_HEAD_SIZE)]


class DeepseekKeys(glm_moe.GroupedExpertsKeys):
    vocab_size: Count = 129280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: LayerCount = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096
    q_lora_rank: Count | None = 1536
    kv_lora_rank: LatentSize = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Annotated[int, Meta(ge=2, le=MAX_LATENT_ROTARY)] = 64
    v_head_dim: Count = 128
    rope_interleave: bool | None = True
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_group: Count | None = 8
    topk_group: Count | None = 4
    routed_scaling_factor: Positive = 2.5
    first_k_dense_replace: Size = 3

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(self, head_size)

    def latent_decoder(self) -> DecoderSpec:
        attention = LatentAttentionSpec(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_size=self.kv_lora_rank,
            unrotated_size=self.qk_nope_head_dim,
            value_size=self.v_head_dim,
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * latent_score_factor(self),
            rotary=self.rotary(self.qk_rope_head_dim, sliding=False),
            paired_rotary=bool(self.rope_interleave),
            latent_norm=LATENT_NORM,
            bias=self.attention_bias,
        )
        return self.mixture(self.decoder([attention] * self.num_hidden_layers))


class GlmFlashKeys(DeepseekKeys):
    vocab_size: Count = 154880
    hidden_size: Count = 2048
    intermediate_size: Count = 10240
    num_hidden_layers: LayerCount = 47
    num_attention_heads: Count = 20
    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    moe_intermediate_size: Count = 1536
    n_routed_experts: Count = 64
    num_experts_per_tok: Count = 4
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.8
    first_k_dense_replace: Size = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types is None:
            return super().has_experts(layer)
        return bool(self.one_per_layer("mlp_layer_types", self.mlp_layer_types)[layer] == "sparse")


class Mistral4Keys(DeepseekKeys):
    vocab_size: Count = 131072
    hidden_size: Count = 4096
    intermediate_size: Count = 12288
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 32
    max_position_embeddings: Count = 1048576
    q_lora_rank: Count | None = 1024
    kv_lora_rank: LatentSize = 256
    qk_nope_head_dim: Count = 64
    n_routed_experts: Count = 128
    num_experts_per_tok: Count = 4
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: Size = 0
    num_mtp_layers: Size = 0
    scoring_func: Literal["softmax"] = "softmax"  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if not (self.rope_parameters or self.rope_scaling):
            self.rope_parameters = MISTRAL4_ROPE

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        """transformers states the rotary part's share of a head, which says no more than qk_rope_head_dim does."""
        parameters = dict(self.rope_parameters or {})
        if parameters.get("partial_rotary_factor") == head_size / (self.qk_nope_head_dim + head_size):
            del parameters["partial_rotary_factor"]
        return read_rotary(structs.replace(self, rope_parameters=parameters), head_size, llama_4_scaling_beta=0)

    def router(self) -> RouterSpec:
        return replace(super().router(), sigmoid=False, choice_bias=False)


def translate(keys: type[DeepseekKeys], config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, keys).latent_decoder()


def translate_kimi_text(config: dict[str, Any]) -> DecoderSpec:
    if (kind := config.get("model_type", "kimi_k2")) not in ("kimi_k2", "deepseek_v3", "kimi_k25"):
        raise unimplemented("model_type", kind)
    return translate(DeepseekKeys, config)


DEEPSEEK_V3 = Family("DeepSeek V3, R1, Kimi K2", partial(translate, DeepseekKeys), LAYOUTS)
KIMI_K25 = Family("Kimi K2.5, K2.6", in_text_config(translate_kimi_text, tie_word_embeddings=True), KIMI_LAYOUTS)
GLM_FLASH = Family("GLM-4.7-Flash", partial(translate, GlmFlashKeys), LAYOUTS)
MISTRAL4 = Family("Mistral Small 4", partial(translate, Mistral4Keys), LAYOUTS)
