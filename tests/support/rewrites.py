"""Rewrites a Hugging Face checkpoint as other tools would have saved it. Nothing here comes from the loader."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_json

NATIVE_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "weight_scale": "qscale_weight",
    "input_scale": "qscale_act",
}
PROJECTION = re.compile(r".*(_proj|_proj_with_mqa|\.w[123])\.weight")


def copy_of(source, path):
    return Path(shutil.copytree(source, path))


def tensors_of(path, file="model.safetensors"):
    return {name: tensor.clone() for name, tensor in load_file(path / file).items()}


def save_tensors(path, tensors, file="model.safetensors"):
    (path / file).unlink(missing_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path / file, metadata={"format": "pt"})


def edit_tensors(path, changes, file="model.safetensors"):
    """None removes a tensor."""
    tensors = tensors_of(path, file) | changes
    save_tensors(path, {name: tensor for name, tensor in tensors.items() if tensor is not None}, file)


def edit_json(file, **changes):
    write_json(file, json.loads(file.read_text()) | changes)


def shard(path, count=3, torch_files=False):
    tensors, weight_map = list(tensors_of(path).items()), {}
    (path / "model.safetensors").unlink()
    stem, suffix = ("pytorch_model", "bin") if torch_files else ("model", "safetensors")
    for index in range(count):
        file, own = f"{stem}-{index + 1:05}-of-{count:05}.{suffix}", dict(tensors[index::count])
        (torch.save if torch_files else save_file)(own, path / file)
        weight_map |= dict.fromkeys(own, file)
    write_json(path / f"{stem}.{suffix}.index.json", {"weight_map": weight_map})


def native_tensors(tensors, head_size):
    """Native names, and each head of q and k with its two halves interleaved."""
    native = {}
    for name, tensor in tensors.items():
        if re.search(r"[qk]_proj\.(weight|bias|weight_scale|lora_B\.weight)$", name) and tensor.numel() > 1:
            heads, tensor = tensor.unflatten(0, (-1, head_size)), torch.empty_like(tensor)
            tensor[0::2] = heads[:, : head_size // 2].flatten(0, 1)
            tensor[1::2] = heads[:, head_size // 2 :].flatten(0, 1)
        for old, new in NATIVE_NAMES.items():
            name = name.replace(old, new)
        native[name] = tensor
    return native


def make_native(path, keep_original=False, **params):
    config = json.loads((path / "config.json").read_text())
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    save_tensors(path, native_tensors(tensors_of(path), head_size), "consolidated.safetensors")
    translated = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "head_dim": head_size,
        "hidden_dim": config["intermediate_size"],
        "norm_eps": config["rms_norm_eps"],
        "vocab_size": config["vocab_size"],
        "rope_theta": config["rope_theta"],
        "sliding_window": config.get("sliding_window"),
        "tied_embeddings": config["tie_word_embeddings"],
        "max_seq_len": config["max_position_embeddings"],
    }
    write_json(path / "params.json", translated | params)
    for file in () if keep_original else ("model.safetensors", "config.json", "generation_config.json"):
        (path / file).unlink()
    return path


def make_fp8(path, block=(1, None), scale_name="weight_scale", static=False, keep=()):
    """Give the projections a scale for each `block`, where None spans the tensor. Returns the real weights."""
    tensors, real, generator = tensors_of(path), {}, torch.Generator().manual_seed(0)
    for name, tensor in list(tensors.items()):
        real[name] = tensor.float()
        if not PROJECTION.fullmatch(name) or any(part in name for part in keep):
            continue
        rows, columns = (size or whole for size, whole in zip(block, tensor.shape, strict=True))
        largest = torch.nn.functional.max_pool2d(real[name].abs()[None], (rows, columns), ceil_mode=True)[0]
        # Neighbouring scales differ widely, so that one in the wrong place shows.
        scales = largest / 448 * (1 + 3 * torch.rand(largest.shape, generator=generator))
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: tensor.shape[0], : tensor.shape[1]]
        tensors[name] = (real[name] / spread).to(torch.float8_e4m3fn)
        real[name] = tensors[name].float() * spread
        tensors[name.replace("weight", scale_name)] = scales.view(()) if block == (None, None) else scales
        if static:
            tensors[name.replace("weight", "input_scale")] = torch.tensor([0.03])
    save_tensors(path, tensors)
    return real


def compressed_tensors(**weights):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel", "dynamic": False} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
    }
