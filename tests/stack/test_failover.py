"""Real workers are killed, stopped and drained under real streams, whose answers must not change."""

import asyncio
import os
import signal

import pytest

from tests.support.checkpoints import SMOL
from tests.support.stack import Stack, wait_for
from tests.support.streams import Streams, chat

KINDS = [{}, {"logprobs": True, "top_logprobs": 2}, {"frequency_penalty": 0.6}, {"stop": ["never said"]}]
REQUESTS = [chat(f"Tell a story about {n} foxes 🦊.", 48, n, temperature=0.9, **KINDS[n % 4]) for n in range(16)]
REQUESTS[0]["n"] = 2
SERVICES = ("engine", "detok", "preprocess")


@pytest.fixture(scope="module")
def undisturbed(smol_stack):
    async def run():
        return await Streams(smol_stack, REQUESTS)

    results = asyncio.run(run())
    assert all(result.usage[1] >= 48 for result in results)
    return results


def busiest(stack, service):
    replicas = wait_for(lambda: stack.replicas(service), f"a ready {service}")
    return max(replicas, key=lambda replica: replica.get("running", 0))["pid"]


def recover(stack, victims):
    def healed():
        replicas = stack.request("/status")[1]["replicas"]
        return all(replica["state"] == "ready" and replica["pid"] not in victims for replica in replicas)

    wait_for(healed, "every worker to be replaced")
    wait_for(lambda: not any(engine["used_blocks"] for engine in stack.replicas("engine")), "every block to be free")


async def disturb(stack, number):
    """Signal each kind of worker in mid-stream. One more request arrives just as preprocess has been hit."""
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
    recover(stack, victims)
    return results, latecomer


@pytest.fixture(scope="module", params=[1, 2], ids=["one engine", "two engines"])
def stack(request):
    with Stack(SMOL, "--engines", request.param) as stack:
        wait_for(lambda: len(stack.replicas("engine")) == request.param, "every engine")
        yield stack


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGSTOP, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
async def test_sixteen_streams_outlive_each_kind_of_worker_unchanged(stack, undisturbed, number):
    results, latecomer = await disturb(stack, number)
    assert results == undisturbed and latecomer == undisturbed[1]
    assert stack.replicas("api")[0]["resumes"] > 0


async def test_sigterm_makes_each_kind_of_worker_hand_its_work_back_which_is_no_loss(tiny_model, tiny_stack):
    requests = [chat("hello", 1500, seed) for seed in range(2)]
    with Stack(tiny_model) as stack:
        streams, victims = Streams(stack, requests), [busiest(stack, service) for service in SERVICES]
        await streams.flow()
        for victim in victims:
            os.kill(victim, signal.SIGTERM)
        assert await streams == await Streams(tiny_stack, requests)
        recover(stack, victims)
        assert stack.log.count("exited with status 0") == len(SERVICES)
