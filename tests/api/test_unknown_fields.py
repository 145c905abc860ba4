"""What becomes of a field that Baton does not know, does not support, or knows by another name, in every dialect."""

import json
from io import BytesIO

import aiohttp
import pytest

from baton_api.http import fields as field_rules
from baton_shared.messages.engine import Generate
from baton_shared.messages.preprocess import Prepare
from tests.api.stand_ins import CONTEXT, stand_in_api

HEADER = "X-Ignored-Fields"
COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "hi"}
BODIES = {
    COMPLETIONS: {"prompt": "hi", "max_tokens": 2},
    CHAT: {"messages": [USER], "max_tokens": 2},
    RESPONSES: {"input": "hi", "max_output_tokens": 2},
    MESSAGES: {"messages": [USER], "max_tokens": 2},
    "/generate": {"inputs": "hi", "parameters": {"max_new_tokens": 2}},
    "/generate_stream": {"inputs": "hi", "parameters": {"max_new_tokens": 2}},
    "/tokenize": {"prompt": "hi"},
}
HINTS = {
    "num_ctx": 8192,
    "keep_alive": "5m",
    "promptCacheKey": "a",
    "cache_prompt": True,
    "chat_id": "a",
    "message_id": "a",
    "tool_ids": ["a"],
    "models": ["a"],
    "usage": {"include": True},
    "verbosity": "low",
    "safeguards": [],
    "id_slot": 0,
    "reasoning_format": "auto",
    "timings_per_token": True,
    "return_progress": True,
    "verbose": True,
}


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(field_rules, "_logged", set())


async def send(api, path, **fields):
    """(status, the header, the body's text)"""
    async with api.http.post(path, json=BODIES[path] | fields) as response:
        return response.status, response.headers.get(HEADER), await response.text()


async def refusal(api, path, **fields):
    status, _, text = await send(api, path, **fields)
    assert status in (400, 422), (path, fields, text)
    return text


async def sampling_of(api, path=CHAT, **fields):
    status, _, text = await send(api, path, stop_token_ids=[97], allowed_token_ids=[97], **fields)
    assert status == 200, text
    return api.engine.messages(Generate)[-1].sampling


async def test_unknown_fields_are_ignored_named_in_a_header_and_logged_once(caplog):
    async with stand_in_api() as api:
        for path in BODIES:
            assert (await send(api, path))[:2] == (200, None)
            assert (await send(api, path, **HINTS))[:2] == (200, ", ".join(HINTS))
        for path in (COMPLETIONS, CHAT, RESPONSES, MESSAGES):
            assert (await send(api, path, stream=True, num_ctx=1, unset=None))[:2] == (200, "num_ctx")
    assert caplog.text.count("the field num_ctx") == 1


