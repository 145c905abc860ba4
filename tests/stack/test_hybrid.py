"""A server of a hybrid model reports its prefix hits, and its streams outlive the engine that held their states."""

import os
import signal

import pytest

from tests.support.family_checkpoints import family_checkpoint
from tests.support.faulty_stack import FaultyStack
from tests.support.models import random_ids
from tests.support.streams import Streams, chat

REQUESTS = [chat(f"Tell a story about {n} foxes.", 60, n, logprobs=True, n=1 + n % 2) for n in range(6)]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    model = family_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")
    with FaultyStack(model, "--speculative-ngram", 3, "--speculative-model", model) as stack:
        yield stack


def test_a_prompt_that_is_sent_twice_is_a_hit(stack):
    request = {"model": stack.model, "prompt": random_ids(200), "max_tokens": 4, "seed": 1, "logprobs": 1}
    first, second = (stack.client().completions.create(**request) for _ in range(2))
    assert second.usage.prompt_tokens_details.cached_tokens == 192 and second.choices == first.choices


@pytest.mark.parametrize(
    "requests", [pytest.param(REQUESTS, marks=pytest.mark.full), REQUESTS[:3]], ids=["crowd", "drafted"]
)
async def test_streams_outlive_their_engine_unchanged(stack, requests):
    undisturbed = await Streams(stack, requests)
    assert all(len(result.logprobs[0]) == 60 for result in undisturbed)
    with stack.slowed():
        streams = Streams(stack, requests)
        await streams.flow(5)
        os.kill(stack.replicas("engine")[0]["pid"], signal.SIGKILL)
    assert await streams == undisturbed
    assert stack.resumes > 0
