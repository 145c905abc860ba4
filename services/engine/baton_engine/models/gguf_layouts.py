"""What llama.cpp calls each weight, and how its converter has arranged the rows.

The configs of its architectures are in baton_shared/model/gguf/, and loading/formats/gguf_rewrites.py undoes the rest.
"""

from collections.abc import Collection
from dataclasses import replace

from baton_engine.models.layout import Layout

MLP = ("gate", "up", "down")
STATE_QKV, STATE_BY_HEAD = ("state_q", "state_k", "state_v"), ("state_beta", "state_step")

# A name that no architecture uses for another role belongs here.
NAMES = {
    "embed": "token_embd",
    "positions": "position_embd",
    "attention_norm": "blk.{}.attn_norm",
    "q": "blk.{}.attn_q",
    "k": "blk.{}.attn_k",
    "v": "blk.{}.attn_v",
    "q_norm": "blk.{}.attn_q_norm",
    "k_norm": "blk.{}.attn_k_norm",
    "output_gate": "blk.{}.attn_gate",
    "out": "blk.{}.attn_output",
    "attention_post_norm": "blk.{}.post_attention_norm",
    "mlp_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "mlp_post_norm": "blk.{}.post_ffw_norm",
    "layer_scalar": "blk.{}.layer_output_scale.weight",
    "per_layer_embed": "per_layer_token_embd",
    "per_layer_embed_projection": "per_layer_model_proj",
    "per_layer_embed_norm": "per_layer_proj_norm",
    "per_layer_gate": "blk.{}.inp_gate",
    "per_layer_out": "blk.{}.proj",
    "per_layer_post_norm": "blk.{}.post_norm",
    "final_norm": "output_norm",
    "head": "output",
    "token_types": "token_types",
    "embed_norm": "token_embd_norm",
    "pooler": "cls",
    "pooler_norm": "cls.norm",
    "classifier": "cls.output",
    "dense_2": "dense_2",
    "dense_3": "dense_3",
    "sinks": "blk.{}.attn_sinks.weight",
    # Experts
    "router": "blk.{}.ffn_gate_inp",
    "router_choice_bias": "blk.{}.exp_probs_b.bias",
    "router_norm": "blk.{}.ffn_gate_inp.scale",
    "router_expert_scales": "blk.{}.ffn_gate_inp.expert_scales",
    **{f"experts_{role}": f"blk.{{}}.ffn_{role}_exps" for role in MLP},
    **{f"shared_{role}": f"blk.{{}}.ffn_{role}_shexp" for role in MLP},
    "shared_sigmoid_gate": "blk.{}.ffn_gate_inp_shexp",
    "latent_in": "blk.{}.ffn_latent_down",
    "latent_out": "blk.{}.ffn_latent_up",
    "routed_norm": "blk.{}.pre_ffw_norm_2",
    "dense_post_norm": "blk.{}.post_ffw_norm_1",
    "routed_post_norm": "blk.{}.post_ffw_norm_2",
    # Latent attention
    "q_down": "blk.{}.attn_q_a",
    "q_latent_norm": "blk.{}.attn_q_a_norm",
    "q_up": "blk.{}.attn_q_b",
    "kv_down": "blk.{}.attn_kv_a_mqa",
    "kv_latent_norm": "blk.{}.attn_kv_a_norm",
    "kv_up": "blk.{}.attn_kv_b",
    # Recurrent layers, with Mamba2's projections
    "recurrent_norm": "blk.{}.attn_norm",
    **dict.fromkeys((*STATE_QKV, "state_gate", "state_step"), "blk.{}.ssm_in"),
    "state_out": "blk.{}.ssm_out",
    "state_norm": "blk.{}.ssm_norm",
    "conv": "blk.{}.ssm_conv1d",
    "log_decay": "blk.{}.ssm_a",
    "step_bias": "blk.{}.ssm_dt.bias",
    "skip": "blk.{}.ssm_d",
}
# The tensors that have gone into the config, and the towers that Ollama puts in the same file.
ANY_TOWER = r"^(v|a|mm)\."
# Of an mmproj file: an audio tower, and llama.cpp's copy of one row of the embedding table.
UNUSED_IN_MMPROJ = r"^(a|mm\.a)\.|^v\.token_embd\.img_break"
UNUSED = rf"^(rope_freqs|rope_factors_long|rope_factors_short)\.weight$|{ANY_TOWER}"

