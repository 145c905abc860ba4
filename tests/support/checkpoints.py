"""Builds tiny random Hugging Face checkpoints. Names and shapes are spelt out here, apart from the code under test."""

import json
from itertools import product
from pathlib import Path
from string import ascii_lowercase

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

VOCAB_SIZE = 320
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
END_TOKEN_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "llama": LLAMA | {"architectures": ["LlamaForCausalLM"]},
    "mistral": LLAMA | {"architectures": ["MistralForCausalLM"], "sliding_window": 20},
    "qwen2": LLAMA | {"architectures": ["Qwen2ForCausalLM"]},
    "qwen3": LLAMA | {"architectures": ["Qwen3ForCausalLM"], "head_dim": 24},
    "gpt2": {"architectures": ["GPT2LMHeadModel"], "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 2048},
    "mpt": {
        "architectures": ["MPTForCausalLM"],
        "d_model": 72,
        "n_heads": 6,
        "n_layers": 2,
        "expansion_ratio": 4,
        "max_seq_len": 2048,
        "no_bias": True,
        "attn_config": {"alibi": True},
    },
}


def tiny_checkpoint(path, family="llama", *, seed=0, **config) -> Path:
    """Write a model, its tokenizer, chat template and generation config. `config` adds to or replaces config.json."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    tokens = {"bos_token_id": 1, "eos_token_id": END_TOKEN_ID}
    config = {"model_type": family, "vocab_size": VOCAB_SIZE, "dtype": "float32"} | tokens | CONFIGS[family] | config
    write_json(path / "config.json", config)
    write_json(path / "generation_config.json", tokens)
    shapes = {"gpt2": _gpt2_shapes, "mpt": _mpt_shapes}.get(family, _llama_shapes)(config)
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, config["dtype"])
    tensors = {name: _random(name, shape, generator).to(dtype) for name, shape in shapes.items()}
    save_file(tensors, path / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(path)
    return path


def write_json(path, content):
    Path(path).write_text(json.dumps(content, indent=2))


def write_tokenizer(path):
    """Every byte is a token, and so are 61 pairs of them."""
    pairs = [*product("Ġ", ascii_lowercase), *product("hlnrstw", "aeiou")]
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(path / "tokenizer.json"))
    roles = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL_TOKENS, strict=True))
    details = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    write_json(path / "tokenizer_config.json", roles | details | {"chat_template": CHAT_TEMPLATE})


def _random(name, shape, generator):
    """Every layer then changes the hidden state by about its own size, and logits spread over several units."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 2:
        return noise * 1.5 / min(shape) ** 0.5
    return noise * 0.3 + name.endswith(".weight")


def _module(name, shape, bias=False):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _llama_shapes(config):
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    shapes = _module("model.embed_tokens", (config["vocab_size"], hidden)) | _module("model.norm", (hidden,))
    if not config["tie_word_embeddings"]:
        shapes |= _module("lm_head", (config["vocab_size"], hidden))
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name, rows in (("q", q), ("k", kv), ("v", kv)):
            shapes |= _module(f"{layer}.self_attn.{name}_proj", (rows, hidden), attention_bias or family == "qwen2")
        shapes |= _module(f"{layer}.self_attn.o_proj", (hidden, q), attention_bias)
        for name, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            shapes |= _module(f"{layer}.mlp.{name}_proj", shape, mlp_bias)
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes |= _module(f"{layer}.{name}", (hidden,))
        for name in ("q_norm", "k_norm") if family == "qwen3" else ():
            shapes |= _module(f"{layer}.self_attn.{name}", (head,))
    return shapes


def _gpt2_shapes(config):
    hidden = config["n_embd"]
    inner = config.get("n_inner") or 4 * hidden
    shapes = _module("transformer.wte", (config["vocab_size"], hidden)) | _module("transformer.ln_f", (hidden,), True)
    shapes |= _module("transformer.wpe", (config["n_positions"], hidden))
    for layer in (f"transformer.h.{index}" for index in range(config["n_layer"])):
        shapes |= _module(f"{layer}.ln_1", (hidden,), True) | _module(f"{layer}.ln_2", (hidden,), True)
        for name, inputs, outputs in (
            ("attn.c_attn", hidden, 3 * hidden),
            ("attn.c_proj", hidden, hidden),
            ("mlp.c_fc", hidden, inner),
            ("mlp.c_proj", inner, hidden),
        ):
            shapes |= {f"{layer}.{name}.weight": (inputs, outputs), f"{layer}.{name}.bias": (outputs,)}
    return shapes


def _mpt_shapes(config):
    hidden, attention, bias = config["d_model"], config["attn_config"], not config["no_bias"]
    inner = int(hidden * config["expansion_ratio"])
    kv_heads = {"multiquery_attention": 1, "grouped_query_attention": attention.get("kv_n_heads")}
    kv = hidden // config["n_heads"] * kv_heads.get(attention.get("attn_type"), config["n_heads"])
    shapes = _module("transformer.wte", (config["vocab_size"], hidden)) | _module("transformer.norm_f", (hidden,), bias)
    if not attention["alibi"]:
        shapes |= _module("transformer.wpe", (config["max_seq_len"], hidden))
    modules = {
        "norm_1": (hidden,),
        "attn.Wqkv": (hidden + 2 * kv, hidden),
        "attn.out_proj": (hidden, hidden),
        "norm_2": (hidden,),
        "ffn.up_proj": (inner, hidden),
        "ffn.down_proj": (hidden, inner),
    } | ({"attn.q_ln": (hidden,), "attn.k_ln": (kv,)} if attention.get("qk_ln") else {})
    for index, (name, shape) in product(range(config["n_layers"]), modules.items()):
        shapes |= _module(f"transformer.blocks.{index}.{name}", shape, bias)
    return shapes
