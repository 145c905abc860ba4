"""Real workers are killed, stopped and drained under real streams, whose answers must not change."""

import asyncio
import os
import signal

import pytest

from tests.support.faulty_stack import FaultyStack
from tests.support.stack import wait_for
from tests.support.streams import Streams, chat

KINDS = [{}, {"logprobs": True, "top_logprobs": 2}, {"frequency_penalty": 0.6}, {"stop": ["never said"]}]
REQUESTS = [chat(f"Tell a story about {n} foxes 🦊.", 100, n, temperature=0.9, **KINDS[n % 4]) for n in range(16)]
REQUESTS[0]["n"] = 2
SERVICES = ("engine", "detok", "preprocess")


@pytest.fixture(scope="module")
def undisturbed(tiny_stack):
    async def run():
        return await Streams(tiny_stack, REQUESTS)

    results = asyncio.run(run())
    assert all(result.usage[1] >= 100 for result in results)
    return results


@pytest.fixture(scope="module", params=["one engine", pytest.param("two engines", marks=pytest.mark.full)])
def stack(request, tiny_model, disposable_stack):
    if request.param == "one engine":
        yield disposable_stack
        return
    with FaultyStack(tiny_model, "--engines", 2) as stack:
        wait_for(lambda: len(stack.replicas("engine")) == 2, "both engines")
        yield stack


def busiest(stack, service):
    replicas = wait_for(lambda: stack.replicas(service), f"a ready {service}")
    return max(replicas, key=lambda replica: replica.get("running", 0))["pid"]


async def disturb(stack, number):
    """Signal each kind of worker in mid-stream. One more request arrives just as preprocess has been hit."""
    with stack.slowed():
        streams, victims = Streams(stack, REQUESTS), []
        for service in SERVICES:
            if service != "preprocess":  # which running streams no longer need
                await streams.flow()
            victims.append(busiest(stack, service))
            os.kill(victims[-1], number)
            if number == signal.SIGSTOP and service == "engine":
                await asyncio.sleep(0.5)  # for what it had already sent, which must not pass for recovery
    (latecomer,) = await Streams(stack, REQUESTS[1:2])
    results = await streams
    stack.wait_until_replaced(victims)
    wait_for(lambda: not any(engine["used_blocks"] for engine in stack.replicas("engine")), "every block to be free")
    return results, latecomer


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_sixteen_streams_outlive_each_kind_of_worker_unchanged(stack, undisturbed, number):
    resumes = stack.resumes
    assert await disturb(stack, number) == (undisturbed, undisturbed[1])
    assert stack.resumes > resumes


@pytest.mark.full
async def test_streams_from_4_bit_weights_outlive_each_kind_of_worker_unchanged(tiny_model, undisturbed):
    with FaultyStack(tiny_model, "--quantization", "int4") as stack:
        expected = await Streams(stack, REQUESTS)
        assert expected != undisturbed
        assert await disturb(stack, signal.SIGKILL) == (expected, expected[1])
        assert stack.resumes > 0


async def test_sigterm_makes_each_kind_of_worker_hand_its_work_back_which_is_no_loss(stack, undisturbed):
    def clean_exits():
        return stack.log.count("exited with status 0")

    before = clean_exits()
    assert await disturb(stack, signal.SIGTERM) == (undisturbed, undisturbed[1])
    assert clean_exits() == before + len(SERVICES)
