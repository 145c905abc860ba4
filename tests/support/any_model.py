"""Has transformers build a tiny random checkpoint of any of its causal model types."""

import re
from dataclasses import fields

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from tests.support.checkpoints import END_TOKEN_ID, VOCAB_SIZE, write_tokenizer

MAX_PARAMETERS = 20_000_000
# A key that a type has takes the value of the first pattern that matches it, unless its default is 0 or None.
SIZES = {
    r"^vocab_size|^(shape|pronunciation)_vocab_size$": VOCAB_SIZE,
    r"^(max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length)$": 256,
    r"^original_max_position_embeddings$": 256,
    r"^(hidden_size|d_model|n_embd|emb_dim|embed_dim|word_embed_proj_dim)$": 64,
    r"intermediate_size|ffn_dim$|ffn_hidden_size$|^dff$|embedding_size$|_embed_dim$|per_layer_input$": 48,
    r"^(num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|depth)$": 4,
    r"key_value_heads$": 2,
    r"attention_heads$|^(n_heads?|num_heads)$": 4,
    r"^qk_rope_head_dim$|^rotary_dim$": 8,
    r"^(v_head_dim|global_head_dim)$": 32,
    r"head_dim$|^kv_channels$|_lora_rank$": 16,
    r"^(num_experts_per_tok|moe_k|moe_topk|n_group|zero_expert_num)$": 2,
    r"^(topk_group|first_k_dense_replace|num_dense_layers|n_(in|out)put_layers)$": 1,
    r"^(num|n_routed|num_local|moe_num)_experts$": 8,
    r"^(sliding_window|window_size|local_attention|attention_chunk_size|floor_scale|index_topk)$": 20,
    r"^max_window_layers$": 2,
    r"^(pad|bos|sep|cls|decoder_start)_token_id$": 1,
    r"^eos_token_id$": END_TOKEN_ID,
}
# Keys whose default is None, though the model cannot do without them.
REQUIRED = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 8}
# What those rules get wrong for a type, or leave out of it though its published models have it.
EXCEPTIONS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 8, "mamba_d_state": 16},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2},
    "xmod": {"default_language": "en_XX"},
}


def tiny_keys(default):
    keys = {}
    for field in fields(default):
        size = next((size for pattern, size in SIZES.items() if re.search(pattern, field.name)), None)
        if isinstance(section := vars(default).get(field.name), PreTrainedConfig):
            keys[field.name] = tiny_keys(section) | ({"model_type": section.model_type} if section.model_type else {})
        elif size is not None and type(field.default) is int and field.default:
            keys[field.name] = size
        elif field.default is None and field.name in REQUIRED:
            keys[field.name] = REQUIRED[field.name]
        elif field.name == "is_decoder":
            keys[field.name] = True
    if "kv_lora_rank" in keys:  # Latent attention has a key for each head.
        keys["num_key_value_heads"] = keys["num_attention_heads"]
    return keys


def save_tiny_config(path, kind, **keys):
    config = CONFIG_MAPPING[kind](**tiny_keys(CONFIG_MAPPING[kind]()) | EXCEPTIONS.get(kind, {}) | keys)
    config.save_pretrained(path)
    return config


def save_weights(path, config):
    """Every tensor is disturbed, since norms of 1 and biases of 0 would hide faults."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config, attn_implementation="eager").num_parameters()
    assert size < MAX_PARAMETERS, f"its tiny config has {size} parameters"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.dim() > 1:
            tensor.copy_(torch.randn_like(tensor) * tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * 0.2)
    model.save_pretrained(path)
    config.save_pretrained(path)  # The model may have kept only the text part of it.


def any_checkpoint(path, kind, **keys):
    save_weights(path, save_tiny_config(path, kind, **keys))
    write_tokenizer(path)
    return path
