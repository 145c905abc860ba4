"""Each request leaves one log line, from which the operator can tell who sent it and what became of it."""

import asyncio

import pytest

from baton_shared.settings.access import AccessSettings
from tests.api.stand_ins import CONTEXT, stand_in_api, until

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}


@pytest.fixture
def lines(caplog):
    caplog.set_level("INFO", "baton_api")
    return lambda: [record for record in caplog.records if record.name == "baton_api.request_log"]


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/chat/completions", CHAT), ("/v1/messages", CHAT), ("/v1/responses", {"input": "hi", "max_tokens": 2})],
)
async def test_the_line_is_found_by_the_responses_id_and_says_who_sent_what_where(lines, path, body):
    async with stand_in_api(access=AccessSettings(api_key=("secret",))) as api:
        answer = await (await api.post(path, "secret", **body)).json()
        await api.http.get("/health")
    [line] = lines()
    start = f"Request {answer['id']} length: POST {path}, key key-1, client 127.0.0.1, model stand-in, engine 0;"
    assert line.message.startswith(f"{start} 2 tokens in (0 cached), 2 out; preprocess ")
    assert (line.fields["status"], line.fields["engine"], line.fields["route"]) == (200, "0", path)


async def test_every_refusal_has_a_line_with_its_cause(lines):
    async with stand_in_api(access=AccessSettings(api_key=("secret",))) as api:
        await api.post(key="hunter2")
        await api.post("/nowhere", "secret")
        await api.post(key="secret", temprature=1)
        await api.post(key="secret", model="other")
        await api.post(key="secret", prompt="x" * (CONTEXT + 1))
    causes = ["missing or wrong", "no route", "Did you mean temperature", "`other`", f"{CONTEXT + 1} tokens"]
    assert [line.fields["status"] for line in lines()] == [401, 404, 400, 404, 400]
    for line, cause in zip(lines(), causes, strict=True):
        assert cause in line.message
        assert "hunter2" not in line.message and "0 tokens in" not in line.message


async def test_a_client_that_leaves_is_logged_with_what_it_had_used(lines):
    async with stand_in_api() as api:
        async with api.post(stream=True, max_tokens=90_000) as response:
            await response.content.readline()
        await until(lines)
    [line] = lines()
    assert (line.fields["outcome"], line.fields["status"]) == ("abort", 499) and line.fields["completion_tokens"]


async def test_a_wait_for_a_dead_engine_shows_in_the_metrics_and_is_not_taken_for_prefill(lines):
    async with stand_in_api() as api:
        await asyncio.to_thread(api.engine.stop)
        await until(lambda: not api.fleet.engines.ready)
        waiting = asyncio.create_task(api.text(max_tokens=1))
        await until(lambda: api.fleet.engines.num_waiting)
        text = await (await api.http.get("/metrics")).text()
        assert 'vllm:num_requests_waiting{engine="none",model_name="stand-in"} 1.0' in text
        api.engine.start()
        await waiting
    fields = lines()[0].fields
    assert fields["queue_seconds"] >= fields["no_engine_seconds"] > 0 and "no engine" in lines()[0].message
