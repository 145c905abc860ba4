"""No client's connections, uploads or large requests shut another client out of the API."""

import asyncio
import gzip
import json
import random
import resource
from contextlib import suppress

import pytest

from baton_api.generation.generation import MAX_PREPARING
from baton_api.http import body, connections, exchange
from baton_api.http.body import check_shape
from tests.api.stand_ins import stand_in_api, until

HALF_A_HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"


async def connect(api, data=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(api.lifecycle.url.rpartition(":")[2]))
    writer.write(data)
    return reader, writer


async def last_words(reader, writer):
    """What the server sends before it closes the connection."""
    try:
        with suppress(ConnectionError):
            return await reader.read()
        return b""
    finally:
        writer.close()


async def test_a_connection_with_no_whole_head_is_closed_and_one_between_requests_is_not(monkeypatch):
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.3)
    live = b"GET /live HTTP/1.1\r\nHost: x\r\n\r\n"
    async with stand_in_api() as api:
        reader, writer = await connect(api, live)
        await reader.readuntil(b"}")
        for each in [await connect(api), await connect(api, HALF_A_HEAD)]:
            assert await last_words(*each) == b""
        writer.write(live)
        await reader.readuntil(b"}")
        writer.write(HALF_A_HEAD)
        assert await last_words(reader, writer) == b""


@pytest.mark.parametrize("sent", [b"", HALF_A_HEAD, HALF_A_HEAD + b"Content-Length: 9\r\n\r\n{"])
async def test_more_idle_connections_than_open_files_cost_no_stream_and_no_probe(monkeypatch, sent):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (40, 40))
    monkeypatch.setattr(connections, "GRACE_SECONDS", 0.1)
    async with stand_in_api() as api, api.post(stream=True, max_tokens=90_000) as stream:
        idle = [await connect(api, sent) for _ in range(60)]
        assert (await api.http.get("/health")).status == 200
        assert await last_words(*idle[0]) == b""
        assert api.engine.pending == 1 and await stream.content.readline()
        for _, writer in idle:
            writer.close()


async def test_unfinished_heads_are_bounded_each_and_in_all(monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNFINISHED_BYTES", 1_000_000)
    header = b"Cookie: " + b"x" * 60_000 + b"\r\n"
    async with stand_in_api() as api:
        assert await last_words(*await connect(api, HALF_A_HEAD + header * 16)) in (connections.TOO_LARGE, b"")
        small = await connect(api, HALF_A_HEAD)
        large = [await connect(api, HALF_A_HEAD + header * 5) for _ in range(4)]
        await until(lambda: any(reader.at_eof() or reader.exception() for reader, _ in large))
        small[1].write(b'Content-Length: 15\r\n\r\n{"prompt": "a"}')
        assert b" 200 " in await small[0].readline()
        for _, writer in (small, *large):
            writer.close()


async def test_uploads_that_stall_shut_nobody_out_and_a_trickle_does_not_keep_them(monkeypatch):
    zipped = gzip.compress(b" " * 480_000)[:-8]
    head = HALF_A_HEAD + b"Content-Encoding: gzip\r\nContent-Length: 99999\r\n\r\n"
    async with stand_in_api(max_held_bytes=1_000_000) as api:
        stalled = [await connect(api, head + zipped) for _ in range(2)]
        await until(lambda: api.server.admission.bytes.used > 900_000)
        assert await api.text(user="x" * 100_000)
        for _, writer in stalled:
            writer.close()

        monkeypatch.setattr(exchange, "UPLOAD_SILENCE_SECONDS", 0.3)
        reader, writer = await connect(api, HALF_A_HEAD + b"Content-Length: 99999\r\n\r\n")
        reply = asyncio.create_task(reader.readline())
        while not reply.done():
            writer.write(b" ")
            await asyncio.sleep(0.02)
        assert b" 408 " in reply.result()
        writer.close()


async def test_a_request_that_takes_every_sequence_leaves_room_for_a_small_one():
    async with stand_in_api(max_concurrent_sequences=64) as api:
        api.engine.working.clear()
        large = asyncio.create_task(api.text(n=64, max_tokens=1))
        await until(lambda: api.engine.pending == 64)
        assert (await api.complete(n=32))[0] == 429
        small = asyncio.create_task(api.text())
        await until(lambda: api.engine.pending == 65)
        api.engine.working.set()
        assert await large and await small


async def test_preprocess_holds_only_a_few_copies_of_the_schema_of_many_prompts():
    async with stand_in_api() as api:
        api.preprocess.working.clear()
        batch = asyncio.create_task(api.complete(prompt=["a"] * 200, max_tokens=1, guided_regex="a+"))
        await until(lambda: api.preprocess.pending >= MAX_PREPARING)
        await api.text(prompt=[1])  # The loop has had many turns by now.
        assert api.preprocess.pending == MAX_PREPARING
        api.preprocess.working.set()
        assert len((await batch)[1]["choices"]) == 200


@pytest.mark.parametrize("field", ["metadata", "logit_bias", "chat_template_kwargs"])
async def test_a_body_of_very_many_fields_is_refused_unparsed_or_counted_as_what_it_becomes(field):
    async with stand_in_api(max_held_bytes=8_000_000) as api:
        for count, status, words in ((300_001, 413, "field names"), (100_000, 400, "--max-held-bytes")):
            answer = await api.complete(**{field: dict.fromkeys(range(count), 1)})
            assert answer[0] == status and words in answer[1]["error"]["message"]


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 1 << 20])
def test_what_stands_in_strings_is_not_counted_wherever_a_slice_ends(monkeypatch, slice_bytes):
    monkeypatch.setattr(body, "SLICE_BYTES", slice_bytes)
    monkeypatch.setattr(body, "LARGE_BODY_BYTES", 0)
    rng = random.Random(0)
    texts = ["".join(rng.choices('\\"[{,]}a', k=rng.randrange(6))) for _ in range(300)]
    assert check_shape(json.dumps(texts).encode()) == check_shape(json.dumps([""] * 300).encode())
