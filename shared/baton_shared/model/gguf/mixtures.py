"""The configs of llama.cpp's mixtures of experts, those with latent attention among them."""

from baton_shared.model.gguf.config import ArchitectureKeys, Config, GgufArchitecture
from baton_shared.model.gguf.dense import MROPE, WINDOW, biases

SIGMOID = 2  # as a value of `expert_gating_func`, where 1 is a softmax
SIGMOID_ROUTER = {"expert_gating_func": SIGMOID}
TOP_K = {"expert_used_count": "num_experts_per_tok"}
EXPERTS = TOP_K | {"expert_count": "num_experts"}
LOCAL_EXPERTS = TOP_K | {"expert_count": "num_local_experts"}
ROUTED_EXPERTS = TOP_K | {"expert_count": "n_routed_experts"}
DEEPSEEK_V3_EXPERTS = 256


def sparse_layers(keys: ArchitectureKeys, config: Config) -> Config:
    """The tensors say which layers have experts, and how wide they are. Older files have no keys for the widths."""
    is_sparse = keys.layers_with("ffn_gate_inp.weight")
    return {
        "mlp_only_layers": [layer for layer, sparse in enumerate(is_sparse) if not sparse],
        "moe_intermediate_size": keys.shape("ffn_down_exps.weight")[-1],
    }


def with_shared_expert(keys: ArchitectureKeys, config: Config) -> Config:
    return sparse_layers(keys, config) | {"shared_expert_intermediate_size": keys.shape("ffn_down_shexp.weight")[-1]}


def deepseek_router(keys: ArchitectureKeys) -> Config:
    """The converter leaves out a key whose value changes nothing, so the families' defaults must not apply."""
    return {
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def _deepseek_experts(keys: ArchitectureKeys) -> Config:
    return deepseek_router(keys) | {
        "moe_intermediate_size": keys.shape("ffn_down_exps.weight")[-1],
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "first_k_dense_replace": keys.layers_with("ffn_gate_inp.weight").index(True),
    }


def _qwen2(keys: ArchitectureKeys, config: Config) -> Config:
    return with_shared_expert(keys, config) | {"qkv_bias": biases(keys, config)["attention_bias"]}


def _qwen3(keys: ArchitectureKeys, config: Config) -> Config:
    return sparse_layers(keys, config) | biases(keys, config) | {"norm_topk_prob": True}


def _glm(keys: ArchitectureKeys, config: Config) -> Config:
    return _deepseek_experts(keys) | {
        "attention_bias": biases(keys, config)["attention_bias"],
        "use_qk_norm": keys.has_tensor("blk.0.attn_q_norm.weight"),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
    }


def _gpt_oss(keys: ArchitectureKeys, config: Config) -> Config:
    """The first files do not say that YaRN's range is not rounded."""
    rope = config["rope_parameters"]
    return {
        "layer_types": keys.layer_types(2),
        "rope_parameters": {"truncate": False} | rope if rope.get("rope_type") == "yarn" else rope,
    }


def _laguna(keys: ArchitectureKeys, config: Config) -> Config:
    heads, head_size = keys.by_layer("attention.head_count"), config["head_dim"]
    full = config["rope_parameters"] | {"partial_rotary_factor": config.get("partial_rotary_factor", 1.0)}
    sliding = {
        "rope_theta": keys.get("rope.freq_base_swa", full["rope_theta"]),
        "partial_rotary_factor": keys.rotated_share("rope.dimension_count_swa", head_size),
    }
    return with_shared_expert(keys, config) | {
        "num_attention_heads": heads[0],
        "num_attention_heads_per_layer": heads,
        "layer_types": keys.layer_types(4 if config.get("sliding_window") else 1, full_first=True),
        "gating": "per-head" if keys.shape("attn_gate.weight")[0] == heads[0] else "per-element",
        "moe_routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
    }


def _latent(keys: ArchitectureKeys, config: Config) -> Config:
    """Files from before April 2025 have the sizes of a head under the keys without _mla."""
    rotated, rope = keys.get("rope.dimension_count"), dict(config["rope_parameters"])
    if "mscale_all_dim" in rope:  # The file has a tenth of it, and `mscale` is taken to be the same.
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * rope["mscale_all_dim"], 6)
    derived = _deepseek_experts(keys) | {
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank"),
        "qk_nope_head_dim": keys.get("attention.key_length_mla", config["head_dim"]) - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": keys.get("attention.value_length_mla", keys.get("attention.value_length")),
        "attention_bias": keys.has_tensor("blk.0.attn_output.bias"),
        "partial_rotary_factor": None,
        "rope_parameters": rope,
    }
    has_choice_bias = any(keys.layers_with("exp_probs_b.bias"))
    if keys.get("expert_gating_func") and (keys.get("expert_gating_func") == SIGMOID) != has_choice_bias:
        raise keys.unimplemented("expert_gating_func")
    if not has_choice_bias:
        return derived | _softmax_router(keys, derived)
    if keys.get("expert_group_count") is None and config["n_routed_experts"] == DEEPSEEK_V3_EXPERTS:
        derived |= {"n_group": 8, "topk_group": 4}  # The files of V3 and R1 are older than these keys.
    return derived


def _softmax_router(keys: ArchitectureKeys, derived: Config) -> Config:
    """Mistral's models. The converter may drop the factor that Mistral Small 4 gives its queries."""
    if derived["n_group"] > 1:  # DeepSeek V2 ranks its groups in another way.
        raise keys.unimplemented("expert_group_count")
    beta = keys.get("attention.temperature_scale", 0.1 if keys.checkpoint.architecture == "mistral4" else 0)
    return {"model_type": "mistral4", "rope_parameters": derived["rope_parameters"] | {"llama_4_scaling_beta": beta}}


MIXTURES = {
    "qwen2moe": GgufArchitecture("qwen2_moe", EXPERTS, _qwen2),
    "qwen3moe": GgufArchitecture("qwen3_moe", EXPERTS, _qwen3),
    "qwen3vlmoe": GgufArchitecture("qwen3_moe", EXPERTS, _qwen3, ignored=MROPE),
    "glm4moe": GgufArchitecture("glm4_moe", ROUTED_EXPERTS, _glm, fixed=SIGMOID_ROUTER),
    "minimax-m2": GgufArchitecture("minimax_m2", LOCAL_EXPERTS, fixed=SIGMOID_ROUTER),
    "laguna": GgufArchitecture(
        "laguna", EXPERTS | WINDOW, _laguna, fixed=SIGMOID_ROUTER | {"expert_weights_norm": True}
    ),
    "gpt-oss": GgufArchitecture("gpt_oss", LOCAL_EXPERTS | WINDOW, _gpt_oss),
    "deepseek2": GgufArchitecture("deepseek_v3", ROUTED_EXPERTS, _latent),
    "mistral4": GgufArchitecture("mistral4", ROUTED_EXPERTS, _latent),
}
