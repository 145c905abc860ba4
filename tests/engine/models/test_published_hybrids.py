"""No published hybrid is run here, so at least their configs must be taken, and give models of the published sizes."""

import pytest

from baton_engine.loading.estimate import parameter_count
from baton_engine.models.families import FAMILIES
from baton_engine.models.sharding import Shard
from baton_engine.models.state_pool import page_bytes

# Each has the keys that differ from its family's defaults, and those of its published ones that Baton does not read.
QWEN3_5 = {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": [], "mamba_ssm_dtype": "float32"}
QWEN3_5 |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "num_attention_heads": 16}
QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
QWEN3_5["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
QWEN3_NEXT = {"hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 5120, "decoder_sparse_step": 1}
QWEN3_NEXT |= {"mlp_only_layers": [], "rope_scaling": None, "rope_theta": 10000000, "use_sliding_window": False}
LFM2 = {"hidden_size": 2048, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_ff_dim": 12288}
LFM2 |= {"block_mlp_init_scale": 1.0, "block_out_init_scale": 1.0, "block_use_swiglu": True, "use_pos_enc": True}
NEMOTRON = {"hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME", "hidden_size": 2688}
NEMOTRON |= {"mamba_num_heads": 64, "num_key_value_heads": 2, "n_routed_experts": 128, "num_experts_per_tok": 6}
NEMOTRON |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712, "routed_scaling_factor": 2.5}
NEMOTRON |= {"partial_rotary_factor": 1.0, "rope_theta": 10000, "rescale_prenorm_residual": True, "chunk_size": 128}
GRANITE = {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "num_hidden_layers": 40}
GRANITE |= {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": 100352}
GRANITE |= {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_chunk_size": 256}
GRANITE |= {"num_local_experts": 64, "num_experts_per_tok": 6, "intermediate_size": 512, "tie_word_embeddings": True}
GRANITE |= {"position_embedding_type": "nope", "normalization_function": "rmsnorm", "residual_multiplier": 0.22}

PUBLISHED = {  # (model_type, config, billions of parameters without a tower or prediction layers, MB in a state page)
    "Qwen3.5-9B": ("qwen3_5", {"text_config": QWEN3_5}, 8.95, 52.7),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe", {"text_config": QWEN3_5 | {"hidden_size": 2048}}, 34.7, 65.9),
    "Qwen3-Next-80B-A3B": ("qwen3_next", QWEN3_NEXT, 79.7, 79.0),
    "LFM2-1.2B": ("lfm2", LFM2, 1.17, 0.164),
    "Nemotron-3-Nano-30B-A3B": ("nemotron_h", NEMOTRON, 31.6, 49.9),
    "granite-4.0-h-tiny": ("granitemoehybrid", GRANITE, 6.94, 58.1),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_published_size(name):
    model_type, config, billions, megabytes = PUBLISHED[name]
    spec = FAMILIES[model_type].translate(config)
    assert parameter_count(spec) == pytest.approx(billions * 1e9, rel=0.003)
    assert page_bytes(spec, Shard()) == pytest.approx(megabytes * 1e6, rel=0.003)
