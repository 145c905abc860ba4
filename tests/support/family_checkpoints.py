"""Tiny checkpoints whose tensors transformers names and shapes. The configs are spelt as publishers spell them."""

from pathlib import Path

import torch

from tests.support.checkpoints import END_TOKEN_ID, VOCAB_SIZE, write_json, write_tokenizer
from tests.support.models import auto_class

TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN_ID,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SLIDING, FULL = "sliding_attention", "full_attention"

GEMMA = TEXT | {"head_dim": 24, "sliding_window": 20, "query_pre_attn_scalar": 12}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = TEXT | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "layer_types": [SLIDING, FULL],
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
    },
}
GEMMA4_SMALL = GEMMA4 | {  # as E2B is
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
GEMMA4_LARGE = GEMMA4 | {  # as 12B and 31B are
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
MINISTRAL3 = TEXT | {
    "model_type": "ministral3",
    "head_dim": 24,
    "rope_parameters": {
        "type": "yarn",
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 128.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
}
GRANITE = TEXT | {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
    "tie_word_embeddings": True,
}
GLM = TEXT | {"head_dim": 24, "partial_rotary_factor": 0.5, "rope_theta": 100.0}
QWEN_MOE = TEXT | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
MIXTRAL = TEXT | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40, "rope_theta": 100.0}
QWEN3_VL_TEXT = {
    "head_dim": 24,
    "rope_theta": 100.0,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 3, 3]},
}
QWEN3_VL_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
QWEN3_VL_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
GATED_EXPERTS = QWEN_MOE | {"shared_expert_intermediate_size": 56}
DELTA_NETS = TEXT | {
    "num_hidden_layers": 3,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
}
QWEN3_5 = DELTA_NETS | {
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    | {"mrope_interleaved": True, "mrope_section": [2, 2, 2]},
}
QWEN3_VISION = QWEN3_VL_VISION | {"deepstack_visual_indexes": []}
LFM2 = TEXT | {"num_hidden_layers": 3, "rope_theta": 100.0, "norm_eps": 1e-3}
LATENT = TEXT | {
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 24,
    "rms_norm_eps": 0.05,  # which the norms of the latents must not take
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
}
LATENT_YARN = {"type": "yarn", "factor": 128.0, "original_max_position_embeddings": 16, "mscale": 1.0}
DEEPSEEK = LATENT | {"n_group": 4, "topk_group": 2, "rope_scaling": LATENT_YARN | {"mscale_all_dim": 0.7}}
MISTRAL4 = LATENT | {
    "model_type": "mistral4",
    "rope_parameters": LATENT_YARN | {"rope_theta": 1000.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}

CONFIGS = {
    # Such narrow experts get weights that are large enough to reach the activation's limits.
    "gpt_oss": MIXTRAL
    | {"intermediate_size": 8, "head_dim": 24, "sliding_window": 20, "swiglu_limit": 7.0}
    | {
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256, "truncate": False}
    },
    "deepseek_v3": DEEPSEEK,
    "kimi_k25": {
        "text_config": DEEPSEEK | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1},
        "vision_config": VISION | {"pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    },
    "glm4_moe_lite": LATENT | {"rope_theta": 100.0, "partial_rotary_factor": 1.0},
    "mistral4": MISTRAL4,
    "mixtral": MIXTRAL | {"sliding_window": 20},
    "minimax_m2": MIXTRAL | {"head_dim": 24, "rotary_dim": 12, "scoring_func": "sigmoid", "use_routing_bias": True},
    "granitemoe": GRANITE | MIXTRAL,
    "glm4_moe": GLM
    | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    | {"moe_intermediate_size": 24, "n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True},
    "laguna": QWEN_MOE
    | {"head_dim": 24, "num_attention_heads_per_layer": [4, 6], "layer_types": [FULL, SLIDING], "sliding_window": 20}
    | {"shared_expert_intermediate_size": 56, "moe_routed_scaling_factor": 2.5, "moe_router_logit_softcapping": 2.0}
    | {
        "gating": "per-head",
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0},
            FULL: {"rope_type": "yarn", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}
            | {"factor": 8.0, "original_max_position_embeddings": 256},
        },
    },
    "qwen3_vl_moe": {"text_config": QWEN_MOE | QWEN3_VL_TEXT, "vision_config": QWEN3_VL_VISION},
    "qwen2_moe": GATED_EXPERTS,
    "qwen3_moe": QWEN_MOE | {"head_dim": 24, "norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "ministral3": MINISTRAL3,
    "mistral3": {"text_config": MINISTRAL3 | {"tie_word_embeddings": True}, "vision_config": VISION | {"head_dim": 8}},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0, "hidden_act": "gelu"},
    "gemma3_text": GEMMA3,
    "gemma3": {
        "text_config": GEMMA3,
        "vision_config": VISION | {"image_size": 28, "patch_size": 7, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "gemma4_text": GEMMA4_LARGE,
    "gemma4": {
        "text_config": GEMMA4_SMALL,
        "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    },
    "gemma4_unified_text": GEMMA4_LARGE | {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL]},
    "gemma4_unified": {
        "text_config": GEMMA4_LARGE,
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16},
        "audio_config": {"audio_embed_dim": 8},
    },
    "phi3": TEXT | {"sliding_window": 20, "partial_rotary_factor": 0.75, "rope_theta": 100.0},
    "granite": GRANITE,
    "granitemoehybrid": GRANITE
    | {"layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3, "position_embedding_type": "nope"}
    | {"mamba_n_heads": 8, "mamba_d_state": 12, "mamba_chunk_size": 8, "intermediate_size": 40}
    | {"num_local_experts": 6, "num_experts_per_tok": 3, "shared_intermediate_size": 80},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": {"text_config": QWEN3_5, "vision_config": QWEN3_VISION},
    "qwen3_5_moe_text": GATED_EXPERTS | QWEN3_5,
    "qwen3_5_moe": {"text_config": GATED_EXPERTS | QWEN3_5, "vision_config": QWEN3_VISION},
    "qwen3_next": GATED_EXPERTS | DELTA_NETS | {"full_attention_interval": 2, "rope_theta": 100.0},
    "lfm2": LFM2 | {"full_attn_idxs": [1], "block_ff_dim": 130, "block_multiple_of": 16, "conv_bias": True},
    "lfm2_moe": LFM2 | QWEN_MOE | {"layer_types": ["conv", FULL], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "nemotron_h": TEXT
    | {"hybrid_override_pattern": "M-*EM", "num_hidden_layers": 5, "head_dim": 24, "time_step_limit": [0.8, 2.0]}
    | {"mamba_num_heads": 8, "mamba_head_dim": 12, "n_groups": 4, "ssm_state_size": 20, "chunk_size": 8}
    | {"n_routed_experts": 6, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5, "moe_latent_size": 32}
    | {"moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 56},
    "glm": GLM,
    "glm4": GLM,
    "smollm3": TEXT | {"no_rope_layers": [1, 0], "rope_theta": 100.0},
    "olmo2": TEXT,
    "olmo3": TEXT
    | {
        "sliding_window": 20,
        "layer_types": [SLIDING, FULL],
        "rope_theta": 500000,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256},
    },
    "muse_glimmer": {
        "text_config": TEXT
        | {"head_dim": 24, "sliding_window": 20, "output_multiplier": 0.9, "final_logit_softcapping": 4.0}
        | {"qk_scale_factor": 1.7, "post_norm_eps": 0.5},
        "vision_config": VISION | {"pos_emb_height": 2, "pos_emb_width": 2},
        "out_hidden_size": 64,
        "projector_hidden_size": 16,
    },
    "gpt_neox": TEXT | {"num_key_value_heads": None, "rotary_pct": 0.5, "rotary_emb_base": 100},
    "qwen3_vl": {"text_config": TEXT | QWEN3_VL_TEXT, "vision_config": QWEN3_VL_VISION},
}


def family_checkpoint(path, model_type, **changes) -> Path:
    """Every tensor is random, buffers such as Gemma 4's layer scalars included. `changes` are to the config."""
    from transformers import AutoConfig

    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    config = {"model_type": model_type} | CONFIGS[model_type] | changes
    write_json(path / "config.json", config)
    parsed = AutoConfig.from_pretrained(path)
    model, generator = auto_class(parsed).from_config(parsed), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):  # At first every head forgets within a token, which would hide a wrong state.
            tensor.copy_(torch.linspace(-5, 0, len(tensor)))
        # A vector stays near its first value, which is 0 for a bias or a (1 + w) norm and 1 for another norm.
        tensor.copy_(noise * 1.5 / tensor.shape[-1] ** 0.5 if tensor.dim() > 1 else tensor + 0.3 * noise)
    model.save_pretrained(path)
    write_json(path / "config.json", config)
    write_json(path / "generation_config.json", {"bos_token_id": 1, "eos_token_id": END_TOKEN_ID})
    write_tokenizer(path)
    return path
