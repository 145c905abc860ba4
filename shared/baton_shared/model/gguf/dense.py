"""The configs of llama.cpp's dense architectures, and of the mixtures of experts that share their names or keys."""

from baton_shared.model.gguf.config import ArchitectureKeys, Config, GgufArchitecture

WINDOW = {"attention.sliding_window": "sliding_window"}
FINAL_SOFT_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# Text has the same position on all three of M-RoPE's axes, which makes it the ordinary rotation.
MROPE = ("rope.dimension_sections",)
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def biases(keys: ArchitectureKeys, config: Config) -> Config:
    attention_bias = keys.has_tensor("blk.0.attn_q.bias") or keys.has_tensor("blk.0.attn_qkv.bias")
    return {"attention_bias": attention_bias, "mlp_bias": keys.has_tensor("blk.0.ffn_up.bias")}


def _llama(keys: ArchitectureKeys, config: Config) -> Config:
    """Mistral and Mixtral go by this name too."""
    if not (experts := keys.get("expert_count")):
        return biases(keys, config)
    return {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": keys.get("expert_used_count")}


def _ministral3(keys: ArchitectureKeys, config: Config) -> Config:
    beta = keys.get("attention.temperature_scale", 0)
    return {"rope_parameters": config["rope_parameters"] | {"llama_4_scaling_beta": beta}}


def _gemma(keys: ArchitectureKeys, config: Config) -> Config:
    """A file does not state what queries are scaled by. It is the head size in all models but the 27B ones."""
    architecture = keys.checkpoint.architecture
    is_27b = keys.layers == GEMMA_27B_LAYERS[architecture]
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    derived = {"query_pre_attn_scalar": scalar}
    if architecture == "gemma2":
        return derived
    return derived | {"layer_types": keys.layer_types(6 if config.get("sliding_window") else 1)}


def _gemma4(keys: ArchitectureKeys, config: Config) -> Config:
    layer_types, widths = keys.layer_types(6), keys.by_layer("feed_forward_length")
    head_sizes = {"full_attention": config["head_dim"], "sliding_attention": keys.get("attention.key_length_swa")}
    if keys.get("rope.dimension_count_swa", head_sizes["sliding_attention"]) != head_sizes["sliding_attention"]:
        raise keys.unimplemented("rope.dimension_count_swa")
    kv_heads = keys.by_layer("attention.head_count_kv")
    per_layer_table = keys.checkpoint.tensors.get("per_layer_token_embd.weight")
    return _gemma4_experts(keys) | {
        "layer_types": layer_types,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": head_sizes[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(layer_types)
        },
        "attention_k_eq_v": not keys.has_tensor(f"blk.{layer_types.index('full_attention')}.attn_v.weight"),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": per_layer_table.shape[0] if per_layer_table else 0,
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_theta": keys.get("rope.freq_base_swa", 10000.0)},
        },
    }


def _gemma4_experts(keys: ArchitectureKeys) -> Config:
    experts = keys.get("expert_count")
    if not keys.has_tensor("blk.0.ffn_gate_inp.weight"):
        return {}
    return {
        "enable_moe_block": True,
        "num_experts": experts,
        "top_k_experts": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.shape("ffn_down_exps.weight")[-1],
    }


def granite(keys: ArchitectureKeys, config: Config) -> Config:
    """A Granite 4 with no Mamba2 layers still has their keys, and adapters name its tensors as in the hybrids."""
    experts = keys.get("expert_count", 0)
    derived = {
        "attention_bias": any(keys.layers_with("attn_output.bias")),
        "mlp_bias": keys.has_tensor("blk.0.ffn_up.bias"),
        "attention_multiplier": keys.get("attention.scale") or config["head_dim"] ** -0.5,
        "num_local_experts": experts,
        "num_experts_per_tok": keys.get("expert_used_count", 0),
    }
    if keys.get("ssm.state_size") is None and not keys.has_tensor("blk.0.ffn_down_shexp.weight"):
        return derived
    return derived | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * keys.layers,
        "shared_intermediate_size": keys.shape("ffn_down_shexp.weight" if experts else "ffn_down.weight")[-1],
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
    }


def _partial_rotary(keys: ArchitectureKeys, config: Config) -> Config:
    return biases(keys, config) | {"partial_rotary_factor": config.get("partial_rotary_factor", 1.0)}


