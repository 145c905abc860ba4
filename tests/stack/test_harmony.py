"""gpt-oss's channels reach chat, Responses and Messages as reasoning, calls and text, and come back as history.

The model is random. A bias towards "a" opens the analysis channel, a budget closes it, and grammars do the rest.
"""

import json

import anthropic
import pytest
from tokenizers import Tokenizer

from tests.support.family_checkpoints import family_checkpoint
from tests.support.stack import Stack
from tests.support.tool_templates import TOOL_TEMPLATES

pytestmark = pytest.mark.full

MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
COATS = {"type": "object", "properties": {"coats": {"enum": [2], "default": 2}}, "required": ["coats"]}
COATS |= {"additionalProperties": False}
ASK = [{"role": "user", "content": "Paint it."}]
THOUGHT, ANSWER = "aaaa", "Done."


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    model = family_checkpoint(tmp_path_factory.mktemp("model"), "gpt_oss", vocab_size=384)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "chat_template.jinja").write_text(TOOL_TEMPLATES["harmony"])
    with Stack(model) as stack:
        yield stack


@pytest.fixture(scope="module")
def steer(stack):
    (letter,) = stack.request("/tokenize", {"prompt": "a", "add_special_tokens": False})[1]["tokens"]
    return {"logit_bias": {str(letter): 100}, "thinking_token_budget": len(THOUGHT), "seed": 1}


def answering(steer):
    return steer | {"structured_outputs": {"choice": [ANSWER]}}


def prompt_of(stack, **body):
    status, answer = stack.request("/tokenize", {"messages": ASK} | body)
    assert status == 200, answer
    return stack.request("/detokenize", {"tokens": answer["tokens"]})[1]["prompt"]


def test_chat(stack, steer):
    create, tools = stack.client().chat.completions.create, [{"type": "function", "function": {"name": "paint"}}]
    tools[0]["function"]["parameters"] = COATS
    request = {"model": stack.model, "tools": tools, "reasoning_effort": "high", "max_tokens": 200}
    choice = create(**request, messages=ASK, tool_choice="required", extra_body=steer).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, choice.finish_reason) == (THOUGHT, "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("paint", {"coats": 2})

    history = [*ASK, choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Wet."}]
    assert f"analysis<|message|>{THOUGHT}<|end|><|start|>assistant to=functions.paint" in prompt_of(
        stack, messages=history
    )
    chunks = create(**request, messages=history, tool_choice="none", stream=True, extra_body=answering(steer))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == THOUGHT
    assert "".join(delta.content or "" for delta in deltas) == ANSWER


def test_responses(stack, steer):
    responses, tools = stack.client().responses, [{"type": "function", "name": "paint", "parameters": COATS}]
    request = {"model": stack.model, "tools": tools, "reasoning": {"effort": "high"}, "max_output_tokens": 200}
    reasoning, call = responses.create(**request, input=ASK, tool_choice="required", extra_body=steer).output
    assert (reasoning.content[0].text, call.name, json.loads(call.arguments)) == (THOUGHT, "paint", {"coats": 2})

    def answer(*earlier):
        history = [*ASK, *earlier, {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."}]
        with responses.stream(**request, input=history, tool_choice="none", extra_body=answering(steer)) as stream:
            return stream.get_final_response()

    final = answer(reasoning, call)
    assert ([item.type for item in final.output], final.output_text) == (["reasoning", "message"], ANSWER)
    assert final.usage.input_tokens > answer(call).usage.input_tokens + len(THOUGHT)


def test_messages(stack, steer):
    messages = anthropic.Anthropic(base_url=stack.url, api_key="none", max_retries=0).messages
    request = {"model": stack.model, "tools": [{"name": "paint", "input_schema": COATS}], "max_tokens": 200}
    request |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
    first = messages.create(**request, messages=ASK, tool_choice={"type": "any"}, extra_body=steer)
    thinking, call = first.content
    assert (thinking.thinking, call.name, call.input, first.stop_reason) == (THOUGHT, "paint", {"coats": 2}, "tool_use")

    def answer(*earlier):
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Wet."}]}
        history = [*ASK, {"role": "assistant", "content": list(earlier)}, result]
        with messages.stream(
            **request, messages=history, tool_choice={"type": "none"}, extra_body=answering(steer)
        ) as stream:
            return stream.get_final_message()

    final = answer(thinking, call)
    assert (final.content[0].thinking, final.content[1].text, final.stop_reason) == (THOUGHT, ANSWER, "end_turn")

    def prompt_tokens(message):
        return message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)

    assert prompt_tokens(final) > prompt_tokens(answer(call)) + len(THOUGHT)