async def test_an_unknown_field_is_named_at_any_depth_but_never_within_a_clients_own_json():
    text = {"type": "text", "text": "hi", "colour": "red", "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [text], "weight": 1}] * 2
    tool = {"type": "function", "function": {"name": "f", "parameters": {"anything": 1}, "returns": {}}}
    async with stand_in_api() as api:
        for path in (CHAT, MESSAGES):
            header = (await send(api, path, messages=messages, metadata={"a": 1}))[1]
            assert header == "messages[].weight, messages[].content[].colour"
        assert (await send(api, CHAT, tools=[tool]))[1] == "tools[].function.returns"
        assert (await send(api, "/generate", parameters={"max_new_tokens": 1, "wait": 1}))[1] == "parameters.wait"
        form = aiohttp.FormData({"file": BytesIO(), "vad_filter": "true", "language": "Klingon"})
        async with api.http.post("/v1/audio/transcriptions", data=form) as response:
            assert response.headers[HEADER] == "vad_filter"


async def test_the_header_and_the_log_are_bounded_and_hold_only_text(caplog):
    async with stand_in_api() as api:
        status, header, _ = await send(api, CHAT, **{"a\r\nSet-Cookie: é, b": 1, "long" * 1000: 1})
        assert (status, header) == (200, f"a%0D%0ASet-Cookie%3A%20%C3%A9%2C%20b, {'long' * 16}l")
        for batch in range(10):
            status, header, _ = await send(api, CHAT, **{f"junk_{batch}_{index}": 1 for index in range(1000)})
            assert status == 200 and header.endswith(", ...") and len(header) < 1100
        assert "best_of" in await refusal(api, CHAT, **{f"junk{index}": 1 for index in range(1000)}, best_of=2)
    assert caplog.text.count("Skipping") == field_rules.MAX_LOGGED_NOTICES and "\r" not in caplog.text


async def test_strict_fields_refuses_what_is_otherwise_ignored():
    async with stand_in_api(strict_fields=True) as api:
        for path in BODIES:
            assert (await send(api, path))[0] == 200
            text = await refusal(api, path, usage={})
            assert "usage is not a field" in text and "Did you mean" not in text
        assert "messages[0].weight" in await refusal(api, CHAT, messages=[USER | {"weight": 1}])
        assert (await send(api, CHAT, user="me", prompt_cache_options={}, n_predict=1))[0] == 200


async def test_a_near_misspelling_is_refused_with_the_name_that_was_meant():
    meant = {"temprature": "temperature", "tempreture": "temperature", "max_token": "max_tokens", "topP": "top_p"}
    meant |= {"steram": "stream", "tool": "tools", "Seed": "seed", "response-format": "response_format"}
    async with stand_in_api() as api:
        for path in (CHAT, RESPONSES, MESSAGES):
            for typed, name in meant.items():
                assert f"Did you mean {name}?" in await refusal(api, path, **{typed: 1})
        text = await refusal(api, CHAT, stream_options={"include_usgae": True})
        assert json.loads(text)["error"]["param"] == "stream_options.include_usgae"
        assert "Did you mean max_new_tokens?" in await refusal(api, "/generate", parameters={"max_new_token": 1})
        said = {"role": "assistant", "content": [{"type": "txet", "text": "Hi"}]}
        assert "Did you mean text?" in await refusal(api, MESSAGES, messages=[said])
        assert not api.engine.heard


async def test_a_field_that_would_change_the_answer_is_taken_only_at_a_value_that_does_not():
    changes = {"best_of": 2, "use_beam_search": True, "mirostat": 2, "mm_processor_kwargs": {"a": 1}, "priority": 1}
    neutral = {"best_of": "1", "use_beam_search": False, "mirostat": 0, "mm_processor_kwargs": {}, "vllm_xargs": {}}
    async with stand_in_api() as api:
        for path in (COMPLETIONS, CHAT, RESPONSES, MESSAGES):
            for name, value in changes.items():
                assert f"{name} is not supported" in await refusal(api, path, **{name: value})
            assert (await send(api, path, **neutral, spaces_between_special_tokens=False))[:2] == (200, None)
        for path in (RESPONSES, MESSAGES):
            assert "n is not supported" in await refusal(api, path, n=2)
        assert "parameters.min_p is not supported" in await refusal(api, "/generate", parameters={"min_p": 0.1})


async def test_other_servers_names_and_any_spelling_of_a_number_mean_what_they_mean_there():
    async with stand_in_api() as api:
        for path in (COMPLETIONS, CHAT, MESSAGES):
            for name in ("n_predict", "max_new_tokens", "max_completion_tokens"):
                assert (await sampling_of(api, path, **{name: 7})).max_tokens == 7
            assert (await sampling_of(api, path, max_tokens=-1)).max_tokens == CONTEXT - 2
        sampling = await sampling_of(api, repeat_penalty=1.5, temperature="0.5", max_tokens=3.0, random_seed="4")
        assert (sampling.repetition_penalty, sampling.temperature, sampling.max_tokens) == (1.5, 0.5, 3)
        assert sampling.seed == 4
        assert (await send(api, CHAT, n_predict=1))[1] == "max_tokens"
        for name, value in (("n_predict", -5), ("max_tokens", 2.5), ("temperature", "nan"), ("top_p", "inf")):
            assert json.loads(await refusal(api, CHAT, **{name: value}))["error"]["param"] == name
        assert "temperature" in await refusal(api, "/generate", parameters={"temperature": "nan"})


async def test_every_servers_way_to_ask_for_reasoning_or_a_grammar_reaches_preprocess():
    on, off = ({"enable_thinking": switch, "thinking": switch} for switch in (True, False))
    ways = [
        ({"think": True}, on),
        ({"enable_thinking": False}, off),
        ({"think": "high"}, on | {"reasoning_effort": "high"}),
        ({"reasoning": {"effort": "none"}}, off | {"reasoning_effort": "none"}),
        ({"reasoning": {"enabled": True}}, on),
        ({"thinking": {"type": "enabled"}}, on),
        ({"thinking": True}, on),
        ({"reasoning": False}, off),
        ({"think": True, "chat_template_kwargs": off}, off),
    ]
    async with stand_in_api() as api:
        for path in (CHAT, RESPONSES, MESSAGES):
            for fields, variables in ways:
                await send(api, path, **fields)
                assert api.preprocess.messages(Prepare)[-1].input.template_kwargs == variables
            for fields, kind in (
                ({"json_schema": {}, "grammar": ""}, "json_schema"),
                ({"grammar": 'root ::= "a"'}, "grammar"),
                ({"structured_outputs": {"regex": "a"}}, "regex"),
            ):
                await send(api, path, **fields)
                assert api.preprocess.messages(Prepare)[-1].constraint.kind == kind


async def test_a_suffix_reaches_preprocess_with_its_prompt():
    async with stand_in_api() as api:
        assert (await send(api, COMPLETIONS, suffix="end"))[:2] == (200, None)
        given = api.preprocess.messages(Prepare)[-1].input
        assert (given.text, given.suffix) == ("hi", "end")


async def test_half_an_emoji_in_the_history_becomes_the_replacement_character():
    async with stand_in_api() as api:
        for path in (CHAT, MESSAGES):
            await send(api, path, messages=[{"role": "user", "content": "\ud83d 🦊 \\ud83d \ude00\ud83d"}])
            assert api.preprocess.messages(Prepare)[-1].input.turns[0].parts[0].text == "� 🦊 \\ud83d ��"
