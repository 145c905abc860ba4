"""Loads and decodes Qwen3-30B-A3B's shape, with random 4-bit weights and fewer layers, on this machine's CPU.

    python -m bench.experts [--format gguf|awq] [--layers 4 10] [--threads 2]

Each size runs in a process of its own. A step is timed through the whole engine, from scheduling to the drawn token,
and its bytes are those of the weights that one token uses. A layer takes 350 MB of disk and of memory.
The first run on a machine also compiles the kernels, so take its time to be ready from a second one.
"""

import argparse
import hashlib
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from baton_engine.intake import accept
from baton_engine.kernels.cpu.language.processor import PROCESSOR
from baton_engine.loading.files import TensorFiles
from bench.footprint import peak_mb
from bench.kernels import machine_limits
from tests.support.checkpoints import write_json, write_tokenizer
from tests.support.engines import Engine, ask

VOCABULARY, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, EXPERTS, TOP_K, WIDTH = 151936, 2048, 32, 4, 128, 128, 8, 768
# (Hugging Face's name, GGUF's): (outputs, inputs), or a norm's width
ATTENTION = {
    ("self_attn.q_proj", "attn_q"): (HEADS * HEAD_SIZE, HIDDEN),
    ("self_attn.k_proj", "attn_k"): (KV_HEADS * HEAD_SIZE, HIDDEN),
    ("self_attn.v_proj", "attn_v"): (KV_HEADS * HEAD_SIZE, HIDDEN),
    ("self_attn.o_proj", "attn_output"): (HIDDEN, HEADS * HEAD_SIZE),
}
NORMS = {
    ("input_layernorm", "attn_norm"): HIDDEN,
    ("post_attention_layernorm", "ffn_norm"): HIDDEN,
    ("self_attn.q_norm", "attn_q_norm"): HEAD_SIZE,
    ("self_attn.k_norm", "attn_k_norm"): HEAD_SIZE,
}
EXPERT = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
ROUNDS = 5  # of decoding and of measuring the bandwidth, in turn, since a shared machine's speed drifts
RANDOM = np.random.default_rng(0)


