"""A request that is at fault gets a 4xx that says why."""

import gzip
import json

import pytest

from baton_shared.messages.preprocess import MediaPart, TextPart, ToolCall
from baton_shared.model.folder import ModelFolder
from baton_shared.model.pooling import PoolingConfig
from tests.api.stand_ins import stand_in_api

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
USER = {"role": "user", "content": "hi"}

BAD_FIELDS = [
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": [[1, 2.5]]}, "prompt[0][1]"),
    (COMPLETIONS, {"prompt": ["a"] * 65_537}, "prompt"),
    (COMPLETIONS, {"temperature": -1}, "temperature"),
    (COMPLETIONS, {"temperature": 10**400}, "temperature"),
    (COMPLETIONS, {"temperature": "hot"}, "temperature"),
    (COMPLETIONS, {"top_p": 1.1}, "top_p"),
    (COMPLETIONS, {"top_k": -2}, "top_k"),
    (COMPLETIONS, {"typical_p": 0}, "typical_p"),
    (COMPLETIONS, {"repetition_penalty": 0}, "repetition_penalty"),
    (COMPLETIONS, {"presence_penalty": 3}, "presence_penalty"),
    (COMPLETIONS, {"seed": 2**64}, "seed"),
    (COMPLETIONS, {"n": 0}, "n"),
    (COMPLETIONS, {"n": 10**30}, "n"),
    (COMPLETIONS, {"n": True}, "n"),
    (COMPLETIONS, {"max_tokens": -2}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    (COMPLETIONS, {"min_tokens": 10**30}, "min_tokens"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"prompt_logprobs": 10**30}, "prompt_logprobs"),
    (COMPLETIONS, {"logprob_token_ids": [1]}, "logprob_token_ids"),
    (COMPLETIONS, {"logprob_token_ids": [256], "logprobs": 0}, "logprob_token_ids"),
    (COMPLETIONS, {"bad_words": [""]}, "bad_words[0]"),
    (COMPLETIONS, {"thinking_token_budget": -2}, "thinking_token_budget"),
    (COMPLETIONS, {"logit_bias": {"word": 1}}, "logit_bias"),
    (COMPLETIONS, {"logit_bias": {"1": 101}}, "logit_bias"),
    (COMPLETIONS, {"allowed_token_ids": []}, "allowed_token_ids"),
    (COMPLETIONS, {"allowed_token_ids": [0], "min_tokens": 1}, "allowed_token_ids"),
    (COMPLETIONS, {"stop": ["a"] * 65}, "stop"),
    (COMPLETIONS, {"stop": "a" * 1025}, "stop"),
    (COMPLETIONS, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    (COMPLETIONS, {"suffix": "end", "echo": True}, "suffix"),
    (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
    (COMPLETIONS, {"temprature": 0}, "temprature"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "a\nb", "content": "hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [USER, {"role": "user"}]}, "messages[1].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "messages[0].content[0].type"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    (CHAT, {"chat_template_kwargs": {"a": [10**30]}}, "chat_template_kwargs"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    ("/tokenize", {"prompt": "a", "messages": [USER]}, "prompt"),
    ("/detokenize", {"tokens": [256]}, "tokens"),
]
BAD_BODIES = [
    (b"", 400, "JSON"),
    (b"[]", 400, "object"),
    (b'{"prompt": "a", "temperature": NaN}', 400, "NaN"),
    (b'{"prompt": "a", "temperature": 1e999}', 400, "range"),
    (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", 400, "range"),
    (b'{"prompt": "\\ud83d", "temperature": NaN}', 400, "NaN"),
    (b'{"prompt": "\xff"}', 400, "UTF-8"),
    (b'{"prompt": "a", "metadata": {"a": ' + b"[" * 63 + b"]" * 63 + b"}}", 400, "64 levels"),
    (b"[" * 1_000_000, 400, "64 levels"),
    (b'"' + b'\\"' * 1_100_000, 400, "JSON"),
    (b'{"prompt": [' + b"1," * 2_000_000 + b"1]}", 413, "JSON values"),
    (b" " * 5_000_001, 413, "--max-body-bytes"),
]


async def error_of(request):
    async with request as response:
        error = (await response.json())["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return response.status, error


async def test_a_bad_field_gets_a_400_that_names_it_and_reaches_no_engine():
    async with stand_in_api() as api:
        for path, fields, param in BAD_FIELDS:
            good = {COMPLETIONS: {"prompt": "hi", "stream": True}, CHAT: {"messages": [USER]}}.get(path, {})
            status, error = await error_of(api.http.post(path, json=good | fields))
            assert (status, error["param"]) == (400, param), error
            assert param in error["message"]
        assert not api.engine.heard


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_a_bad_body_gets_a_4xx_that_says_why():
    async with stand_in_api(max_body_bytes=5_000_000) as api:
        for body, expected, words in BAD_BODIES:
            status, error = await error_of(api.http.post(COMPLETIONS, data=body))
            assert status == expected and words in error["message"], error
        zipped = {"Content-Encoding": "gzip"}
        assert (await error_of(api.http.post(COMPLETIONS, data=gzip.compress(b" " * 6_000_000), headers=zipped)))[
            0
        ] == 413
        assert await api.text()


async def test_brackets_in_text_and_a_bom_are_no_fault():
    async with stand_in_api() as api:
        body = b"\xef\xbb\xbf" + json.dumps({"prompt": '\\"[{' * 200}).encode()
        async with api.http.post(COMPLETIONS, data=body) as response:
            assert (await response.json())["usage"]["prompt_tokens"] == 800


async def test_a_wrong_model_route_or_method_is_explained():
    async with stand_in_api() as api:
        status, error = await error_of(api.post(model="gpt-4"))
        assert (status, error["code"]) == (404, "model_not_found") and "stand-in" in error["message"]
        assert (await error_of(api.post("/v1/nothing")))[0] == 404
        status, error = await error_of(api.http.get(CHAT))
        assert status == 405 and "POST" in error["message"]


async def test_media_and_tool_calls_reach_preprocess_in_its_own_terms():
    content = [
        {"type": "text", "text": "look"},
        {"type": "image_url", "image_url": {"url": "data:,a", "detail": "low"}},
        {"type": "audio_url", "audio_url": {"url": "data:,b"}},
        {"type": "input_audio", "input_audio": {"data": "QQ==", "format": "wav"}},
    ]
    call = {"id": "c1", "type": "function", "function": {"name": "paint", "arguments": "{}"}}
    messages = [{"role": "user", "content": content}, {"role": "assistant", "tool_calls": [call]}]
    async with stand_in_api() as api:
        await api.client.chat.completions.create(model="stand-in", messages=messages, max_tokens=1)
        asked, called = api.preprocess.heard[-1][0].input.turns
    assert asked.parts == [
        TextPart("look"),
        MediaPart("image", "data:,a", "messages[0].content[1]", low_detail=True),
        MediaPart("audio", "data:,b", "messages[0].content[2]"),
        MediaPart("audio", "data:;base64,QQ==", "messages[0].content[3]"),
    ]
    assert (called.parts, called.tool_calls) == ([], [ToolCall("c1", "paint", "{}")])


async def test_what_each_prompt_of_a_batch_copies_counts_against_the_bytes_held():
    long = "a" * 2000
    async with stand_in_api(max_held_bytes=100_000) as api:
        for path, fields in (
            (COMPLETIONS, {"prompt": ["a"] * 100, "suffix": long}),
            (f"{CHAT}/batch", {"messages": [[USER]] * 100, "chat_template_kwargs": {"a": long}}),
        ):
            status, error = await error_of(api.post(path, max_tokens=1, **fields))
            assert (status, error["code"]) == (400, "request_too_large")


async def test_a_prompt_that_is_asked_for_with_token_ids_is_refused(monkeypatch):
    pooling = PoolingConfig("embed", ("mean",), "none", prompts={"query": "q: "}, default_prompt="d: ")
    monkeypatch.setattr(ModelFolder, "pooling", pooling)
    async with stand_in_api() as api:
        assert (await api.post("/v1/embeddings", input=[[5]])).status == 200  # The default is not asked for.
        refused = await api.post("/v1/embeddings", input=["a", [5]], input_type="query")
        assert (refused.status, (await refused.json())["error"]["param"]) == (400, "input[1]")
