"""The shape of chat's and completions' answers and chunks, which vLLM's clients rely on. The workers are stand-ins."""

from tests.api.stand_ins import Engine, read_events, stand_in_api

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": [{"role": "user", "content": "hi"}]}


async def chunks_of(api, path, **fields):
    async with api.post(path, **(ASK if path == CHAT else {}) | {"max_tokens": 2, "stream": True} | fields) as response:
        return await read_events(response)


async def test_each_choice_ends_in_the_chunk_of_its_last_token_and_every_chunk_has_lists():
    async with stand_in_api() as api:
        for path, logprobs, column in ((CHAT, True, "content"), (COMPLETIONS, 0, "tokens")):
            chunks = await chunks_of(api, path, n=2, logprobs=logprobs, return_token_ids=True)
            for index in range(2):
                own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
                sizes = [(len(it["token_ids"]), len(it["logprobs"][column]), it["finish_reason"]) for it in own]
                assert sizes == [(0, 0, None), (1, 1, None), (1, 1, "length")]


async def test_vllms_own_fields_are_null_when_they_are_unused():
    async with stand_in_api() as api:
        chat = await api.client.chat.completions.create(model="stand-in", max_tokens=1, **ASK)
        [choice] = chat.choices
        assert {chat.prompt_logprobs, chat.prompt_token_ids, chat.prompt_text, chat.kv_transfer_params} == {None}
        assert {choice.token_ids, choice.stop_reason, choice.message.reasoning} == {None}
        [choice] = (await api.client.completions.create(model="stand-in", prompt="hi")).choices
        assert {choice.prompt_logprobs, choice.prompt_token_ids, choice.token_ids} == {None}


async def test_usage_that_was_turned_off_stays_off():
    async with stand_in_api() as api:
        chunks = await chunks_of(api, CHAT, stream_options={"include_usage": False, "continuous_usage_stats": True})
        assert not any("usage" in chunk for chunk in chunks)


async def test_flags_force_usage_into_every_chunk_and_name_tokens_by_id():
    async with stand_in_api(enable_force_include_usage=True, return_tokens_as_token_ids=True) as api:
        for path, counts in ((CHAT, [0, 1, 2, 2]), (COMPLETIONS, [1, 2, 2])):
            chunks = await chunks_of(api, path, stream_options={"include_usage": False})
            assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == counts
        for fields, name in (({}, "token_id:97"), ({"return_tokens_as_token_ids": False}, "a")):
            _, body = await api.complete(logprobs=0, max_tokens=1, allowed_token_ids=[97], **fields)
            assert body["choices"][0]["logprobs"]["tokens"] == [name]


async def test_responses_and_messages_fill_a_silence_with_real_events():
    async with stand_in_api(keep_alive_interval=0.01) as api:
        for path, fields, first in (
            ("/v1/responses", {"input": "hi"}, ["response.created", "response.in_progress", "response.in_progress"]),
            ("/v1/messages", ASK, ["ping"] * 3),
        ):
            api.engine.working.clear()
            async with api.post(path, max_tokens=1, stream=True, **fields) as response:
                names = []
                async for line in response.content:
                    names += line.decode().split()[1:] if line.startswith(b"event:") else []
                    if len(names) == 3:
                        api.engine.working.set()
            assert names[:3] == first and names[-1] in ("response.incomplete", "message_stop")
            assert names.count("response.created") + names.count("message_start") == 1


async def test_the_engine_says_how_many_top_logprobs_a_request_may_have(monkeypatch):
    monkeypatch.setattr(Engine, "max_logprobs", 25)
    async with stand_in_api() as api:
        _, body = await api.complete(logprobs=25, max_tokens=1, allowed_token_ids=list(range(65, 90)))
        assert len(body["choices"][0]["logprobs"]["top_logprobs"][0]) == 25
        status, body = await api.complete(prompt_logprobs=26)
        assert (status, body["error"]["message"]) == (400, "prompt_logprobs may be at most 25 (--max-logprobs).")
