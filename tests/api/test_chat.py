"""Chat through the real stack and the official client, on the real model."""

from collections import defaultdict

import pytest
from openai import BadRequestError

HELLO = [{"role": "user", "content": "Say hello."}]


@pytest.fixture(scope="module")
def chat(smol_stack):
    with smol_stack.client() as client:

        def chat(messages=HELLO, temperature=0, extra=None, **fields):
            return client.chat.completions.create(
                model=smol_stack.model, messages=messages, temperature=temperature, extra_body=extra, **fields
            )

        yield chat


@pytest.fixture(scope="module")
def prompt_of(chat, smol_stack):
    """The text that the model is given, which /tokenize must agree on."""

    def prompt_of(messages, **fields):
        ids = chat(messages, max_tokens=1, extra=fields | {"return_token_ids": True}).prompt_token_ids
        assert smol_stack.request("/tokenize", {"messages": messages} | fields)[1]["tokens"] == ids
        return smol_stack.request("/detokenize", {"tokens": ids})[1]["prompt"]

    return prompt_of


def test_a_streamed_answer_is_the_whole_answer_with_usage_in_a_last_chunk_of_its_own(chat):
    fields = {"logprobs": True, "top_logprobs": 3, "max_tokens": 100}
    whole = chat(**fields)
    [choice] = whole.choices
    assert "hello" in choice.message.content.lower() and "<|im_end|>" not in choice.message.content
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    *chunks, last = chat(**fields, stream=True, stream_options={"include_usage": True})
    parts = [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == "assistant" and parts[-1].finish_reason == "stop"
    assert "".join(part.delta.content or "" for part in parts) == choice.message.content
    assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
    assert last.choices == [] and not any(chunk.usage for chunk in chunks)
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(choice.logprobs.content)
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens > last.usage.prompt_tokens_details.cached_tokens > 0
    for entry in choice.logprobs.content:
        assert bytes(entry.bytes).decode() == entry.token == entry.top_logprobs[0].token
        assert len(entry.top_logprobs) == 3


def test_usage_can_come_with_every_chunk(chat):
    chunks = list(chat(max_tokens=3, stream=True, stream_options={"continuous_usage_stats": True}))
    assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 1, 2, 3]


def test_seeded_choices_differ_from_each_other_repeat_on_a_rerun_and_each_end_once(chat):
    fields = {"n": 4, "seed": 5, "temperature": 1.3, "stop": ["."], "max_tokens": 16}
    texts, endings = defaultdict(str), []
    for chunk in chat(**fields, stream=True):
        [part] = chunk.choices
        texts[part.index] += part.delta.content or ""
        endings += [part.index] if part.finish_reason else []
    assert sorted(endings) == [0, 1, 2, 3] and len(set(texts.values())) == 4
    assert {choice.index: choice.message.content for choice in chat(**fields).choices} == texts


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_the_output_cap_holds(chat, field):
    answer = chat([{"role": "user", "content": "List every number to 900"}], **{field: 4})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (4, "length")


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_chat_is_refused_before_any_event_and_never_trimmed(chat, stream):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "word " * 9000}]
    with pytest.raises(
        BadRequestError, match=r"prompt is too long.* maximum context length is 8192 tokens.* 90\d\d tokens"
    ) as refusal:
        chat(messages, stream=stream)
    assert (refusal.value.param, refusal.value.code) == ("messages", "context_length_exceeded")


@pytest.mark.parametrize("content", ["", [], None])
def test_an_empty_assistant_turn_is_accepted(prompt_of, content):
    messages = [*HELLO, {"role": "assistant", "content": content}, {"role": "user", "content": "well?"}]
    assert "<|im_start|>assistant\n<|im_end|>" in prompt_of(messages)


def test_content_as_a_list_of_parts_is_the_same_as_a_string(prompt_of):
    roles = ["system", "user", "assistant", "user"]
    parts = [{"role": role, "content": [{"type": "text", "text": "blue"}]} for role in roles]
    assert prompt_of(parts) == prompt_of([{"role": role, "content": "blue"} for role in roles])


def test_developer_is_the_same_as_system(prompt_of):
    system, developer = ([{"role": role, "content": "Be brief."}, *HELLO] for role in ("system", "developer"))
    assert prompt_of(developer) == prompt_of(system)


def test_an_answer_is_accepted_back_just_as_it_came(chat, prompt_of):
    message = chat(max_tokens=3).choices[0].message
    assert message.content in prompt_of([*HELLO, message.model_dump(), *HELLO])


def test_the_prompt_can_end_in_the_final_message_or_with_no_new_turn(chat, prompt_of):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "one, two, three, four,"}]
    assert prompt_of(messages, add_generation_prompt=False).endswith("four,<|im_end|>\n")
    assert prompt_of(messages, continue_final_message=True).endswith("four,")
    assert chat(messages, max_tokens=1, extra={"continue_final_message": True}).choices[0].message.content == " five"


def test_a_text_model_refuses_a_picture_by_its_place(chat):
    content = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    with pytest.raises(BadRequestError) as refusal:
        chat([{"role": "user", "content": content}])
    assert refusal.value.param == "messages[0].content[1]"


def test_a_text_model_gets_a_line_of_text_for_a_picture_in_a_tools_result(prompt_of):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    assert "The tool returned an image" in prompt_of([*HELLO, {"role": "assistant", "tool_calls": [call]}, result])


def test_a_history_from_another_api_is_accepted_with_any_role_that_the_template_takes(prompt_of):
    said = [{"type": "thinking", "thinking": "Hm.", "signature": "a"}, {"type": "output_text", "text": "Hello."}]
    prompt = prompt_of([*HELLO, {"role": "assistant", "content": said}, {"role": "ipython", "content": "4"}])
    assert "assistant\nHello.<|im_end|>\n<|im_start|>ipython\n4" in prompt


def test_the_last_message_can_be_echoed_and_the_prompts_text_returned(chat, prompt_of):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "one, two, three, four,"}]
    extra = {"continue_final_message": True, "echo": True, "return_prompt_text": True}
    whole, chunks = (
        chat(messages, max_tokens=1, extra=extra),
        list(chat(messages, max_tokens=1, extra=extra, stream=True)),
    )
    streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert whole.choices[0].message.content == streamed == "one, two, three, four, five"
    assert whole.prompt_text == chunks[0].prompt_text == prompt_of(messages, continue_final_message=True)
    assert "Say hello" not in chat(max_tokens=1, extra={"echo": True}).choices[0].message.content


def test_a_batch_of_conversations_gets_the_answer_and_the_token_count_of_each(chat, smol_stack):
    conversations = [HELLO, [{"role": "user", "content": "Count to three."}]]
    alone = [chat(messages, max_tokens=3) for messages in conversations]
    body = {"messages": conversations, "temperature": 0, "max_tokens": 3}
    choices = smol_stack.request("/v1/chat/completions/batch", body)[1]["choices"]
    assert [each["message"]["content"] for each in choices] == [each.choices[0].message.content for each in alone]
    counted = smol_stack.request("/v1/chat/completions/input_tokens", {"messages": HELLO})[1]
    assert counted["input_tokens"] == alone[0].usage.prompt_tokens


def test_allowed_tools_narrows_what_the_model_may_call(chat):
    tools = [{"type": "function", "function": {"name": name}} for name in ("greet", "sleep")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    answer = chat(tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=40)
    assert [call.function.name for call in answer.choices[0].message.tool_calls] == ["sleep"]
    with pytest.raises(BadRequestError, match="sleep, which is not in tools"):
        chat(tools=tools[:1], tool_choice=choice)
