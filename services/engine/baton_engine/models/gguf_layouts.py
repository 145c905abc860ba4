"""What llama.cpp calls each weight, and how its converter has arranged the rows.

The configs of its architectures are in baton_shared/model/gguf/architectures.py.
"""

from collections.abc import Collection
from dataclasses import replace

from baton_engine.models.layout import Layout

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
}
# The tensors that have gone into the config, and the towers that Ollama puts in the same file.
UNUSED = r"^(rope_freqs|rope_factors_long|rope_factors_short)\.weight$|^(v|a|mm)\."

PLAIN = Layout("GGUF", NAMES, unused=UNUSED)
PAIRED = replace(PLAIN, paired_rotary=True)
GLM = PAIRED.with_names(gate=NAMES["up"])

# By `general.architecture`. One that is not listed is `PLAIN`.
LAYOUTS = {
    "llama": PAIRED,
    "mistral3": PAIRED,
    "granite": PAIRED,
    "smollm3": PAIRED,
    "chatglm": GLM,
    "glm4": GLM,
    "phi3": PLAIN.with_names(gate=NAMES["up"]),
    # The layers that read another's KV may have these too.
    "gemma4": replace(PLAIN, unused=UNUSED + r"|\.attn_(k|v|k_norm)\."),
    # The converter makes these up, to hold a number of the config.
    "muse-glimmer": replace(PAIRED, unused=UNUSED + r"|\.attn_[qk]_norm\."),
}


def gguf_layout(architecture: str, tensors: Collection[str]) -> Layout:
    """The converter leaves q, k and v in one tensor if it finds them so, and it can be asked to join them."""
    layout, kinds = LAYOUTS.get(architecture, PLAIN), {name.split(".", 2)[-1] for name in tensors}
    if "attn_qkv.weight" in kinds and "attn_q.weight" not in kinds:
        return layout.with_names(**dict.fromkeys("qkv", "blk.{}.attn_qkv"))
    return layout
