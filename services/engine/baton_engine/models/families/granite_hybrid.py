"""Granite 4: Granite with any mix of Mamba2 and attention layers, and in the larger models experts beside the MLP."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from baton_engine.models.config import ConfigError, Count, quotient, read_config
from baton_engine.models.experts_spec import ExpertsSpec
from baton_engine.models.families.family import Family
from baton_engine.models.families.granite import GraniteKeys
from baton_engine.models.families.granite_moe import expert_layouts
from baton_engine.models.families.hybrids import StepLimits, mamba_names, step_limits, with_recurrent
from baton_engine.models.families.llama import HUGGING_FACE, LAYER
from baton_engine.models.families.mixtures import with_experts
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.recurrent_spec import MambaSpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import MlpSpec

LAYOUT = HUGGING_FACE.with_names(
    recurrent_norm=LAYER + "input_layernorm",
    **mamba_names(LAYER + "mamba"),
    **dict.fromkeys(("gate", "up", "shared_gate", "shared_up"), LAYER + "shared_mlp.input_linear"),
    **dict.fromkeys(("down", "shared_down"), LAYER + "shared_mlp.output_linear"),
)
LayerType = Literal["attention", "full_attention", "mamba", "linear_attention"]


class Granite4Keys(GraniteKeys):
    layer_types: list[LayerType] | None = None  # type: ignore[assignment]
    position_embedding_type: Literal["rope", "nope"] | None = None
    shared_intermediate_size: Count = 1024
    num_local_experts: Annotated[int, Meta(ge=0)] = 8
    num_experts_per_tok: Annotated[int, Meta(ge=0)] = 2
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Count = 4
    mamba_expand: Count = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimits = None

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec | None:
        return read_rotary(self, head_size) if self.position_embedding_type == "rope" else None

    def mlp(self) -> MlpSpec:
        return replace(super().mlp(), width=self.shared_intermediate_size)

    def mamba(self) -> MambaSpec:
        if self.mlp().activation != "silu":
            raise ConfigError(f"hidden_act is {self.hidden_act}, and a Mamba2 layer takes only silu")
        inner = self.mamba_expand * self.hidden_size
        return MambaSpec(
            conv_size=self.mamba_d_conv,
            conv_bias=self.mamba_conv_bias,
            bias=self.mamba_proj_bias,
            heads=self.mamba_n_heads,
            key_heads=self.mamba_n_groups,
            key_size=self.mamba_d_state,
            value_size=quotient("mamba_expand * hidden_size", inner, "mamba_n_heads", self.mamba_n_heads),
            step_limits=step_limits(self.time_step_limit),
        )


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Granite4Keys)
    layer_types = keys.one_per_layer("layer_types", keys.layer_types or ["mamba"] * keys.num_hidden_layers)
    spec, is_attention = keys.granite(), [kind in ("attention", "full_attention") for kind in layer_types]
    if not all(is_attention):
        spec = with_recurrent(spec, keys.mamba(), is_attention)
    if not keys.num_local_experts:
        return spec
    if not keys.num_experts_per_tok:
        raise ConfigError(f"num_experts_per_tok is 0, though num_local_experts is {keys.num_local_experts}")
    expert = replace(keys.mlp(), width=keys.intermediate_size)
    return with_experts(spec, ExpertsSpec(keys.num_local_experts, keys.num_experts_per_tok, expert, shared=keys.mlp()))


GRANITE4 = Family("Granite 4, 4-H", translate, expert_layouts(LAYOUT))
