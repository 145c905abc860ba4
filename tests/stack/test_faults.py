"""A request that kills, exhausts or hangs a worker harms no other request."""

import asyncio

import openai
import pytest

from tests.support.faults import sitecustomize as faults
from tests.support.faulty_stack import FaultyStack
from tests.support.streams import Streams, chat

MATES = [chat(f"mate {number}", 300, number, logprobs=True) for number in range(5)]


@pytest.fixture(scope="module")
def stack(tiny_model):
    with FaultyStack(tiny_model, "--stall-timeout", 4) as stack:
        yield stack


@pytest.fixture
def beside_mates(stack, tiny_stack):
    """Runs a request among others, checks that they get their usual answers, and returns its own outcome."""

    async def run(request):
        await asyncio.to_thread(stack.wait_until_healthy)
        outcome, *mates = await Streams(stack, [request, *MATES])
        assert mates == await Streams(tiny_stack, MATES)
        return outcome

    return run


def restarts(stack):
    stack.wait_until_healthy()
    return stack.replicas("engine")[0]["restarts"]


async def test_steps_that_run_out_of_memory_shrink_and_change_no_answer(stack, tiny_stack, beside_mates):
    request, before = chat("hello", 40, faults.FITS_IN_SMALL_STEPS), restarts(stack)
    assert [await beside_mates(request)] == await Streams(tiny_stack, [request])
    assert "ran out of memory" in stack.log and restarts(stack) == before


@pytest.mark.parametrize(("seed", "words"), [(faults.NEVER_FITS, "out of memory"), (faults.GIVES_NAN, "NaN")])
async def test_a_request_that_cannot_fit_or_gives_nan_fails_alone_with_no_restart(stack, beside_mates, seed, words):
    before = restarts(stack)
    error = await beside_mates(chat("hello", 40, seed))
    assert isinstance(error, openai.APIError) and words in error.message
    assert restarts(stack) == before


async def test_a_long_step_that_advances_is_no_stall(stack, beside_mates):
    before = restarts(stack)
    assert (await beside_mates(chat("hello", 11, faults.IS_SLOW))).usage[1] == 11
    assert restarts(stack) == before


@pytest.mark.parametrize("seed", [faults.HANGS_ONCE, pytest.param(faults.FREEZES_ONCE, marks=pytest.mark.full)])
async def test_an_engine_that_hangs_is_replaced(stack, tiny_stack, beside_mates, seed):
    request, before = chat("hello", 40, seed), restarts(stack)
    assert [await beside_mates(request)] == await Streams(tiny_stack, [request])
    assert restarts(stack) == before + 1


async def test_an_error_that_poisons_the_cuda_context_ends_the_engine_and_no_stream(stack, tiny_stack, beside_mates):
    request, before = chat("hello", 40, faults.BREAKS_THE_DEVICE_ONCE), restarts(stack)
    assert [await beside_mates(request)] == await Streams(tiny_stack, [request])
    assert "illegal memory access" in stack.log and restarts(stack) == before + 1


@pytest.mark.parametrize(
    ("service", "request_"),
    [
        ("engine", chat("hello", 40, faults.KILLS)),
        ("preprocess", chat(faults.POISON_TEXT, 40, 0)),
        ("detok", chat("hello", 40, 0, stop=[faults.POISON_TEXT])),
    ],
)
async def test_a_request_that_kills_every_worker_it_reaches_fails_alone(beside_mates, service, request_):
    error = await beside_mates(request_)
    assert isinstance(error, openai.APIError) and f"The {service} worker died" in error.message