PLAIN = Layout("GGUF", NAMES, unused=UNUSED)
PAIRED = replace(PLAIN, paired_rotary=True)
GLM = PAIRED.with_names(gate=NAMES["up"])
# These have Hugging Face's name for the norm before the MLP.
TWO_NORMS = PLAIN.with_names(mlp_norm=NAMES["attention_post_norm"])
NEMOTRON = PLAIN.with_names(mlp_norm=NAMES["attention_norm"])
DELTA_NETS = replace(TWO_NORMS, stacked_by_head=("q", "output_gate")).with_names(
    output_gate=NAMES["q"],
    **dict.fromkeys(STATE_QKV, "blk.{}.attn_qkv"),
    state_gate="blk.{}.attn_gate",
    state_beta="blk.{}.ssm_beta",
    state_step="blk.{}.ssm_alpha",
)
LFM2 = PLAIN.with_names(
    **dict.fromkeys(("state_input_gate", "state_gate", "state_v"), "blk.{}.shortconv.in_proj"),
    conv="blk.{}.shortconv.conv",
    state_out="blk.{}.shortconv.out_proj",
    final_norm="token_embd_norm",
)
BERT = PLAIN.with_names(attention_post_norm="blk.{}.attn_output_norm", mlp_post_norm="blk.{}.layer_output_norm")

# By `general.architecture`. One that is not listed is `PLAIN`.
LAYOUTS = {
    "llama": PAIRED,
    "mistral3": PAIRED,
    "granite": PAIRED,
    "granitemoe": PAIRED,
    "granitehybrid": PAIRED,
    "smollm3": PAIRED,
    "glm4moe": TWO_NORMS,
    "gpt-oss": TWO_NORMS,
    "qwen35": DELTA_NETS,
    "qwen35moe": DELTA_NETS,
    "qwen3next": DELTA_NETS,
    "nemotron_h": NEMOTRON,
    "nemotron_h_moe": NEMOTRON,
    "lfm2": LFM2,
    "lfm2moe": LFM2,
    "chatglm": GLM,
    "glm4": GLM,
    "bert": BERT,
    "nomic-bert": BERT,
    "modern-bert": PLAIN.with_names(gate=NAMES["up"]),
    "phi3": PLAIN.with_names(gate=NAMES["up"]),
    # The layers that read another's KV may have these too.
    "gemma4": replace(PLAIN, unused=UNUSED + r"|\.attn_(k|v|k_norm)\."),
    # The converter makes these up, to hold a number of the config.
    "muse-glimmer": replace(PAIRED, unused=UNUSED + r"|\.attn_[qk]_norm\."),
}

# The converter's versions and flags join projections in several ways. Each is a tensor's name, the roles that it
# holds, and whether it holds them head by head.
JOINED = [
    ("ffn_gate_up_exps", ("experts_gate", "experts_up"), False),
    ("attn_qkv_gate", (*STATE_QKV, "state_gate"), False),
    ("ssm_beta_alpha", STATE_BY_HEAD, False),
    ("ssm_ba", STATE_BY_HEAD, True),
]


def gguf_layout(architecture: str, tensors: Collection[str]) -> Layout:
    layout, kinds = LAYOUTS.get(architecture, PLAIN), {name.split(".", 2)[-1] for name in tensors}
    joined = list(JOINED)
    if "attn_q.weight" not in kinds:
        joined.append(("attn_qkv", ("q", "k", "v"), False))
    if architecture == "qwen3next":  # its first files
        joined.append(("ssm_in", (*STATE_QKV, "state_gate"), True))
    for kind, roles, by_head in joined:
        if f"{kind}.weight" in kinds:
            layout = layout.with_names(**dict.fromkeys(roles, f"blk.{{}}.{kind}"))
            if by_head:
                layout = replace(layout, stacked_by_head=(*layout.stacked_by_head, *roles))
    if "ffn_up.0.weight" in kinds:  # Mixtral's first files have a tensor for each expert.
        return layout.with_names(**{f"experts_{role}": f"blk.{{}}.ffn_{role}.{{expert}}" for role in MLP})
    return layout


def with_mmproj(layout: Layout) -> Layout:
    """The vision tower's tensors must then be accounted for. The converter pairs the rows that Pixtral rotates."""
    return replace(layout, unused=str(layout.unused).replace(ANY_TOWER, UNUSED_IN_MMPROJ), paired_tower=True)
