"""The API's limits on what it holds, and clients that leave or stop reading."""

import asyncio
import json
import resource
import socket

import aiohttp
import pytest

from baton_api.dialects.openai.completions import CompletionReply
from baton_api.main import _allow_many_connections
from baton_shared.messages.detok import Detokenize
from baton_shared.messages.engine import Generate
from baton_shared.messages.session import Cancel
from baton_shared.settings.links import LinkSettings
from tests.api.stand_ins import read_events, stand_in_api, until

ENDLESS = {"max_tokens": 90_000}


def holds_nothing(api):
    admission = api.server.admission
    return not (admission.requests.used or admission.sequences.used or admission.bytes.used or api.engine.held)


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"max_concurrent_requests": 2}, {}),
        ({"max_concurrent_sequences": 7}, {"n": 3}),
        ({"max_held_bytes": 25_000}, {"user": "x" * 10_000, "max_tokens": 1}),
    ],
)
async def test_admission_bounds_requests_sequences_and_bytes(settings, fields):
    async with stand_in_api(**settings) as api:
        api.engine.working.clear()
        admitted = asyncio.gather(api.text(**fields), api.text(**fields))
        await until(lambda: api.engine.pending == 2 * fields.get("n", 1))
        async with api.post(stream=True, **fields) as refused, api.http.get("/health") as health:
            assert (refused.status, refused.headers["Retry-After"], health.status) == (429, "1", 200)
            assert next(iter(settings)).replace("_", "-") in (await refused.json())["error"]["message"]
        api.engine.working.set()
        await admitted
        assert await api.text(**fields)


async def test_a_request_that_could_never_be_admitted_is_not_told_to_retry():
    async with stand_in_api(max_concurrent_sequences=4) as api:
        assert (await api.complete(n=5))[0] == 400


@pytest.mark.parametrize("fields", [{"logit_bias": dict.fromkeys(range(256), 1)}, {"allowed_token_ids": [97] * 512}])
async def test_the_options_that_an_engine_holds_for_each_choice_count_once_for_each(fields):
    async with stand_in_api(max_held_bytes=200_000) as api:
        assert (await api.complete(n=2, max_tokens=1, **fields))[0] == 200
        assert (await api.complete(n=20, max_tokens=1, **fields))[1]["error"]["code"] == "request_too_large"


def test_the_limit_on_open_files_rises_as_far_as_macos_allows(monkeypatch):
    limits = [(256, resource.RLIM_INFINITY)]

    def set_limit(_, pair):
        if pair[0] > 24_576:
            raise ValueError("not allowed to raise maximum limit")
        limits.append(pair)

    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", set_limit)
    _allow_many_connections()
    assert limits[-1][0] == 10_240


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["preprocess", "queued", "running"])
async def test_a_client_that_leaves_frees_all_its_work(stream, stage, caplog):
    async with stand_in_api() as api:
        worker = api.preprocess if stage == "preprocess" else api.engine
        if stage != "running":
            worker.working.clear()

        async def read():
            async with api.post(stream=stream, n=3, prompt=["a", "b"], **ENDLESS) as response:
                await response.read()

        client = asyncio.create_task(read())
        await until(lambda: worker.pending >= 2 and (stage != "running" or api.detok.heard))
        client.cancel()
        await until(lambda: holds_nothing(api) and not worker.held)
        assert not caplog.records


async def test_a_client_that_stops_reading_costs_no_detok_work_delays_nobody_and_is_dropped_in_the_end():
    async with stand_in_api(keep_alive_interval=0.05, send_timeout=600) as api:
        api.engine.step_seconds = 0
        body = json.dumps({"prompt": "hi", "stream": True, "logprobs": 20, **ENDLESS})
        with socket.socket() as stuck:
            stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            stuck.connect(("127.0.0.1", int(api.lifecycle.url.rsplit(":", 1)[1])))
            stuck.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )

            def unread():
                calls = api.detok.messages(Detokenize)
                return api.fleet.engines.generated_tokens - sum(len(j.token_ids) for c in calls for j in c.jobs)

            await until(lambda: unread() > 5000)
            assert len(await api.text()) == 16
            object.__setattr__(api.server.settings, "send_timeout", 0.1)
            await until(lambda: holds_nothing(api))
            assert unread() > 0


