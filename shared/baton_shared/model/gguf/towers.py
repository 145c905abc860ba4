"""The configs of the vision towers that llama.cpp keeps in a second file, the mmproj. The engine's names for their
tensors are in loading/formats/gguf_towers.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isqrt
from typing import Any

from baton_shared.errors import StartupError
from baton_shared.model.gguf.checkpoint import GgufCheckpoint, Mmproj
from baton_shared.model.gguf.config import Config

# A file need not say how large a picture may be. These are the published checkpoints' least and most pixels.
QWEN2_PIXELS, QWEN3_PIXELS = (3136, 12_845_056), (65_536, 16_777_216)


def _layers(mmproj: Mmproj) -> Config:
    width = mmproj.get("embedding_length")
    return {
        "hidden_size": width,
        # Files state this wrongly for Qwen2-VL, and the first ones have the names of the two matrices swapped.
        "intermediate_size": next((size for size in mmproj.shape("v.blk.0.ffn_up.weight") if size != width), width),
        "num_hidden_layers": mmproj.get("block_count"),
        "num_attention_heads": mmproj.get("attention.head_count"),
        "patch_size": mmproj.get("patch_size"),
    }


def _siglip(mmproj: Mmproj) -> Config:
    eps = mmproj.get("attention.layer_norm_epsilon", 1e-6)
    return _layers(mmproj) | {"image_size": mmproj.get("image_size"), "layer_norm_eps": eps}


def _idefics3(mmproj: Mmproj) -> Config:
    side = mmproj.get("image_size")
    longest = mmproj.get("preproc_image_size", 4 * side)
    return {
        "vision_config": _siglip(mmproj),
        "scale_factor": mmproj.get("projector.scale_factor"),
        "image_processor": {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": side}},
    }


def _gemma3(mmproj: Mmproj) -> Config:
    tokens_a_side = mmproj.get("image_size") // mmproj.get("patch_size") // mmproj.get("projector.scale_factor", 4)
    return {"vision_config": _siglip(mmproj) | {"vision_use_head": False}, "mm_tokens_per_image": tokens_a_side**2}


def _gemma4(mmproj: Mmproj) -> Config:
    [head_size] = mmproj.shape("v.blk.0.attn_q_norm.weight")
    vision = {
        "head_dim": head_size,
        "num_key_value_heads": mmproj.shape("v.blk.0.attn_k.weight")[0] // head_size,
        "rms_norm_eps": mmproj.get("attention.layer_norm_epsilon", 1e-6),
        "pooling_kernel_size": mmproj.get("projector.scale_factor", 3),
        "position_embedding_size": mmproj.shape("v.position_embd.weight")[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in mmproj.tensors,
        "standardize": "v.std_bias" in mmproj.tensors,
    }
    return {"vision_config": _layers(mmproj) | vision}


def _gemma4_unified(mmproj: Mmproj) -> Config:
    width, inputs = mmproj.shape("v.patch_embd.weight")
    vision = {
        "mm_embed_dim": width,
        "output_proj_dims": mmproj.shape("mm.input_projection.weight")[1],
        "mm_posemb_size": mmproj.shape("v.position_embd.weight")[1],
        "patch_size": mmproj.get("patch_size"),
        "pooling_kernel_size": isqrt(inputs // 3) // mmproj.get("patch_size"),
    }
    return {"vision_config": vision}


def _pixtral(mmproj: Mmproj) -> Config:
    """In the terms of Mistral's params.json, which can also describe Pixtral 12B."""
    merged = mmproj.get("spatial_merge_size", 1)
    vision = {
        "image_size": mmproj.get("image_size"),
        "image_token_id": None,
        "hidden_act": "gelu" if mmproj.keys.get("clip.use_gelu") else "silu",
        "rope_theta": mmproj.keys.get("clip.rope.freq_base", 1e4),
        "spatial_merge_size": merged,
        "mm_projector_id": "patch_merge" if "mm.patch_merger.weight" in mmproj.tensors else "",
        "add_pre_mm_projector_layer_norm": "mm.input_norm.weight" in mmproj.tensors,
        "adapter_bias": "mm.1.bias" in mmproj.tensors,
    }
    return {"vision_config": _layers(mmproj) | vision, "spatial_merge_size": merged}


def _qwen(mmproj: Mmproj, pixels: tuple[int, int], **own: Any) -> Config:
    layers = _layers(mmproj)
    vision = {
        "depth": layers.pop("num_hidden_layers"),
        "num_heads": layers.pop("num_attention_heads"),
        "spatial_merge_size": mmproj.get("spatial_merge_size", 2),
        "out_hidden_size": mmproj.get("projection_dim"),
    }
    least, most = mmproj.get("image_min_pixels", pixels[0]), mmproj.get("image_max_pixels", pixels[1])
    return {"vision_config": layers | vision | own, "image_processor": {"min_pixels": least, "max_pixels": most}}


