"""Measures a hybrid model at a real size.

python -m bench.hybrid write FOLDER              a checkpoint of Qwen3.5-0.8B's shape, with random weights
python -m bench.hybrid logprobs MODEL PEER_URL   the gap to a llama.cpp server that has the same GGUF file
python -m bench.hybrid contexts MODEL            a token's time and a sequence's state at 1,000 and 10,000 tokens
"""

import json
import os
import shutil
import sys
import time
import urllib.request
from itertools import combinations
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from baton_engine.models.recurrent import Recurrent
from tests.support.checkpoints import SMOL, write_json
from tests.support.engines import Engine, ask
from tests.support.models import random_ids

CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
# Any other matrix has 0.02. Random layers amplify rounding as trained ones do not, and the more the larger their
# updates are. With these, all the updates together are about as large as the embedding.
DEVIATIONS = {"embed_tokens": 0.05, "conv1d": 0.5} | dict.fromkeys(("o_proj", "out_proj", "down_proj"), 0.001)
CONTEXTS, ANSWER_TOKENS = (1000, 10000), 48


def write(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder, generator, tensors = Path(folder), torch.Generator().manual_seed(0), {}
    folder.mkdir(parents=True, exist_ok=True)
    config = AutoConfig.for_model(**CONFIG)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):  # The heads remember from one token to hundreds.
            values = torch.linspace(-6, 0, len(noise))
        elif name == "model.norm.weight":  # With 1 + w at 1 or -1, the tied head does not just repeat its input.
            values = noise.sign() - 1
        elif noise.dim() == 1:
            values = 0.2 * noise + (1 if name.endswith("linear_attn.norm.weight") else 0)
        else:
            values = noise.mul_(DEVIATIONS.get(name.split(".")[-2], 0.02))
        tensors[name] = values.bfloat16()
    save_file(tensors, folder / "model.safetensors")

    # llama.cpp's converter takes only tokenizers that it knows, so this is SmolLM2's, filled up with made-up words.
    shutil.copyfile(hf_hub_download(SMOL, "tokenizer_config.json"), folder / "tokenizer_config.json")
    tokenizer = json.loads(Path(hf_hub_download(SMOL, "tokenizer.json")).read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{token_id}": token_id for token_id in range(len(vocabulary), CONFIG["vocab_size"])}
    write_json(folder / "tokenizer.json", tokenizer)


def logprobs(model, peer_url):
    """The peer draws an answer, and Baton scores it, also with the reference back end, which rounds no activations."""
    prompt = random_ids(300, 30000)
    body = {"prompt": prompt, "n_predict": 200, "n_probs": 1, "return_tokens": True, "ignore_eos": True, "seed": 0}
    request = urllib.request.Request(f"{peer_url}/completion", json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        drawn = json.load(response)
    found = {"the peer": [entry["logprob"] for entry in drawn["completion_probabilities"]]}
    for backend in ("cpu", "reference"):
        (answer,) = Engine(model, backend=backend).run(ask(prompt + drawn["tokens"], 0, prompt_logprobs=0))
        ours = zip(drawn["tokens"], answer.prompt_logprobs[len(prompt) - 1 :], strict=True)
        found[backend] = [  # The peer has no entry for a token that ends inside a character.
            next(entry.logprob for token_id, entry in ours if token_id == theirs["id"])
            for theirs in drawn["completion_probabilities"]
        ]
    print(f"{len(found['cpu'])} logprobs of about {fmean(found['cpu']):.1f}")
    for one, other in combinations(found, 2):
        gaps = [abs(x - y) for x, y in zip(found[one], found[other], strict=True)]
        print(f"{one} and {other} differ by {fmean(gaps):.4f} on average, and {max(gaps):.4f} at most")


def contexts(model):
    """Steps are not replayed here, so that the recurrent layers can be timed by themselves."""
    engine = Engine(model, kv_cache_tokens=2 * max(CONTEXTS), threads=os.cpu_count())
    runner, states, run, steps = engine.core.executor, engine.core.scheduler.states, Recurrent.run, []
    runner.buckets, submit = [], runner.submit

    def timed_layer(*arguments):
        start = time.perf_counter()
        run(*arguments)
        steps[-1]["recurrent"] += time.perf_counter() - start

    def timed_step(plan):
        steps.append({"recurrent": 0.0, "pages": states.pool.num_used})
        start, launched = time.perf_counter(), submit(plan)
        steps[-1]["all"] = time.perf_counter() - start
        return launched

    with patch.object(Recurrent, "run", timed_layer), patch.object(runner, "submit", timed_step):
        for context in CONTEXTS:
            engine.run(ask(random_ids(max(CONTEXTS), 30000)[:context], ANSWER_TOKENS))
            decodes = steps[1 - ANSWER_TOKENS :]
            whole, recurrent = (1e3 * median(step[part] for step in decodes) for part in ("all", "recurrent"))
            print(
                f"{context:6,} tokens: {whole:.1f} ms a token, {recurrent:.1f} of them in the recurrent layers,"
                f" which hold at most {max(step['pages'] for step in decodes)} pages"
            )


if __name__ == "__main__":
    commands = {command.__name__: command for command in (write, logprobs, contexts)}
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