@pytest.mark.parametrize("n", [1, 2])
async def test_logprobs_that_wait_for_a_reader_count_and_end_their_stream_at_the_limit(n):
    async with stand_in_api(max_held_bytes=1_000_000) as api:
        api.engine.step_seconds = 0
        api.detok.working.clear()  # As for a client that stops reading, the tokens wait in their sequence.
        posting = asyncio.ensure_future(api.post(stream=True, logprobs=20, n=n, **ENDLESS))
        await until(lambda: len(api.engine.messages(Cancel)) == n)
        assert 990_000 < api.server.admission.bytes.used <= 1_000_000
        api.detok.working.set()
        async with await posting as response:
            *tokens, last = await read_events(response)
        assert len(tokens) > 64 and "--max-held-bytes" in last["error"]["message"]
        await until(lambda: holds_nothing(api))


async def test_the_tokens_of_a_text_count_while_they_are_sent():
    async with stand_in_api(max_held_bytes=100_000) as api, api.post("/tokenize", prompt="x" * 1000) as response:
        assert (await response.json())["error"]["code"] == "request_too_large"


@pytest.fixture
def large_answer(monkeypatch):
    """Far more than the kernel's socket buffers take."""
    text = "x" * (32 << 20)
    monkeypatch.setattr(CompletionReply, "response_fields", lambda *_: {"choices": [{"text": text}]})
    return text


async def test_a_large_answer_counts_until_it_is_read_and_a_drain_waits_for_it(large_answer):
    async with stand_in_api() as api:
        async with api.post() as response:
            api.lifecycle.drain()
            await until(lambda: api.server.draining)
            assert api.server.admission.requests.used == 1 and response.headers["X-Request-Id"]
            assert (await response.json())["choices"][0]["text"] == large_answer
        await api.running


async def test_a_large_answer_that_nobody_reads_is_dropped(large_answer, caplog):
    async with stand_in_api(send_timeout=0.1) as api, api.post() as response:
        await until(lambda: holds_nothing(api))
        with pytest.raises(aiohttp.ClientError):
            await response.read()
    assert not caplog.records


async def test_the_tokens_of_one_step_share_a_detok_call_and_each_is_one_event():
    async with stand_in_api() as api:
        api.engine.working.clear()

        async def stream():
            async with api.post(stream=True, prompt=[1, 2], max_tokens=20) as response:
                return [len(event["choices"][0]["text"]) for event in await read_events(response)]

        streams = asyncio.gather(*(stream() for _ in range(32)))
        await until(lambda: api.engine.pending == 32)
        api.engine.working.set()
        assert await streams == [[1] * 20] * 32
        assert len(api.detok.heard) <= 20
        assert not any(hasattr(message.input, "text") for message, _ in api.preprocess.heard)


async def test_a_generation_with_no_text_is_ended_and_both_client_and_log_are_told(caplog):
    async with stand_in_api() as api:
        api.engine.step_seconds = 0
        async with api.post(stream=True, allowed_token_ids=[7], **ENDLESS) as response:
            *tokens, last = await read_events(response)
        assert len(tokens) == 256 and last["error"]["code"] == "no_text"
        assert "256 tokens in a row with no text" in caplog.text
        assert (await api.complete(allowed_token_ids=[7], **ENDLESS))[1] == last
        await until(lambda: holds_nothing(api))
        assert await api.text(allowed_token_ids=[7], max_tokens=300, ignore_eos=True) == ""


async def test_a_drain_finishes_the_streams_in_flight_and_takes_no_new_connection():
    async with stand_in_api() as api:
        async with api.post(stream=True, max_tokens=200) as response:
            api.engine.working.clear()
            api.lifecycle.drain()
            await until(lambda: api.server.draining)
            with pytest.raises(aiohttp.ClientConnectionError):
                await api.complete()
            api.engine.working.set()
            assert len(await read_events(response)) == 200
        await api.running


async def test_a_stream_that_outlasts_the_grace_period_is_told_why_it_ends():
    async with stand_in_api(links=LinkSettings(shutdown_grace=0.1)) as api:
        async with api.post(stream=True, **ENDLESS) as response:
            api.lifecycle.drain()
            assert (await read_events(response))[-1]["error"]["code"] == "shutting_down"
        assert len(api.engine.messages(Generate)) == 1
