"""A server takes the GPU by itself, and its streams outlive its engine unchanged."""

import os
import signal

import pytest

from tests.support.faulty_stack import FaultyStack
from tests.support.streams import Streams, chat

pytestmark = pytest.mark.full


async def test_streams_are_unchanged_by_a_killed_engine(device, tiny_model):
    # Without a GPU, the interpreter would take minutes.
    backend, flags = ("triton", ["--deterministic"]) if device == "cuda" else ("reference", ["--backend", "reference"])
    requests = [chat(f"Tell a story about {n} foxes.", 60, n, temperature=0.9) for n in range(4)]
    flags += ["--max-num-seqs", 4, "--max-num-batched-tokens", 64, "--silence-timeout", 20]
    with FaultyStack(tiny_model, *flags, env={"BATON_DEVICE": "auto"}) as stack:
        [engine] = stack.replicas("engine")
        assert (engine["backend"], engine["fallbacks"]) == (backend, [])
        calm = await Streams(stack, requests)
        with stack.slowed():
            streams = Streams(stack, requests)
            await streams.flow()
            os.kill(engine["pid"], signal.SIGKILL)
        assert await streams == calm
        assert stack.resumes > 0 and all(result.usage[1] == 60 for result in calm)
