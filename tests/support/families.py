"""The configurations that every back end must get right, and an independent reference for each."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.support import family_checkpoints
from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.family_checkpoints import TEXT, family_checkpoint
from tests.support.models import logits_of, transformers_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 24}

# Each is a family, and what it changes in that family's tiny config.
TRANSFORMERS_CASES = {
    "llama": ("llama", {}),
    "llama-tied-biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-odd-sizes": (
        "llama",
        {
            "hidden_size": 51,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 10,
            "intermediate_size": 37,
        },
    ),
    "rotary-linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "rotary-llama3": ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "rotary-yarn": ("qwen2", {"rope_scaling": YARN}),
    "rotary-yarn-tuned": (
        "llama",
        {
            "rope_parameters": YARN
            | {
                "rope_theta": 300.0,
                "beta_fast": 16,
                "beta_slow": 2,
                "truncate": False,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
            }
        },
    ),
    "mistral": ("mistral", {}),
    "ministral": (
        "mistral",
        {"model_type": "ministral", "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2": ("qwen2", {"sliding_window": 8, "max_window_layers": 0}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled-by-layer": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80, "activation_function": "relu"},
    ),
    "mpt": ("mpt", {}),
    "mpt-clipped": ("mpt", {"attn_config": {"alibi": True, "clip_qkv": 1.5, "softmax_scale": 0.2}}),
    **{model_type: (model_type, {}) for model_type in family_checkpoints.CONFIGS},
    "mistral-small": (
        "mistral3",
        {"text_config": TEXT | {"model_type": "mistral", "sliding_window": None}, "tie_word_embeddings": False},
    ),
    "granite4-dense": (
        "granitemoehybrid",
        {"layer_types": ["attention"] * 3, "position_embedding_type": "rope", "num_local_experts": 0},
    ),
    "granite4-h-without-experts": ("granitemoehybrid", {"num_local_experts": 0, "mamba_proj_bias": True}),
    "nemotron-h-without-latents": ("nemotron_h", {"moe_latent_size": None, "time_step_limit": [0.0, math.inf]}),
    "gpt-oss-square": ("gpt_oss", {"intermediate_size": 64}),
    "deepseek-plain-queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "rope_scaling": None},
    ),
    "glm-flash-late-mlp": ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
    "mistral-small-4": ("mistral3", {"text_config": family_checkpoints.MISTRAL4, "tie_word_embeddings": False}),
    "smollm3-window": (
        "smollm3",
        {"no_rope_layers": None, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8},
    ),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS),
    "laguna-gated-by-element": ("laguna", {"gating": "per-element", "mlp_layer_types": ["sparse", "dense"]}),
    "gpt-neox-sequential": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
}
# transformers ignores these options.
MPT_CASES = {
    "mpt-storywriter": ("mpt", {"n_heads": 4, "attn_config": {"alibi": True, "alibi_bias_max": 16, "clip_qkv": 2}}),
    "mpt-grouped-normed": (
        "mpt",
        {
            "no_bias": False,
            "expansion_ratio": 2,
            "logit_scale": 0.7,
            "attn_config": {
                "alibi": True,
                "qk_ln": True,
                "clip_qkv": 2,
                "attn_type": "grouped_query_attention",
                "kv_n_heads": 2,
            },
        },
    ),
    "mpt-learned-positions": (
        "mpt",
        {"logit_scale": "inv_sqrt_d_model", "attn_config": {"alibi": False, "attn_type": "multiquery_attention"}},
    ),
}
CASES = TRANSFORMERS_CASES | MPT_CASES
# A case for each `model_type`, and one for Gemma 4's experts. Every promise that Llama keeps is tested on all of these.
FAMILY_CASES = [case for case, (family, _) in CASES.items() if case in (family, "gemma4-experts")]
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe", "granitemoe", "gemma4-experts", "glm4_moe"]
MIXTURES += ["minimax_m2", "laguna"]
# The published weights that are compared with transformers, by `model_type`.
REAL_MODELS = {
    "llama": SMOL,
    "gpt2": "openai-community/gpt2",
    "gpt_neox": "EleutherAI/pythia-70m",
    "olmo2": "allenai/OLMo-2-0425-1B-Instruct",
    "granitemoe": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "idefics3": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "whisper": "openai/whisper-tiny",
}


def case_params(cases, quick):
    """Parameters for pytest, of which only the `quick` ones are in `make test`."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.full) for case in cases]


def write_checkpoint(path, family, config):
    return (family_checkpoint if family in family_checkpoints.CONFIGS else tiny_checkpoint)(path, family, **config)


def write_case(path, case, **changes):
    family, config = CASES[case]
    return write_checkpoint(path, family, config | changes)


def build_case(path, case, ids):
    """Write the checkpoint, and return the logits that it should give."""
    write_case(path, case)
    return mpt_logits(path, ids) if case in MPT_CASES else logits_of(transformers_model(path), ids)


def mpt_logits(path, ids):
    """MPT in plain torch, with no cache."""
    config, count = json.loads((path / "config.json").read_text()), len(ids)
    tensors = {name.removeprefix("transformer."): each for name, each in load_file(path / "model.safetensors").items()}
    options, hidden, heads = config["attn_config"], config["d_model"], config["n_heads"]

    def linear(x, name):
        return functional.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    x = tensors["wte.weight"][ids]
    offsets = torch.arange(count) - torch.arange(count)[:, None]
    bias = torch.zeros(heads, count, count).masked_fill(offsets > 0, -math.inf)
    if options["alibi"]:
        exponents = {4: [2, 4, 6, 8], 6: [2, 4, 6, 8, 1, 3]}[heads]
        bias += 2 ** (torch.tensor(exponents) * -options.get("alibi_bias_max", 8) / 8)[:, None, None] * offsets
    else:
        x = x + tensors["wpe.weight"][:count]
    for block in (f"blocks.{index}" for index in range(config["n_layers"])):
        limit = options.get("clip_qkv", math.inf)
        qkv = linear(norm(x, f"{block}.norm_1"), f"{block}.attn.Wqkv").clamp(-limit, limit)
        q, (k, v) = qkv[:, :hidden], qkv[:, hidden:].chunk(2, dim=1)
        if options.get("qk_ln"):
            q, k = norm(q, f"{block}.attn.q_ln"), norm(k, f"{block}.attn.k_ln")
        q, k, v = (each.view(1, count, -1, hidden // heads).transpose(1, 2) for each in (q, k, v))
        attended = functional.scaled_dot_product_attention(q, k, v, bias[None], enable_gqa=True)
        x = x + linear(attended[0].transpose(0, 1).flatten(1), f"{block}.attn.out_proj")
        up = linear(norm(x, f"{block}.norm_2"), f"{block}.ffn.up_proj")
        x = x + linear(functional.gelu(up), f"{block}.ffn.down_proj")
    scale = config.get("logit_scale", 1)
    return linear(norm(x, "norm_f"), "wte") * (hidden**-0.5 if scale == "inv_sqrt_d_model" else scale)
