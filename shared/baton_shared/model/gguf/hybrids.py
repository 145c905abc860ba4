"""The configs of llama.cpp's architectures with recurrent layers. The tensors say which layers those are."""

from baton_shared.model.gguf.config import ArchitectureKeys, Config, GgufArchitecture
from baton_shared.model.gguf.dense import GRANITE, MROPE, granite
from baton_shared.model.gguf.mixtures import (
    EXPERTS,
    ROUTED_EXPERTS,
    SIGMOID_ROUTER,
    deepseek_router,
    sparse_layers,
    with_shared_expert,
)

DELTA_NET = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
GRANITE_MAMBA = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}
NEMOTRON = {
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "ssm_state_size",
    "ssm.group_count": "n_groups",
    "ssm.time_step_rank": "mamba_num_heads",
    "moe_latent_size": "moe_latent_size",
}
# A tensor that only one kind of Nemotron's layers has, and that kind's letter.
NEMOTRON_LAYERS = {"ssm_in": "M", "attn_output": "*", "ffn_down": "-", "ffn_gate_inp": "E"}
SHORT_CONV = {"shortconv.l_cache": "conv_L_cache", "attention.layer_norm_rms_epsilon": "norm_eps"}


def _layer_types(keys: ArchitectureKeys, recurrent: str) -> list[str]:
    return ["full_attention" if attends else recurrent for attends in keys.layers_with("attn_output.weight")]


def _delta_nets(keys: ArchitectureKeys, config: Config) -> Config:
    return {
        "layer_types": _layer_types(keys, "linear_attention"),
        "linear_value_head_dim": keys.get("ssm.inner_size") // config["linear_num_value_heads"],
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        "attention_bias": any(keys.layers_with("attn_output.bias")),
    }


def _delta_nets_and_experts(keys: ArchitectureKeys, config: Config) -> Config:
    return _delta_nets(keys, config) | with_shared_expert(keys, config)


def _granite(keys: ArchitectureKeys, config: Config) -> Config:
    return granite(keys, config) | {
        "layer_types": _layer_types(keys, "mamba"),
        "mamba_expand": keys.get("ssm.inner_size") // config["hidden_size"],
        "mamba_conv_bias": any(keys.layers_with("ssm_conv1d.bias")),
        "mamba_proj_bias": any(keys.layers_with("ssm_in.bias")),
    }


def _nemotron(keys: ArchitectureKeys, config: Config) -> Config:
    letters = [
        next((letter for name, letter in NEMOTRON_LAYERS.items() if keys.has_tensor(f"blk.{layer}.{name}.weight")), "?")
        for layer in range(keys.layers)
    ]
    derived = deepseek_router(keys) | {
        "hybrid_override_pattern": "".join(letters),
        "layer_norm_epsilon": config.get("rms_norm_eps") or config["layer_norm_eps"],
        "mamba_head_dim": keys.get("ssm.inner_size") // config["mamba_num_heads"],
        "use_conv_bias": any(keys.layers_with("ssm_conv1d.bias")),
        "partial_rotary_factor": None,  # The converter writes rotary keys, and the model has no positions.
    }
    if "-" in letters:
        derived["intermediate_size"] = keys.shape("ffn_down.weight")[-1]
    if "E" in letters:
        derived |= {
            "moe_intermediate_size": keys.shape("ffn_down_exps.weight")[-1],
            "moe_shared_expert_intermediate_size": keys.shape("ffn_down_shexp.weight")[-1],
        }
    return derived


def _lfm2(keys: ArchitectureKeys, config: Config) -> Config:
    return {
        "layer_types": _layer_types(keys, "conv"),
        "conv_bias": any(keys.layers_with("shortconv.conv.bias")),
        "block_auto_adjust_ff_dim": False,  # The file has the adjusted width.
    }


def _lfm2_moe(keys: ArchitectureKeys, config: Config) -> Config:
    sparse = sparse_layers(keys, config)
    return _lfm2(keys, config) | {
        "moe_intermediate_size": sparse["moe_intermediate_size"],
        "num_dense_layers": len(sparse["mlp_only_layers"]),
        "use_expert_bias": any(keys.layers_with("exp_probs_b.bias")),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
    }


HYBRIDS = {
    "qwen35": GgufArchitecture("qwen3_5_text", DELTA_NET, _delta_nets, ignored=MROPE),
    "qwen35moe": GgufArchitecture("qwen3_5_moe_text", DELTA_NET | EXPERTS, _delta_nets_and_experts, ignored=MROPE),
    "qwen3next": GgufArchitecture("qwen3_next", DELTA_NET | EXPERTS, _delta_nets_and_experts),
    "granitehybrid": GgufArchitecture("granitemoehybrid", GRANITE | GRANITE_MAMBA, _granite),
    "nemotron_h": GgufArchitecture("nemotron_h", NEMOTRON, _nemotron),
    "nemotron_h_moe": GgufArchitecture("nemotron_h", NEMOTRON | ROUTED_EXPERTS, _nemotron, fixed=SIGMOID_ROUTER),
    "lfm2": GgufArchitecture("lfm2", SHORT_CONV, _lfm2),
    "lfm2moe": GgufArchitecture("lfm2_moe", SHORT_CONV | EXPERTS, _lfm2_moe, fixed=SIGMOID_ROUTER),
}
