"""Stored and background responses, through OpenAI's client, on API replicas that share a store."""

import asyncio

import openai
import pytest

from baton_api.dialects.responses.entries import decode_progress
from baton_api.store import sqlite
from baton_shared.messages.engine import Generate
from baton_shared.messages.preprocess import Prepare
from baton_shared.settings.access import AccessSettings
from baton_shared.settings.store import StoreSettings
from tests.api.stand_ins import stand_in_api, until
from tests.support.valkey import Valkey

ASKED = {"model": "stand-in", "input": "Hi.", "max_output_tokens": 5}
ENDLESS = ASKED | {"max_output_tokens": 90_000, "background": True}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LEASE_SECONDS", 1.2)
    return StoreSettings(str(tmp_path / "store"))


def last_chat(api):
    turns = api.preprocess.messages(Prepare)[-1].input.turns
    return [(turn.role, "".join(part.text for part in turn.parts)) for turn in turns]


async def read(stream, count=None):
    events = []
    async with stream:
        async for event in stream:
            events.append(event)
            if len(events) == count:
                break
    return events


async def stop(api):
    api.lifecycle.stop()
    await api.running


async def test_a_conversation_goes_on_at_another_replica_and_each_response_can_be_listed_and_deleted(store):
    async with stand_in_api(store=store) as one, stand_in_api(store=store) as other:
        same_id = {"extra_headers": {"X-Request-Id": "mine"}}
        first = await one.client.responses.create(instructions="Be brief.", **ASKED, **same_id)
        responses = other.client.with_options(_extra_kwargs={"_strict_response_validation": True}).responses
        asked = ASKED | same_id | {"input": "More.", "previous_response_id": first.id}
        second = (await read(await responses.create(stream=True, **asked)))[-1].response
        conversation = [("user", "Hi."), ("assistant", first.output_text), ("user", "More.")]
        assert last_chat(other) == conversation and second.previous_response_id == first.id != second.id
        assert [await responses.retrieve(each.id) for each in (first, second)] == [first, second]

        items = [item async for item in responses.input_items.list(second.id, limit=2)]
        assert [(item.role, item.content[0].text) for item in items] == conversation[::-1]
        await responses.create(**ASKED | {"input": [{"type": "item_reference", "id": items[1].id}]})
        assert last_chat(other) == [conversation[1]]

        await one.client.responses.delete(first.id)
        unstored = await responses.create(store=False, **ASKED)
        for gone in (first, unstored):
            with pytest.raises(openai.NotFoundError):
                await responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="No response"):
            await responses.create(**asked)
        await responses.create(**asked | {"previous_response_id": second.id})
        assert last_chat(other)[:3] == conversation


async def test_another_replica_finishes_a_background_response_with_the_events_of_a_calm_run(store):
    asked = ASKED | {"background": True, "stream": True, "max_output_tokens": 400, "top_logprobs": 1}
    async with stand_in_api(store=store) as one, stand_in_api(store=store) as other:
        before = await read(await one.client.responses.create(**asked), count=20)
        await stop(one)
        responses, response_id = other.client.responses, before[0].response.id
        events = before + await read(await responses.retrieve(response_id, stream=True, starting_after=19))
        (resumed,) = other.engine.messages(Generate)
        assert resumed.sampling == one.engine.messages(Generate)[0].sampling
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.type for event in events[:3]] == ["response.created", "response.queued", "response.in_progress"]
        assert events == await read(await responses.retrieve(response_id, stream=True))
        assert events[-1].response == await responses.retrieve(response_id)
        calm = await responses.create(
            **asked | {"background": False, "stream": False}, extra_body={"seed": resumed.sampling.seed}
        )
        assert events[-1].response.output[0].content == calm.output[0].content
        assert "".join(getattr(event, "delta", "") for event in events) == calm.output_text
        await asyncio.wait_for(other.server.admission.idle.wait(), 60)
        assert other.server.admission.bytes.used == 0


async def test_a_background_response_is_not_finished_with_other_weights(store):
    async with stand_in_api(store=store) as one, stand_in_api(store=store) as other:
        other.model.__dict__["fingerprint"] = "newer weights"
        before = await read(await one.client.responses.create(stream=True, **ENDLESS), count=8)
        await stop(one)
        *_, last = await read(await other.client.responses.retrieve(before[0].response.id, stream=True))
        assert last.type == "response.failed" and "weights have changed" in last.response.error.message
        assert not other.engine.messages(Generate)


@pytest.mark.parametrize(
    ("keys_now", "words"), [("{name: b, key: b}", "no longer valid"), ("{name: a, key: a, models: [x]}", "may not use")]
)
async def test_no_replica_takes_over_for_a_key_that_has_lost_its_model(store, tmp_path, keys_now, words):
    (before := tmp_path / "before").write_text("keys: [{name: a, key: a}]")
    (now := tmp_path / "now").write_text(f"keys: [{keys_now}]")
    async with (
        stand_in_api(store=store, access=AccessSettings((), str(before))) as one,
        stand_in_api(store=store, access=AccessSettings((), str(now)), failover_timeout=1) as other,
    ):
        response = await one.client.with_options(api_key="a").responses.create(**ENDLESS)
        await stop(one)
        async with asyncio.timeout(60):
            entries = [entry async for batch in other.server.store.follow(response.id, 1, 60) for entry in batch]
        assert words in decode_progress(entries[-1]).error.message and not other.engine.messages(Generate)


