"""Requests outlive workers that die, drain or stall."""

import asyncio
import logging
import time

import pytest

from baton_shared.messages.detok import Detokenize
from baton_shared.messages.engine import Generate
from baton_shared.messages.session import GiveUp, Profile
from baton_shared.settings.links import LinkSettings
from tests.api.stand_ins import read_events, stand_in_api, until

LONG = {"max_tokens": 60, "n": 2, "logprobs": 2}


def by_choice(events):
    """Each choice's chunks in order, since the choices may interleave in any way."""
    return sorted((event["choices"][0] for event in events), key=lambda choice: choice["index"])


def generated(engine):
    return max((len(message.output_ids) for message in engine.held.copy().values()), default=0)


async def stream(api, **fields):
    async with api.post(stream=True, **fields) as response:
        assert response.status == 200
        return await read_events(response)


@pytest.mark.parametrize("victim", ["engine", "detok"])
async def test_a_stream_outlives_a_worker_and_is_unchanged(victim):
    async with stand_in_api() as api:
        undisturbed = await stream(api, **LONG)
        worker = getattr(api, victim)
        worker.dies_on = lambda _: not worker.deaths and (generated(api.engine) >= 10 or not api.engine.held)
        assert by_choice(await stream(api, **LONG)) == by_choice(undisturbed)
        assert worker.deaths == 1
        assert (await api.replicas(victim))[0]["restarts"] == 1


async def test_a_resumed_sequence_keeps_its_drawn_seed_and_its_frames_and_is_not_prepared_again():
    async with stand_in_api() as api:
        api.engine.dies_on = lambda message: not api.engine.deaths and len(message.output_ids) == 5
        content = [{"type": "image_url", "image_url": {"url": "data:,pixels"}}]
        messages = [{"role": "user", "content": content}]
        await api.client.chat.completions.create(model="stand-in", messages=messages, max_tokens=10)
        (first, frames), (second, frames_again) = api.engine.heard
        assert first.sampling == second.sampling and first.prompt == second.prompt
        assert frames == frames_again == [b"data:,pixels"]
        assert sum("pixels" in repr(message) for message, _ in api.preprocess.heard) == 1


async def test_a_draining_engine_hands_its_streams_to_another_and_that_is_no_death():
    async with stand_in_api(engines=3) as api:
        undisturbed = await api.text(max_tokens=20)
        for engine in api.engines:
            engine.working.clear()
        answer = asyncio.create_task(api.text(max_tokens=20))
        for _ in range(2):
            await until(lambda: any(engine.held and engine.worker.state == "ready" for engine in api.engines))
            holder = next(engine for engine in api.engines if engine.held)
            holder.worker.drain()
            await until(holder.worker.drained.is_set)
        for engine in api.engines:
            engine.working.set()
        assert await answer == undisturbed
        assert not any(message.isolate for engine in api.engines for message in engine.messages(Generate))


async def restart(api, engine, **changes):
    vars(engine).update(changes)
    replica = api.fleet.engines.replicas[engine.address]
    restarts = replica.restarts
    engine.kill()
    await until(lambda: replica.restarts > restarts and replica.state == "ready")


async def test_unlike_engines_are_warned_of_and_a_stream_resumes_on_one_like_its_first(caplog):
    async with stand_in_api(engines=3) as api:
        first, unlike, like = api.engines
        await restart(api, unlike, profile=Profile({"--quantization": "int8"}))
        assert "engine 1 differs from engine 0 in --quantization (int8 against None)" in caplog.text
        assert [each["settings"] for each in await api.replicas("engine")] == [{}, {"--quantization": "int8"}, {}]
        await asyncio.gather(asyncio.to_thread(unlike.stop), asyncio.to_thread(like.stop))
        await until(lambda: len(api.fleet.engines.ready) == 1)
        async with api.post(stream=True, max_tokens=50_000, n=8):
            unlike.start(), like.start()
            await until(lambda: len(api.fleet.engines.ready) == 3)
            first.kill(restart=False)
            await until(lambda: like.pending + unlike.pending == 8)
            assert like.pending == 8


async def test_an_answer_that_no_engine_has_room_to_resume_ends_with_length_and_its_held_back_text():
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 50_000, "stream": True}
    requests = [
        ("/v1/completions", {"max_tokens": 50_000, "stop": "?"}),
        ("/v1/completions", {"max_tokens": 50_000, "stream": True, "logprobs": 1}),
        ("/v1/chat/completions", chat),
        ("/v1/messages", chat),
        ("/generate_stream", {"inputs": "hi", "parameters": {"max_new_tokens": 50_000, "details": True}}),
    ]

    async def read(path, body):
        async with api.post(path, **body) as response:
            return await response.text()

    def all_read():
        texts = sum(len(job.token_ids) for call in api.detok.messages(Detokenize) for job in call.jobs)
        return texts == sum(len(each.output_ids) for each in api.engine.held.values())

    async with stand_in_api() as api:
        answers = asyncio.gather(*(read(*request) for request in requests))
        await until(lambda: [len(each.output_ids) > 10 for each in api.engine.held.copy().values()] == [True] * 5)
        api.engine.working.clear()
        await until(all_read)
        await restart(api, api.engine, context=8)
        for text in await answers:
            assert "(held back)" in text and '"error"' not in text
            assert '"finish_reason":"length"' in text or '"stop_reason":"max_tokens"' in text