def q4_k(*shape):
    """Random codes under fixed scales, with which the weights have a mean of zero."""
    blocks = np.frombuffer(RANDOM.bytes(np.prod(shape) // 256 * 144), np.uint8).reshape(*shape[:-1], -1, 144).copy()
    blocks[..., :4], blocks[..., 4:12], blocks[..., 12:16] = np.float16([0.002, 0.015]).view(np.uint8), 1, 0x11
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(folder, layers):
    writer, kind = gguf.GGUFWriter(folder / "model.gguf", "qwen3moe"), gguf.GGMLQuantizationType.Q4_K
    sizes = {"block_count": layers, "context_length": 4096, "embedding_length": HIDDEN, "feed_forward_length": 6144}
    sizes |= {"head_count": HEADS, "head_count_kv": KV_HEADS, "key_length": HEAD_SIZE, "value_length": HEAD_SIZE}
    sizes |= {"expert_count": EXPERTS, "expert_used_count": TOP_K, "expert_feed_forward_length": WIDTH}
    tokenizer = {"tokenizer_model": "gpt2", "tokenizer_pre": "qwen2", "token_merges": ["1 2"], "eos_token_id": 0}
    tokenizer |= {"token_list": [str(index) for index in range(VOCABULARY)], "token_types": [1] * VOCABULARY}
    for key, value in (sizes | tokenizer | {"rope_freq_base": 1e6, "layer_norm_rms_eps": 1e-6}).items():
        getattr(writer, f"add_{key}")(value)
    table, stack = q4_k(VOCABULARY, HIDDEN), q4_k(EXPERTS, WIDTH, HIDDEN)
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    for name in ("token_embd", "output"):
        writer.add_tensor(f"{name}.weight", table, raw_dtype=kind)
    for block in (f"blk.{layer}" for layer in range(layers)):
        writer.add_tensor(f"{block}.ffn_gate_inp.weight", RANDOM.normal(0, 0.02, (EXPERTS, HIDDEN)).astype(np.float32))
        for (_, name), width in NORMS.items():
            writer.add_tensor(f"{block}.{name}.weight", np.ones(width, np.float32))
        for (_, name), shape in ATTENTION.items():
            writer.add_tensor(f"{block}.{name}.weight", q4_k(*shape), raw_dtype=kind)
        for role, (outputs, _) in EXPERT.items():
            writer.add_tensor(f"{block}.ffn_{role}_exps.weight", stack.reshape(EXPERTS, outputs, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def awq(name, outputs, inputs):
    words = torch.from_numpy(np.frombuffer(RANDOM.bytes(outputs * inputs // 2), np.int32).copy()).view(inputs, -1)
    scales = torch.full((inputs // 128, outputs), 0.002, dtype=torch.float16)
    return {f"{name}.qweight": words, f"{name}.qzeros": words[: inputs // 128].clone(), f"{name}.scales": scales}


def write_awq(folder, layers):
    """Each expert has tensors of its own, and the tables and routers have 16 bits."""
    config = {"model_type": "qwen3_moe", "vocab_size": VOCABULARY, "num_hidden_layers": layers, "head_dim": HEAD_SIZE}
    write_json(folder / "config.json", config | {"quantization_config": {"quant_method": "awq"}})
    write_tokenizer(folder)
    table = torch.randn(64, HIDDEN).half().repeat(VOCABULARY // 64, 1) / 50
    tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table.clone()}
    save_file(tensors | {"model.norm.weight": torch.ones(HIDDEN).half()}, folder / "tables.safetensors")
    for block in (f"model.layers.{layer}" for layer in range(layers)):
        tensors = {f"{block}.{name}.weight": torch.ones(width).half() for (name, _), width in NORMS.items()}
        tensors[f"{block}.mlp.gate.weight"] = torch.randn(EXPERTS, HIDDEN).half() / 50
        matrices = {name: shape for (name, _), shape in ATTENTION.items()}
        matrices |= {f"mlp.experts.{at}.{role}_proj": EXPERT[role] for at in range(EXPERTS) for role in EXPERT}
        for name, shape in matrices.items():
            tensors |= awq(f"{block}.{name}", *shape)
        save_file(tensors, folder / f"{block}.safetensors")
    return folder


def used_share(name):
    """How much of a tensor one token reads."""
    if "embd" in name or "embed" in name:
        return 0
    return TOP_K / EXPERTS if "_exps" in name or ".experts." in name else 1


def measure(model, threads):
    """(the seconds until the engine is ready, its peak memory in MB, each round's step time and bandwidth)."""
    start, before = time.perf_counter(), os.times()
    engine = Engine(model, threads=threads)
    ready, after = time.perf_counter() - start, os.times()
    user, system = after.user - before.user, after.system - before.system
    print(f"Loading took {user:.1f} s of user time and {system:.1f} s of system time.")
    median_step(engine)
    return ready, peak_mb(os.getpid()), [(median_step(engine), machine_limits(threads)[0]) for _ in range(ROUNDS)]


def median_step(engine):
    request, steps = ask(range(100, 132), 128, temperature=0.7, top_k=40, top_p=0.9), []
    engine.core.scheduler.add(accept(request, engine.info, engine.core.scheduler.config, [], b""))
    while engine.core.has_work:
        start = time.perf_counter()
        list(engine.core.step())
        steps.append(time.perf_counter() - start)
    assert len(steps) == 128, "the answer ended early"
    return statistics.median(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", choices=["gguf", "awq"], default="gguf")
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 10])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as in an engine's own process
    print(f"{PROCESSOR.name}, {options.threads} threads")
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            model = {"gguf": write_gguf, "awq": write_awq}[options.format](Path(folder), layers)
            files = [*Path(folder).glob("*.gguf"), *Path(folder).glob("*.safetensors")]
            sizes = {name: info.stop - info.start for name, info in TensorFiles(files).tensors.items()}
            os.sync()  # Writing the files out would compete for the processor.
            for file in files:  # The disk's speed is not what is measured.
                with file.open("rb") as content:
                    hashlib.file_digest(content, "sha1")
            ready, peak, rounds = pool.submit(measure, model, options.threads).result()
        total, used = sum(sizes.values()), sum(size * used_share(name) for name, size in sizes.items())
        step, bandwidth = map(statistics.median, zip(*rounds, strict=True))
        shares = ", ".join(f"{used / seconds / limit:.0%}" for seconds, limit in rounds)
        print(
            f"{layers} layers, {total / 1e6:.0f} MB: ready in {ready:.1f} s, peak memory {peak:.0f} MB; a step reads "
            f"{used / 1e6:.0f} MB in {step * 1e3:.2f} ms, {used / step / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s "
            f"(by round: {shares})"
        )


if __name__ == "__main__":
    main()