def _smollm3(keys: ArchitectureKeys, config: Config) -> Config:
    pattern = keys.get("attention.rope_pattern")
    return biases(keys, config) | {"no_rope_layers": pattern and [bool(is_rotated) for is_rotated in pattern]}


def _olmo(keys: ArchitectureKeys, config: Config) -> Config:
    if not config.get("sliding_window"):
        return {}
    rope = config["rope_parameters"]
    sliding_rope = {"rope_theta": keys.get("rope.freq_base_swa", rope["rope_theta"])}
    sections = {"full_attention": rope, "sliding_attention": sliding_rope}
    return {"model_type": "olmo3", "layer_types": keys.layer_types(4), "rope_parameters": sections}


def _glimmer(keys: ArchitectureKeys, config: Config) -> Config:
    """The converter writes the factor of the queries as the weight of their norm."""
    layer_types, q_norm = keys.layer_types(4), keys.checkpoint.vector("blk.0.attn_q_norm.weight") or []
    return {
        "layer_types": layer_types,
        "layer_rope_theta": [float(kind == "sliding_attention") for kind in layer_types],
        "qk_scale_factor": q_norm[0],
    }


def _gpt2(keys: ArchitectureKeys, config: Config) -> Config:
    return {"n_layer": keys.layers, "n_inner": keys.shape("ffn_up.weight")[0]}


def _mpt(keys: ArchitectureKeys, config: Config) -> Config:
    bias_max = keys.get("attention.max_alibi_bias")
    attention = {
        "attn_type": "grouped_query_attention",
        "kv_n_heads": config["num_key_value_heads"],
        "alibi": bool(bias_max),
        "alibi_bias_max": bias_max or 8,
        "clip_qkv": keys.get("attention.clamp_kqv") or None,
        "qk_ln": keys.has_tensor("blk.0.attn_q_norm.weight"),
    }
    return {
        "n_layers": keys.layers,
        "no_bias": not keys.has_tensor("blk.0.ffn_up.bias"),
        "learned_pos_emb": keys.has_tensor("position_embd.weight"),
        "attn_config": attention,
        "ffn_config": {"ffn_hidden_size": keys.shape("ffn_up.weight")[0]},
    }


def _own_spelling(context: str, hidden: str, heads: str) -> dict[str, str]:
    return {
        "context_length": context,
        "embedding_length": hidden,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    }


DENSE = {
    "llama": GgufArchitecture("llama", derive=_llama),
    "mistral3": GgufArchitecture("ministral3", derive=_ministral3),
    "qwen2": GgufArchitecture("qwen2"),
    "qwen2vl": GgufArchitecture("qwen2", ignored=MROPE),
    "qwen3": GgufArchitecture("qwen3", derive=biases),
    "qwen3vl": GgufArchitecture("qwen3", derive=biases, ignored=MROPE),
    "gemma2": GgufArchitecture(
        "gemma2", WINDOW | FINAL_SOFT_CAP | {"attn_logit_softcapping": "attn_logit_softcapping"}, _gemma
    ),
    "gemma3": GgufArchitecture(
        "gemma3_text", WINDOW | FINAL_SOFT_CAP | {"rope.freq_base_swa": "rope_local_base_freq"}, _gemma
    ),
    "gemma4": GgufArchitecture(
        "gemma4_text", WINDOW | FINAL_SOFT_CAP | {"attention.shared_kv_layers": "num_kv_shared_layers"}, _gemma4
    ),
    "phi3": GgufArchitecture("phi3", WINDOW),
    "granite": GgufArchitecture("granite", GRANITE, granite),
    "granitemoe": GgufArchitecture("granitemoe", GRANITE, granite),
    "chatglm": GgufArchitecture("glm", derive=_partial_rotary),
    "glm4": GgufArchitecture("glm4", derive=_partial_rotary),
    "smollm3": GgufArchitecture("smollm3", derive=_smollm3),
    "olmo2": GgufArchitecture("olmo2", WINDOW, _olmo),
    "muse-glimmer": GgufArchitecture(
        "muse_glimmer", WINDOW | FINAL_SOFT_CAP | {"logit_scale": "output_multiplier"}, _glimmer
    ),
    "gptneox": GgufArchitecture("gpt_neox", {"use_parallel_residual": "use_parallel_residual"}, _partial_rotary),
    "gpt2": GgufArchitecture("gpt2", _own_spelling("n_positions", "n_embd", "n_head"), _gpt2),
    "mpt": GgufArchitecture("mpt", _own_spelling("max_seq_len", "d_model", "n_heads"), _mpt),
}