def _qwen2(mmproj: Mmproj) -> Config:
    width, inner = mmproj.get("embedding_length"), _layers(mmproj)["intermediate_size"]
    own = {"embed_dim": width, "mlp_ratio": inner // width, "hidden_size": mmproj.get("projection_dim")}
    return _qwen(mmproj, QWEN2_PIXELS, **own)


def _qwen2_5(mmproj: Mmproj) -> Config:
    period = mmproj.get("n_wa_pattern")
    without_windows = list(range(period - 1, min(mmproj.get("block_count"), len(mmproj.tensors)), period))
    return _qwen(
        mmproj, QWEN2_PIXELS, window_size=mmproj.get("window_size", 112), fullatt_block_indexes=without_windows
    )


def _qwen3(mmproj: Mmproj) -> Config:
    tapped = [layer for layer, is_tapped in enumerate(mmproj.get("is_deepstack_layers", [])) if is_tapped]
    positions = mmproj.shape("v.position_embd.weight")[0]
    return _qwen(mmproj, QWEN3_PIXELS, deepstack_visual_indexes=tapped, num_position_embeddings=positions)


@dataclass(frozen=True)
class Projector:
    translate: Callable[[Mmproj], Config]
    model_types: Mapping[str, str]  # of the whole model, by the architecture of its text part


# By `clip.projector_type`.
PROJECTORS = {
    "idefics3": Projector(_idefics3, {"llama": "idefics3"}),
    "gemma3": Projector(_gemma3, {"gemma3": "gemma3"}),
    "gemma4v": Projector(_gemma4, {"gemma4": "gemma4"}),
    "gemma4uv": Projector(_gemma4_unified, {"gemma4": "gemma4_unified"}),
    "pixtral": Projector(_pixtral, dict.fromkeys(("llama", "mistral3", "mistral4"), "mistral3")),
    "qwen2vl_merger": Projector(_qwen2, {"qwen2vl": "qwen2_vl"}),
    "qwen2.5vl_merger": Projector(_qwen2_5, {"qwen2vl": "qwen2_5_vl"}),
    "qwen3vl_merger": Projector(
        _qwen3, {"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
    ),
}


def misfit(checkpoint: GgufCheckpoint, mmproj: Mmproj) -> str:
    """Why Baton cannot serve the model with this tower, as a clause. It is empty if it can."""
    name, architecture = mmproj.path.name, checkpoint.architecture
    if mmproj.keys.get("general.architecture") != "clip":
        return f"{name} holds no tower"
    if mmproj.projector not in PROJECTORS:
        return f"{name} holds a tower of the type {mmproj.projector[:80]!r}, which Baton does not load from GGUF"
    if architecture not in PROJECTORS[mmproj.projector].model_types:
        return f"{name} holds a {mmproj.projector} tower, which does not belong to a {architecture[:80]} model"
    width, hidden_size = mmproj.get("projection_dim", 0), checkpoint.keys.get(f"{architecture}.embedding_length")
    if width != hidden_size:
        return f"{name} was made for a model of width {width!s:.20}, and this one's is {hidden_size!s:.20}"
    return ""


def with_tower(checkpoint: GgufCheckpoint, mmproj: Mmproj, text: Config) -> Config:
    """The config of the whole model. Its `image_processor` stands for a preprocessor_config.json."""
    projector = PROJECTORS[mmproj.projector]
    try:
        config = projector.translate(mmproj)
        normalisation = {key: mmproj.get(key) for key in ("image_mean", "image_std")}
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:  # A key may hold a value of any type.
        raise StartupError(
            f"{mmproj.path} cannot be loaded: its clip.* keys and its tensors describe no tower "
            f"({type(error).__name__}: {str(error)[:100]}). Convert it again, or pass --language-model-only."
        ) from None
    if sections := checkpoint.get(f"{checkpoint.architecture}.rope.dimension_sections", list[int], []):
        text = text | {"rope_parameters": text["rope_parameters"] | {"mrope_section": sections[:3]}}
    # No file states it. Of the published Gemma 4 models, those that read a picture from left to right have such inputs.
    if checkpoint.architecture == "gemma4" and not text["hidden_size_per_layer_input"]:
        text = text | {"use_bidirectional_attention": "vision"}
    if mmproj.keys.get("clip.has_audio_encoder"):
        config["audio_config"] = {}
    return config | {
        "model_type": projector.model_types[checkpoint.architecture],
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "image_processor": config.get("image_processor", {}) | normalisation,
    }
