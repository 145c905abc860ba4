"""Writes tiny GGUF files with the `gguf` package, as llama.cpp's converter and quantizer would."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle

import gguf
import numpy
import torch
from gguf import GGMLQuantizationType as Kind

from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.rewrites import tensors_of

QUANTIZED = [
    *(Kind.Q8_0, Kind.Q4_0, Kind.Q4_1, Kind.Q5_0, Kind.Q5_1, Kind.IQ4_NL, Kind.MXFP4, Kind.NVFP4),
    *(Kind.Q2_K, Kind.Q3_K, Kind.Q4_K, Kind.Q5_K, Kind.Q6_K, Kind.IQ4_XS),
    *(Kind.IQ1_S, Kind.IQ1_M, Kind.IQ2_XXS, Kind.IQ2_XS, Kind.IQ2_S, Kind.IQ3_XXS, Kind.IQ3_S),
]
# A Llama with rows of whole blocks, and more matrices than there are types.
WIDE_LLAMA = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
ARCHITECTURES = {"llama": "llama", "mixtral": "llama", "qwen3_5_text": "qwen35", "deepseek_v3": "deepseek2"}
# By a config's key.
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rotated": "rope.dimension_count",
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_head_dim": "attention.key_length_mla",
    "v_head_dim": "attention.value_length_mla",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_inner_size": "ssm.inner_size",
}


@dataclass(frozen=True)
class GgufModel:
    architecture: str
    keys: dict
    tensors: dict  # arrays of floats, or of the bytes of blocks
    kinds: dict = field(default_factory=dict)  # of those that are blocks

    def changed(self, keys=None, tensors=None):
        """None removes a key or a tensor."""
        keys, tensors = self.keys | (keys or {}), self.tensors | (tensors or {})
        keys, tensors = ({name: x for name, x in table.items() if x is not None} for table in (keys, tensors))
        return replace(self, keys=keys, tensors=tensors)

    def quantized(self, kinds=QUANTIZED):
        """The matrices take these types in turn, with random blocks, except where a row is not whole blocks."""
        turns, chosen = cycle(kinds), {}
        for name, tensor in self.tensors.items():
            if tensor.ndim > 1 and not re.search("gate_inp|conv1d", name):
                kind = next(turns)
                chosen |= {} if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else {name: kind}
        blocks = {name: random_rows(chosen[name], self.tensors[name].shape, seed) for seed, name in enumerate(chosen)}
        return replace(self, tensors=self.tensors | blocks, kinds=chosen)

    def dequantized(self):
        floats = {name: gguf.dequantize(self.tensors[name], kind) for name, kind in self.kinds.items()}
        return replace(self, tensors=self.tensors | floats, kinds={})

    def write(self, path, **options):
        """`options` are GGUFWriter's. Returns the path, which is that of the first part if they split the file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, numpy.ascontiguousarray(tensor), raw_dtype=self.kinds.get(name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


@cache
def sound_blocks(kind):
    """Any bytes are a valid block. These are the ones whose weights are about as large as a tiny model's."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = numpy.random.default_rng(0).integers(256, size=(3000, size), dtype=numpy.uint8)
    if kind == Kind.NVFP4:
        blocks[:, :4] &= 0x0F
    with numpy.errstate(all="ignore"):
        sizes = numpy.sqrt(numpy.square(gguf.dequantize(blocks, kind)).mean(-1))
    return blocks[(sizes > 0.02) & (sizes < 0.12)]


def random_rows(kind, shape, seed=0):
    blocks, count = sound_blocks(kind), shape[-1] // gguf.GGML_QUANT_SIZES[kind][0]
    chosen = numpy.random.default_rng(seed).integers(len(blocks), size=(*shape[:-1], count))
    return blocks[chosen].reshape(*shape[:-1], -1)


def byte_level_keys(tokenizer_file, pre):
    tokenizer = json.loads(tokenizer_file.read_text())
    vocab, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocab, key=vocab.get)
    types = [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    return tokenizer_keys(model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=merges)


def tokenizer_keys(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def converted(folder):
    """A tiny checkpoint of one of `ARCHITECTURES`, with its tokenizer and template."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama":  # Importing transformers takes seconds, and Llama's config leaves nothing out.
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(folder).to_dict()
    architecture, config = ARCHITECTURES[config["model_type"]], config | config.get("rope_parameters", {})
    tensors = _with_stacked_experts(tensors_of(folder))
    {"llama": _pair_rotary_rows, "qwen35": _tile_value_heads, "deepseek2": _split_kv_up}[architecture](tensors, config)
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    tensors = {names.get_name(name, (".weight", ".bias")): tensor.numpy() for name, tensor in tensors.items()}
    keys = {f"{architecture}.{key}": config[theirs] for theirs, key in KEYS.items() if config.get(theirs) is not None}
    keys |= byte_level_keys(folder / "tokenizer.json", "gpt-2") | tokenizer_keys(bos_token_id=1, eos_token_id=2)
    return GgufModel(architecture, keys | {"tokenizer.chat_template": CHAT_TEMPLATE}, tensors)


def _with_stacked_experts(tensors):
    stacks, others = {}, {}
    for name, tensor in tensors.items():
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stacks.setdefault(re.sub("^model.(?=.*block_sparse)", "", expert[1]) + expert[3], {})[int(expert[2])] = (
                tensor
            )
        else:
            others[name.replace("correction_bias", "correction.bias").replace("dt_bias", "dt_proj.bias")] = tensor
    return others | {
        name.replace("block_sparse_moe", "feed_forward"): torch.stack([experts[at] for at in range(len(experts))])
        for name, experts in stacks.items()
    }


def _pair_rotary_rows(tensors, config):
    for name, tensor in tensors.items():
        if role := re.search(r"\.([qk])_proj", name):
            heads = config["num_attention_heads" if role[1] == "q" else "num_key_value_heads"]
            tensors[name] = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _tile_value_heads(tensors, config):
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    config["linear_inner_size"] = heads * config["linear_value_head_dim"]
    config["rotated"] = int(config["head_dim"] * config["partial_rotary_factor"])
    keys = 2 * key_heads * config["linear_key_head_dim"]

    def tiled(rows):
        return rows.unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    for name, tensor in tensors.items():
        if re.search("in_proj_qkv|conv1d", name):
            tensors[name] = torch.cat([tensor[:keys], tiled(tensor[keys:])]).squeeze(1)
        elif re.search("in_proj_[zab]|dt_proj|A_log", name):
            tensors[name] = tiled(-tensor.exp() if name.endswith("A_log") else tensor)
        elif "out_proj" in name:
            tensors[name] = tiled(tensor.T).T
        elif "norm" in name and "linear_attn" not in name:
            tensors[name] = tensor + 1


def _split_kv_up(tensors, config):
    config["rotated"], sizes = config["qk_rope_head_dim"], [config["qk_nope_head_dim"], config["v_head_dim"]]
    for name in [name for name in tensors if "kv_b_proj" in name]:
        keys, values = tensors.pop(name).unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
        tensors |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
