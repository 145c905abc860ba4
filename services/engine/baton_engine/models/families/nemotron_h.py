"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. A layer is one sublayer: Mamba2, attention, an MLP or experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton_engine.models.config import Count, Positive, activation, quotient, read_config
from baton_engine.models.experts_spec import ExpertsSpec, RouterSpec
from baton_engine.models.families.family import Family
from baton_engine.models.families.hybrids import StepLimits, mamba_names, require_attention, step_limits
from baton_engine.models.families.llama import LAYER
from baton_engine.models.families.mixtures import PROJECTIONS, by_expert, stacked, with_shared_expert
from baton_engine.models.layout import Layout
from baton_engine.models.recurrent_spec import MambaSpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec, MlpSpec, SublayerSpec
from baton_engine.models.weight_spec import NormSpec

MIXER = LAYER + "mixer."
NAMES = {
    "embed": "model.embeddings",
    **dict.fromkeys(("attention_norm", "recurrent_norm", "mlp_norm"), LAYER + "norm"),
    **{role: f"{MIXER}{role}_proj" for role in ("q", "k", "v", "up", "down")},
    "out": MIXER + "o_proj",
    **mamba_names(LAYER + "mixer"),
    "router": MIXER + "gate",
    "router_choice_bias": MIXER + "gate.e_score_correction_bias",
    "latent_in": MIXER + "fc1_latent_proj",
    "latent_out": MIXER + "fc2_latent_proj",
    "final_norm": "model.norm_f",
    "head": "lm_head",
}
LAYOUT = with_shared_expert(Layout("Hugging Face", NAMES, unused=r"^mtp\."), "mixer.shared_experts")
IN_MEMORY = [stacked(LAYOUT, "mixer.experts", gated=False), by_expert(LAYOUT, "mixer.experts", PROJECTIONS)]
LAYOUTS = [*(layout.with_prefix("model.", "backbone.") for layout in IN_MEMORY), *IN_MEMORY]

LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
BlockType = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
OTHER_SPELLINGS = {
    "layer_types": "layers_block_type",
    "attention_head_dim": "head_dim",
    "num_local_experts": "n_routed_experts",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


class NemotronHKeys(Struct):
    """The model has no positions, whatever its config says of rotary."""

    vocab_size: Count = 131072
    hidden_size: Count = 4096
    max_position_embeddings: Count = 4096
    layer_norm_epsilon: Positive = 1e-5
    tie_word_embeddings: bool = False
    hybrid_override_pattern: Annotated[str, Meta(pattern=r"\A[-M*E]{1,1024}\Z")] = "ME*-"
    layers_block_type: Annotated[list[BlockType], Meta(min_length=1, max_length=1024)] | None = None
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = 8
    head_dim: Count = 128
    attention_bias: bool = False
    sliding_window: None = None
    intermediate_size: Count = 21504
    mlp_hidden_act: str = "relu2"
    mlp_bias: bool = False
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    ssm_state_size: Count = 128
    n_groups: Count = 8
    conv_kernel: Count = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: StepLimits = None
    n_routed_experts: Count = 8
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    routed_scaling_factor: Positive = 1.0
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True

    def attention(self) -> AttentionSpec:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        quotient("num_attention_heads", heads, "num_key_value_heads", kv_heads)
        bias = self.attention_bias
        return AttentionSpec(heads, kv_heads, self.head_dim, self.head_dim**-0.5, qkv_bias=bias, out_bias=bias)

    def mamba(self) -> MambaSpec:
        return MambaSpec(
            conv_size=self.conv_kernel,
            conv_bias=self.use_conv_bias,
            bias=self.use_bias,
            heads=self.mamba_num_heads,
            key_heads=self.n_groups,
            key_size=self.ssm_state_size,
            value_size=self.mamba_head_dim,
            step_limits=step_limits(self.time_step_limit),
        )

    def mlp(self) -> MlpSpec:
        kind = activation("mlp_hidden_act", self.mlp_hidden_act)
        return MlpSpec(self.intermediate_size, kind, gated=False, bias=self.mlp_bias)

    def experts(self) -> ExpertsSpec:
        router = RouterSpec(
            sigmoid=True,
            renormalize=self.norm_topk_prob,
            eps=1e-20,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            top_groups=self.topk_group,
            choice_bias=True,
        )
        return ExpertsSpec(
            self.n_routed_experts,
            self.num_experts_per_tok,
            replace(self.mlp(), width=self.moe_intermediate_size),
            router,
            shared=replace(self.mlp(), width=self.moe_shared_expert_intermediate_size),
            latent_size=self.moe_latent_size or 0,
        )


def translate(config: dict[str, Any]) -> DecoderSpec:
    respelt = {OTHER_SPELLINGS[key]: value for key, value in config.items() if key in OTHER_SPELLINGS}
    keys = read_config({key: config[key] for key in config if key not in OTHER_SPELLINGS} | respelt, NemotronHKeys)
    pattern = [LETTERS[kind] for kind in keys.layers_block_type or ()] or keys.hybrid_override_pattern
    require_attention([letter == "*" for letter in pattern])
    sublayers: dict[str, Callable[[], SublayerSpec]]
    sublayers = {"M": keys.mamba, "*": keys.attention, "-": keys.mlp, "E": keys.experts}
    return DecoderSpec(
        vocab_size=keys.vocab_size,
        hidden_size=keys.hidden_size,
        max_positions=keys.max_position_embeddings,
        norm=NormSpec(keys.layer_norm_epsilon),
        layers=tuple((sublayers[letter](),) for letter in pattern),
        tied=keys.tie_word_embeddings,
    )


NEMOTRON_H = Family("Nemotron-H, Nano 2, Nemotron 3", translate, LAYOUTS)
