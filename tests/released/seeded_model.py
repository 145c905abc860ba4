"""Rebuilds the model and the adapter that the releases' stored files refer to.

Those files hold digests of these bytes, so nothing here may change. That is why it shares no code with the other tiny
checkpoints, and draws from Python's generator, which is the same on every machine.
"""

import json
import math
import random

import numpy as np
from safetensors.numpy import save_file
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, VOCAB_SIZE, RANK = 32, 256, 4
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}
LAYER = "model.layers.0"
PROJECTIONS = [f"{LAYER}.self_attn.{x}_proj" for x in "qkvo"]
PROJECTIONS += [f"{LAYER}.mlp.{x}_proj" for x in ("gate", "up", "down")]
NORMS = [f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm", "model.norm"]


def write_model(path):
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCAB_SIZE, WIDTH))
    shapes |= dict.fromkeys(PROJECTIONS, (WIDTH, WIDTH)) | dict.fromkeys(NORMS, (WIDTH,))
    _write_weights(path / "model.safetensors", shapes)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocab = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = {"model": {"type": "BPE", "vocab": vocab, "merges": []}, "added_tokens": []}
    (path / "tokenizer.json").write_text(json.dumps(tokenizer | {"pre_tokenizer": byte_level, "decoder": byte_level}))
    (path / "config.json").write_text(json.dumps(CONFIG))
    return path


def write_adapter(path):
    sides = {"A": (RANK, WIDTH), "B": (WIDTH, RANK)}
    shapes = {f"base_model.model.{name}.lora_{side}": sides[side] for name in PROJECTIONS for side in sides}
    _write_weights(path / "adapter_model.safetensors", shapes)
    (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return path


def _write_weights(file, shapes):
    draw, tensors = random.Random(0), {}
    for name, shape in shapes.items():
        values = [draw.random() - 0.5 for _ in range(math.prod(shape))]
        tensors[f"{name}.weight"] = np.array(values, np.float32).reshape(shape)
    file.parent.mkdir(parents=True)
    save_file(tensors, file)