async def test_a_draining_detok_gets_no_new_calls():
    async with stand_in_api(failover_timeout=0.1) as api:
        api.detok.worker.drain()
        await until(lambda: not api.fleet.detok.ready)
        assert (await api.complete())[0] == 503
        assert not api.detok.heard


async def test_requests_wait_for_the_first_workers_with_keep_alive_comments():
    async with stand_in_api(start=False, keep_alive_interval=0.05) as api:
        whole = asyncio.create_task(api.text())
        async with api.post(stream=True) as response, api.http.get("/health") as health, api.http.get("/live") as live:
            assert (health.status, live.status) == (503, 200)
            assert [entry["state"] for entry in await api.replicas("engine")] == ["down"]
            assert await response.content.readline() == b": keep-alive\n"
            for worker in api.workers:
                worker.start()
            assert "".join(choice["text"] for choice in by_choice(await read_events(response))) == await whole


async def test_past_the_failover_timeout_a_request_ends_in_a_clear_error():
    async with stand_in_api(failover_timeout=0.2) as api:
        async with api.post(stream=True, max_tokens=50_000) as response:
            api.engine.kill(restart=False)
            assert "--failover-timeout" in (await read_events(response))[-1]["error"]["message"]
        async with api.post(stream=True) as response:
            assert response.status == 503 and response.headers["Retry-After"]


async def test_a_worker_that_makes_no_progress_is_given_up_and_its_work_moves():
    async with stand_in_api(engines=2, links=LinkSettings(stall_timeout=3)) as api:
        for engine in api.engines:
            engine.working.clear()
        answer = asyncio.create_task(api.text())
        await until(lambda: any(engine.held for engine in api.engines))
        healthy, stalled = sorted(api.engines, key=lambda engine: engine.pending)
        healthy.working.set()
        assert len(await answer) == 16
        await until(lambda: stalled.messages(GiveUp))
        assert not healthy.messages(GiveUp)


async def test_a_pause_of_the_api_itself_is_not_held_against_a_worker():
    async with stand_in_api(links=LinkSettings(stall_timeout=3)) as api:
        answer = asyncio.create_task(api.text())
        time.sleep(3.5)  # This stops the API's event loop, but not the workers' threads.
        assert len(await answer) == 16
        assert not any(worker.messages(GiveUp) for worker in api.workers)


POISONS = {
    "engine": lambda message: message.prompt.token_ids == list(b"poison"),
    "preprocess": lambda message: getattr(message.input, "text", "") == "poison",
    "detok": lambda message: any(ord("!") in job.token_ids for job in message.jobs),
}


@pytest.mark.parametrize("service", POISONS)
async def test_a_poison_request_fails_alone(service, caplog):
    async with stand_in_api() as api:
        expected = [await api.text(seed=seed, max_tokens=30) for seed in range(4)]
        worker = getattr(api, service)
        worker.dies_on = POISONS[service]
        worker.working.clear()
        poison = asyncio.ensure_future(api.post(prompt="poison", allowed_token_ids=[ord("!")], stop="?"))
        await until(lambda: worker.held)
        mates = asyncio.gather(*(api.text(seed=seed, max_tokens=30, stop="?") for seed in range(4)))
        await until(lambda: api.server.admission.requests.used == 5)
        worker.working.set()
        async with await poison as response:
            assert response.status == 500 and response.headers["X-Should-Retry"] == "false"
            assert (await response.json())["error"]["code"] == "poison_request"
        assert await mates == expected
        assert worker.deaths == 4
        assert all(len(call.jobs) == 1 for call in api.detok.messages(Detokenize) if call.isolate)
        assert sum(record.levelno == logging.WARNING and "given up" in record.message for record in caplog.records) == 1


async def test_deaths_outside_an_isolated_step_are_never_held_against_a_request():
    async with stand_in_api() as api:
        api.engine.working.clear()
        answer = asyncio.create_task(api.text())
        for deaths in range(6):
            await until(lambda: api.engine.deaths == deaths and api.engine.held)  # noqa: B023
            api.engine.kill()
        await until(lambda: api.engine.deaths == 6)
        api.engine.working.set()
        assert len(await answer) == 16
        assert [message.isolate for message in api.engine.messages(Generate)] == [False, False] + [True] * 5


@pytest.mark.parametrize(("fatal_positions", "status"), [(5, 200), (6, 500)])
async def test_a_request_that_advances_between_the_deaths_that_it_causes_is_allowed_three(fatal_positions, status):
    async with stand_in_api() as api:
        api.engine.dies_on = lambda message: fatal_positions > api.engine.deaths == len(message.output_ids) - 1
        assert (await api.complete())[0] == status