async def test_any_replica_cancels_or_deletes_a_background_response_and_its_engine_lets_go(store):
    async with stand_in_api(store=store) as one, stand_in_api(store=store) as other:
        responses = other.client.responses
        queued, deleted = [await one.client.responses.create(**ENDLESS) for _ in range(2)]
        assert (queued.status, queued.background) == ("queued", True)
        await read(await responses.retrieve(queued.id, stream=True), count=8)
        following = asyncio.create_task(read(await one.client.responses.retrieve(queued.id, stream=True)))
        with pytest.raises(openai.BadRequestError, match="has not ended"):
            await responses.create(previous_response_id=queued.id, **ASKED)
        cancelled = await responses.cancel(queued.id)
        assert cancelled.status == "cancelled" and cancelled == await responses.cancel(queued.id)
        assert "".join(getattr(event, "delta", "") for event in await following) == cancelled.output_text != ""
        await responses.delete(deleted.id)
        await until(lambda: not one.engine.held and one.server.admission.idle.is_set())


async def test_a_response_belongs_to_its_key_which_can_cancel_it_even_at_its_limit(store, tmp_path):
    (keys := tmp_path / "keys").write_text("keys: [{name: a, key: a, max_concurrent_requests: 1}, {name: b, key: b}]")
    async with stand_in_api(store=store, access=AccessSettings(("admin",), str(keys))) as api:
        own = api.client.with_options(api_key="a").responses
        response = await own.create(**ENDLESS)
        for key in ("b", "admin"):
            others = api.client.with_options(api_key=key).responses
            for use in (others.retrieve, others.cancel, others.delete, others.input_items.list):
                with pytest.raises(openai.NotFoundError):
                    await use(response.id)
            with pytest.raises(openai.BadRequestError, match="No response"):
                await others.create(previous_response_id=response.id, **ASKED)
        with pytest.raises(openai.RateLimitError):
            await own.create(**ASKED)
        assert (await own.cancel(response.id)).status == "cancelled"


async def test_bad_requests_are_refused_at_once_and_by_name(store):
    async with stand_in_api(store=store, max_body_bytes=2000, max_input_tokens=1500) as api:
        responses = api.client.responses
        plain = await responses.create(**ASKED | {"input": "a" * 1400})
        reference = {"type": "item_reference", "id": plain.output[0].id}
        for call, words in [
            (responses.create(**ENDLESS | {"input": "a" * 1600}), "--max-input-tokens"),
            (responses.create(**ASKED | {"input": "a" * 900}, previous_response_id=plain.id), "--max-body-bytes"),
            (responses.create(**ASKED | {"input": [reference] * 2}), "a second time"),
            (responses.retrieve(plain.id, stream=True), "background"),
            (responses.retrieve(plain.id, starting_after="last"), "starting_after"),
            (responses.cancel(plain.id), "background"),
            (responses.input_items.list(plain.id, after="nothing"), "input items"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                await call


async def test_with_the_store_off_only_what_needs_it_is_refused():
    async with stand_in_api(store=StoreSettings("off")) as api:
        assert (await api.client.responses.create(store=True, **ASKED)).store is False
        for change in ({"background": True}, {"previous_response_id": "resp_1"}):
            with pytest.raises(openai.BadRequestError, match="--response-store"):
                await api.client.responses.create(**ASKED | change)


async def test_a_full_store_fails_only_the_requests_that_ask_for_it(tmp_path):
    async with stand_in_api(store=StoreSettings(str(tmp_path / "store"), response_store_bytes=1 << 16)) as api:
        responses, asked = api.client.responses, ASKED | {"input": "a" * 70_000}
        assert (await responses.create(**asked)).store is False
        with pytest.raises(openai.InternalServerError, match="is full"):
            await responses.create(store=True, **asked)
        *_, last = await read(await responses.create(store=True, stream=True, **asked))
        assert last.type == "response.failed" and "store is full" in last.response.error.message


async def test_an_outage_of_valkey_fails_only_what_needs_it_and_is_a_pause_in_a_background_stream():
    with Valkey() as valkey:
        async with stand_in_api(store=StoreSettings(valkey.url)) as api:
            responses, asked = api.client.responses, ASKED | {"max_output_tokens": 300, "extra_body": {"seed": 1}}
            stream = await responses.create(background=True, stream=True, **asked)
            events = [await anext(stream) for _ in range(8)]
            valkey.kill()
            calm = await responses.create(**asked)
            assert calm.store is False and await api.text()
            for call in (responses.create(store=True, **ASKED), responses.retrieve(events[0].response.id)):
                with pytest.raises(openai.InternalServerError, match="cannot be used"):
                    await call
            await asyncio.to_thread(valkey.start)
            events += await read(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert events[-1].response.output_text == calm.output_text
