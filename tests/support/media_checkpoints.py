"""Builds tiny random vision and audio checkpoints with transformers, each with all that a whole server reads.

The decoders have 8 query heads, and every width is a multiple of 8, so they can be split over up to 8 ranks.
"""

import json
import re
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer
from transformers.models.whisper.modeling_whisper import sinusoids

from tests.support.checkpoints import END_TOKEN_ID, VOCAB_SIZE, write_json, write_tokenizer
from tests.support.processor_folders import TEKKEN_IDS, write_audio_tekken, write_picture_files, write_picture_tekken
from tests.support.rewrites import native_tensors, save_tensors, tensors_of

CLASSES = {
    "idefics3": "Idefics3ForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "mllama": "MllamaForConditionalGeneration",
    "voxtral": "VoxtralForConditionalGeneration",
}
MEDIA_FAMILIES = list(CLASSES)
AUDIO_FAMILIES = ["whisper", "voxtral"]

TOKENS = {"bos_token_id": 1, "eos_token_id": END_TOKEN_ID, "pad_token_id": 0}
TEXT = TOKENS | {
    "vocab_size": VOCAB_SIZE + 8,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SLIDING, FULL = "sliding_attention", "full_attention"
WHISPER_TOKENS = "endoftext startoftranscript en translate transcribe startofprev nospeech notimestamps"
FRAMES_PER_SECOND = 50  # of an audio tower's output


def tiny_media_checkpoint(
    path, family, *, seed=0, window_seconds=30.0, dtype=torch.float32, vision=None, **text
) -> Path:
    """`text` and `vision` add to or replace those keys. `window_seconds` is a multiple of 0.08, and only for audio."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    if family in AUDIO_FAMILIES:
        keys = {"whisper": _whisper, "voxtral": _voxtral}[family](path, window_seconds)
    else:
        configs = {"idefics3": _idefics3, "mllama": _mllama, "mistral3": _mistral3, "gemma3": _gemma3}
        configs |= {"gemma4": _gemma4, "gemma4_unified": _gemma4}
        keys = configs.get(family, _qwen)(write_picture_files(path, family), family)
    keys.get("text_config", keys).update(text)
    keys.get("vision_config", {}).update(vision or {})
    kind = getattr(transformers, CLASSES[family])
    model, generator = kind(kind.config_class(**keys)), torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data = _random(name, parameter.shape, generator)
    for name, buffer in model.named_buffers():
        if name in model.state_dict():
            buffer.copy_(_random(name, buffer.shape, generator))
    model.to(dtype).save_pretrained(path)
    return path


def _random(name, shape, generator):
    """Every layer then changes the hidden state by about its own size, and no gate is shut."""
    if "audio_tower.embed_positions" in name:
        return sinusoids(*shape)  # which the native layout takes for granted
    if name.endswith("A_log"):
        return torch.linspace(-5, 0, shape[0])  # so that some heads remember a picture to the end
    noise = torch.randn(shape, generator=generator)
    if name.endswith(("put_min", "put_max")):  # Gemma 4 clips the inputs and outputs of its tower's projections.
        return (noise * 0.2 + 1.5) * (-1 if name.endswith("min") else 1)
    if len(shape) > 1:
        return noise * 1.2 / shape[1:].numel() ** 0.5
    return noise * 0.2 + (0 if name.endswith(".bias") else 1)


def _idefics3(ids, family):
    return {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"image_size": 32, "patch_size": 4},
        "image_token_id": ids["<image>"],
    }


def _qwen(ids, family):
    widths = {"embed_dim": 32, "hidden_size": TEXT["hidden_size"]}
    if family == "qwen2_5_vl":
        widths = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": TEXT["hidden_size"]}
        widths |= {"window_size": 56, "fullatt_block_indexes": [1]}
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {"rope_parameters": rotary}
    if family == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    if family.startswith("qwen3_vl"):
        widths = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": TEXT["hidden_size"], "depth": 3}
        widths |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        rotary |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
        text |= {"head_dim": 16, "num_hidden_layers": 4}
    if family == "qwen3_5":
        widths = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": TEXT["hidden_size"]}
        widths |= {"num_position_embeddings": 16}
        rotary |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
        text |= {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
    return {
        "text_config": TEXT | text,
        "vision_config": {"depth": 2, "num_heads": 2} | widths,
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
    }


def _gemma3(ids, family):
    """A picture has 25 tokens, which is more than the window."""
    text = {"head_dim": 16, "sliding_window": 20, "query_pre_attn_scalar": 64, "layer_types": [SLIDING, FULL]}
    return {
        "text_config": TEXT | text,
        "vision_config": VISION | {"image_size": 40, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 25,
        "image_token_index": ids["<image_soft_token>"],
    }


def _gemma4(ids, family):
    """It has what the small models have and what the large ones have, and an audio tower that Baton leaves out."""
    text = TEXT | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20, "use_bidirectional_attention": "vision"}
    text |= {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL], "final_logit_softcapping": 8.0}
    if family == "gemma4":
        text |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": TEXT["vocab_size"]}
        vision = VISION | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 256}
        vision |= {"use_clipped_linears": True, "standardize": True}
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    else:
        vision, audio = {"mm_embed_dim": 32, "mm_posemb_size": 80, "output_proj_dims": 32}, {"audio_embed_dim": 8}
    towers = {"vision_config": vision | {"patch_size": 2}, "audio_config": audio}
    return {"text_config": text, "image_token_id": ids["<|image|>"], **towers}


def _mistral3(ids, family):
    return {
        "text_config": TEXT | {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
        "vision_config": VISION | {"image_size": 96, "patch_size": 8, "hidden_act": "silu"},
        "image_token_index": ids["[IMG]"],
        "tie_word_embeddings": False,
    }


def _mllama(ids, family):
    vision = {"hidden_size": 32, "intermediate_size": 48, "attention_heads": 2, "image_size": 28, "patch_size": 7}
    vision |= {"num_hidden_layers": 3, "num_global_layers": 1, "intermediate_layers_indices": [0, 2]}
    return {
        "text_config": TEXT | {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 5, "cross_attention_layers": [1, 3]},
        "vision_config": vision | {"vision_output_dim": 96},
        "image_token_index": ids["<|image|>"],
    }


def _voxtral(path, window_seconds):
    write_audio_tekken(path, window_seconds=window_seconds)
    audio = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    return {
        "text_config": TEXT | {"model_type": "llama", "vocab_size": VOCAB_SIZE, "head_dim": 24, "rope_theta": 1e4},
        "audio_config": audio | {"max_source_positions": round(window_seconds * FRAMES_PER_SECOND)},
        "audio_token_id": TEKKEN_IDS["[AUDIO]"],
    }


def _whisper(path, window_seconds):
    """Its special tokens follow the words, and the times follow those."""
    write_tokenizer(path)
    frames, file = round(window_seconds * FRAMES_PER_SECOND), path / "tokenizer.json"
    tokenizer = Tokenizer.from_str(file.read_text().replace("<|endoftext|>", "<|unused|>"))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in WHISPER_TOKENS.split()])
    tokenizer.add_tokens([f"<|{index / FRAMES_PER_SECOND:.2f}|>" for index in range(frames + 8 - frames % 8)])
    tokenizer.save(str(file))
    write_json(path / "tokenizer_config.json", {"eos_token": "<|endoftext|>"})
    halves = {"layers": 2, "attention_heads": 8, "ffn_dim": 96}
    return {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()} | {
        "d_model": 128,
        "vocab_size": tokenizer.get_vocab_size(),
        "max_source_positions": frames,
        "decoder_start_token_id": VOCAB_SIZE + 1,
        "begin_suppress_tokens": None,
        **dict.fromkeys(TOKENS, VOCAB_SIZE),
    }


NATIVE_AUDIO_NAMES = {
    r"audio_tower\.conv1": "whisper_encoder.conv_layers.0",
    r"audio_tower\.conv2": "whisper_encoder.conv_layers.1",
    r"audio_tower\.layer_norm": "whisper_encoder.transformer.norm",
    r"audio_tower": "whisper_encoder.transformer",
    r"self_attn\.([qkvo])(ut)?_proj": r"attention.w\1",
    r"self_attn_layer_norm": "attention_norm",
    r"final_layer_norm": "ffn_norm",
    r"fc(\d)": r"feed_forward.w\1",
    r"multi_modal_projector\.linear_1": "audio_language_projection.0",
    r"multi_modal_projector\.linear_2": "audio_language_projection.2",
    r"weight_scale": "qscale_weight",
    r"input_scale": "qscale_act",
}


def make_native_voxtral(path, **params):
    """Rewrite a tiny Voxtral as Mistral publishes it, and leave nothing of Hugging Face's layout."""
    config, tensors = json.loads((path / "config.json").read_text()), tensors_of(path)
    text, audio = config["text_config"], config["audio_config"]
    own = {name: tensors.pop(name) for name in list(tensors) if name.startswith("language_model.")}
    native = native_tensors({name.removeprefix("language_model."): it for name, it in own.items()}, text["head_dim"])
    tensors["tok_embeddings.weight"] = native.pop("tok_embeddings.weight")
    del tensors["audio_tower.embed_positions.weight"]
    for name, tensor in tensors.items():
        for pattern, spelling in NATIVE_AUDIO_NAMES.items():
            name = re.sub(pattern, spelling, name)
        native[f"mm_whisper_embeddings.{name}"] = tensor
    save_tensors(path, native, "consolidated.safetensors")

    mel = {"sampling_rate": 16000, "num_mel_bins": audio["num_mel_bins"], "hop_length": 160, "window_size": 400}
    encoder = _native_sizes(audio) | {"max_source_positions": audio["max_source_positions"], "audio_encoding_args": mel}
    whisper = {"encoder_args": encoder, "downsample_args": {"downsample_factor": 4}}
    translated = _native_text(text) | {"multimodal": {"whisper_model_args": whisper}}
    write_json(path / "params.json", translated | params)
    for file in ("model.safetensors", "config.json", "generation_config.json"):
        (path / file).unlink()
    return path


NATIVE_VISION = VISION | {
    "image_size": 96,
    "max_image_size": 96,
    "patch_size": 8,
    "num_channels": 3,
    "rope_theta": 1e4,
    "spatial_merge_size": 2,
    "mm_projector_id": "patch_merge",
    "add_pre_mm_projector_layer_norm": True,
    "adapter_bias": False,
    "image_token_id": 10,
    "image_break_token_id": 12,
    "image_end_token_id": 13,
}
NATIVE_VISION_NAMES = {
    r"vision_tower": "vision_encoder",
    r"\.([qkvo])_proj": r".w\1",
    r"gate_proj": "w1",
    r"down_proj": "w2",
    r"up_proj": "w3",
    r"multi_modal_projector\.linear_1": "vision_language_adapter.w_in",
    r"multi_modal_projector\.linear_2": "vision_language_adapter.w_out",
    r"multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"multi_modal_projector\.": "",
}


def make_native_mistral3(path):
    """Rewrite a tiny Mistral 3 as Mistral publishes it, and leave nothing of Hugging Face's layout."""
    config, tensors = json.loads((path / "config.json").read_text()), tensors_of(path)
    text, vision = config["text_config"], config["vision_config"]
    own = {name: tensors.pop(name) for name in list(tensors) if name.startswith("language_model.")}
    native = native_tensors({name.removeprefix("language_model."): it for name, it in own.items()}, text["head_dim"])
    for name, tensor in tensors.items():
        if re.search("[qk]_proj", name):  # The two halves of each head are interleaved.
            tensor = tensor.unflatten(0, (vision["num_attention_heads"], 2, -1)).transpose(1, 2).flatten(0, 2)
        for pattern, spelling in NATIVE_VISION_NAMES.items():
            name = re.sub(pattern, spelling, name)
        native[name] = tensor
    for file in list(path.iterdir()):
        file.unlink()
    save_tensors(path, native, "consolidated.safetensors")
    write_picture_tekken(path)
    write_json(path / "params.json", _native_text(text) | {"vision_encoder": NATIVE_VISION})
    return path


def _native_text(text):
    return _native_sizes(text) | {
        "n_kv_heads": text["num_key_value_heads"],
        "norm_eps": text["rms_norm_eps"],
        "rope_theta": text["rope_parameters"]["rope_theta"],
        "max_position_embeddings": text["max_position_embeddings"],
    }


def _native_sizes(config):
    return {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "hidden_dim": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
    }
