"""Measures embeddings over HTTP, as ratios to sentence-transformers and ONNX Runtime in this process.

    pip install sentence-transformers onnxruntime
    python -m bench.embeddings

The peers get all passages at once, in float32, and sort them into batches of 32. Baton gets them unsorted, from one
client that sends a request of 32 when the last has been answered. The contenders take turns, and each has its best
round.
"""

import argparse
import json
import random
import statistics
import threading
import time
from base64 import b64decode
from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from tests.support.encoder_checkpoints import MINILM
from tests.support.stack import Stack

BATCH = 32
QUERY = "How do I catch an exception?"
FLAGS = {"Baton": [], "Baton, bfloat16": ["--dtype", "bfloat16"], "Baton, int8": ["--quantization", "int8"]}


def make_passages(tokenizer, count):
    """Runs of 20 to 250 tokens from the prose of Python's manual."""
    rng, words = random.Random(0), [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
    passages = []
    for _ in range(count):
        start = rng.randrange(len(words) - 250)
        text = " ".join(words[start : start + 250])
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        passages.append(text[: offsets[rng.randint(20, 250) - 3][1]])
    return passages


def onnx_embedder(tokenizer):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)

    def embed(passages):
        encoded, vectors = tokenizer(passages), np.empty((len(passages), 384), np.float32)
        order = np.argsort([len(ids) for ids in encoded.input_ids])
        for start in range(0, len(order), BATCH):
            rows = order[start : start + BATCH]
            batch = tokenizer.pad(
                {name: [each[row] for row in rows] for name, each in encoded.items()}, return_tensors="np"
            )
            states = session.run(None, dict(batch))[0]
            vectors[rows] = (batch["attention_mask"][:, None].astype(np.float32) @ states)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def over_http(stack, passages, size=BATCH):
    connection, vectors = HTTPConnection("127.0.0.1", stack.port), []
    for start in range(0, len(passages), size):
        body = {"input": passages[start : start + size], "encoding_format": "base64"}
        connection.request("POST", "/v1/embeddings", json.dumps(body).encode())
        vectors += [
            np.frombuffer(b64decode(each["embedding"]), "<f4") for each in json.load(connection.getresponse())["data"]
        ]
    connection.close()
    return np.stack(vectors)


def timed(embed, passages):
    start = time.perf_counter()
    vectors = embed(passages)
    return time.perf_counter() - start, vectors


def query_milliseconds(embed, go_on):
    times = []
    while go_on(len(times)):
        time.sleep(0.02)
        times.append(1000 * timed(embed, [QUERY])[0])
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--passages", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    model = SentenceTransformer(MINILM, device="cpu")
    passages = make_passages(model.tokenizer, arguments.passages)
    peers = {
        "sentence-transformers": partial(model.encode, batch_size=BATCH),
        "ONNX Runtime": onnx_embedder(model.tokenizer),
    }
    with ExitStack() as servers:
        stacks = {name: servers.enter_context(Stack(MINILM, "--log-level", "error", *FLAGS[name])) for name in FLAGS}
        contenders = peers | {name: partial(over_http, stack) for name, stack in stacks.items()}
        seconds, vectors = {name: [] for name in contenders}, {}
        for embed in contenders.values():
            embed(passages[:BATCH])
        for _ in range(arguments.rounds):
            for name, embed in contenders.items():
                time.sleep(0.3)  # for the last contender's threads to stop spinning
                took, vectors[name] = timed(embed, passages)
                seconds[name].append(took)
        best_peer = min(min(seconds[name]) for name in peers)
        print(f"{'':22} passages/s  ratio  lowest cosine  query, ms")
        for name, embed in contenders.items():
            cosine, took = (vectors[name] * vectors["sentence-transformers"]).sum(1).min(), min(seconds[name])
            query = statistics.median(query_milliseconds(embed, lambda count: count < 50))
            print(f"{name:22} {len(passages) / took:10.1f} {best_peer / took:6.2f} {cosine:14.6f} {query:10.1f}")

        bulk = threading.Thread(target=over_http, args=(stacks["Baton"], (passages * 2048)[:2048], 2048))
        start = time.perf_counter()
        bulk.start()
        times = query_milliseconds(contenders["Baton"], lambda _: bulk.is_alive())
        print(
            f"Beside one request of 2,048 passages, which took {time.perf_counter() - start:.1f} s, a query took"
            f" {statistics.median(times):.0f} ms at the median and {max(times):.0f} ms at most."
        )


if __name__ == "__main__":
    main()
