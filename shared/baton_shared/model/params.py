"""Translates a Mistral-native params.json into the terms of a Hugging Face config.json."""

import logging
from pathlib import Path
from typing import Any

from baton_shared.errors import StartupError
from baton_shared.model.text import read_json

log = logging.getLogger(__name__)

REQUIRED = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
}
OPTIONAL = {
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "rope_theta": "rope_theta",
    "max_seq_len": "max_position_embeddings",
    "max_position_embeddings": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
    "activation": "hidden_act",
    "quantization": "quantization_config",
    "quantization_config": "quantization_config",
}
TOWERS = {"multimodal", "vision_encoder"}
YARN = {"alpha": "beta_slow", "beta": "beta_fast"}
# A merged fine-tune keeps its `lora` block.
HARMLESS = {"lora", "max_batch_size", "dropout", "model_parallel"}
USUAL = {"model_type": "transformer", "causal": True}
DEFAULTS = {"num_key_value_heads": None, "rope_theta": 10000.0, "max_position_embeddings": 128000}

AUDIO = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "max_source_positions": "max_source_positions",
}
IMPLIED_AUDIO = {"head_dim", "vocab_size", "audio_encoding_args"}  # by the tensors' shapes and by tekken.json


def complete_params(params: dict[str, Any], path: Path) -> dict[str, Any]:
    """Older files state no context length or no rotary base. A config.json beside them knows better than a default."""
    params = {key: value for key, value in params.items() if value is not None}
    missing = {"max_position_embeddings", "rope_theta"} - {OPTIONAL.get(key) for key in params}
    if missing:
        config = read_json(path.with_name("config.json")) or {}
        config = config.get("text_config") or config
        config = (config.get("rope_parameters") or {}) | config
        params |= {key: config[key] for key in missing if config.get(key) is not None}
    if "rope_theta" not in params:
        log.warning("%s has no rope_theta, so 10000 is assumed; Mistral's models since v0.2 need 1000000.", path)
    return params


def translate_params(params: dict[str, Any], where: str) -> dict[str, Any]:
    """Nearly every key of this format changes the maths, so one that is not known is refused."""
    params = {key: value for key, value in params.items() if value is not None}
    known = {*REQUIRED, *OPTIONAL, *HARMLESS, "sliding_window", "yarn", "llama_4_scaling", "moe", *TOWERS}
    if unknown := [key for key, value in params.items() if key not in known and value != USUAL.get(key, False)]:
        raise StartupError(
            f"{where} sets {', '.join(unknown)}, which Baton does not implement for this layout. "
            "If the model also comes in Hugging Face's layout, try that."
        )
    if missing := [key for key in REQUIRED if key not in params]:
        raise StartupError(f"{where} lacks {', '.join(missing)}.")
    config: dict[str, Any] = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], **DEFAULTS}
    config |= {theirs: params[key] for key, theirs in (REQUIRED | OPTIONAL).items() if key in params}
    config |= _windows(params.get("sliding_window"), params["n_layers"], where)
    if "yarn" in params:
        config["rope_scaling"] = _yarn(params["yarn"], where)
    if params.get("llama_4_scaling"):
        config |= _ministral3(params["llama_4_scaling"], config.get("rope_scaling", {}), where)
    if params.get("moe"):
        config |= _mixtral(params["moe"], where)
    if params.get("multimodal"):
        return _voxtral(params["multimodal"], where) | {"text_config": config}
    if params.get("vision_encoder"):  # Its keys keep their native names.
        return {"model_type": "mistral3", "vision_config": params["vision_encoder"], "text_config": config}
    return config


def _ministral3(scaling: Any, rope: dict[str, Any], where: str) -> dict[str, Any]:
    """A config.json keeps the scaling of queries in its rotary section, where it shares YaRN's original length."""
    length = "original_max_position_embeddings"
    if not isinstance(scaling, dict) or scaling.keys() != {"beta", length}:
        raise StartupError(f"{where}: llama_4_scaling must have beta and {length}, and nothing else.")
    if rope.get(length, scaling[length]) != scaling[length]:
        raise StartupError(f"{where}: llama_4_scaling and yarn differ in {length}, which Baton does not implement.")
    rope = rope | {length: scaling[length], "llama_4_scaling_beta": scaling["beta"]}
    return {"model_type": "ministral3", "architectures": ["Ministral3ForCausalLM"], "rope_scaling": rope}


def _mixtral(moe: Any, where: str) -> dict[str, Any]:
    if not isinstance(moe, dict) or moe.keys() != {"num_experts", "num_experts_per_tok"}:
        raise StartupError(f"{where} sets moe, which Baton implements only with num_experts and num_experts_per_tok.")
    experts = {"num_local_experts": moe["num_experts"], "num_experts_per_tok": moe["num_experts_per_tok"]}
    return {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], **experts}


def _voxtral(multimodal: Any, where: str) -> dict[str, Any]:
    try:
        whisper = multimodal["whisper_model_args"]
        encoder, joined = dict(whisper["encoder_args"]), whisper["downsample_args"]["downsample_factor"]
        audio = {"num_mel_bins": encoder["audio_encoding_args"]["num_mel_bins"]}
    except (KeyError, TypeError, ValueError):
        raise StartupError(f"{where} sets multimodal, which Baton implements only as Voxtral has it.") from None
    if unknown := [key for key, value in encoder.items() if value and key not in {*AUDIO, *IMPLIED_AUDIO}]:
        raise StartupError(f"{where} sets {', '.join(unknown)} for the audio encoder, which Baton does not implement.")
    audio |= {theirs: encoder[key] for key, theirs in AUDIO.items() if encoder.get(key) is not None}
    return {"model_type": "voxtral", "audio_config": audio, "downsample_factor": joined}


def _windows(window: Any, layers: Any, where: str) -> dict[str, Any]:
    if not isinstance(window, list):
        return {"sliding_window": window}
    sizes = [size for size in window if size is not None]
    if not window or not isinstance(layers, int) or layers % len(window) or any(size != sizes[0] for size in sizes):
        raise StartupError(f"{where}: sliding_window must repeat evenly over n_layers, with one size or null for each.")
    kinds = ["full_attention" if size is None else "sliding_attention" for size in window]
    return {"sliding_window": sizes[0] if sizes else None, "layer_types": kinds * (layers // len(window))}


def _yarn(yarn: Any, where: str) -> dict[str, Any]:
    if not isinstance(yarn, dict):
        raise StartupError(f"{where}: yarn must be an object.")
    scaling: dict[str, Any] = {YARN.get(key) or key: value for key, value in yarn.items()}
    scaling["rope_type"] = "yarn"
    if not scaling.pop("apply_scale", True):
        scaling["attention_factor"] = 1.0
    return scaling
