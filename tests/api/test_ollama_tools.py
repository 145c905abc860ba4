"""Tool calls and their results in Ollama's form, as its own client's types read them."""

from types import SimpleNamespace

from ollama import ChatResponse

from baton_api.dialects.ollama.conversation import to_chat
from baton_api.dialects.ollama.fields import OllamaChatBody
from baton_api.dialects.ollama.reply import OllamaReply
from baton_api.generation.events import End, Token
from baton_api.generation.request import Request, SamplingOptions
from baton_api.generation.stats import RequestStats
from baton_api.http.fields import parse_fields
from baton_shared.errors import RequestError
from baton_shared.messages.detok import CallDelta


def reply():
    stats = RequestStats(Request(inputs=[[1]], sampling=SamplingOptions()))
    generation = SimpleNamespace(model=SimpleNamespace(name="m"), stats=stats)
    return OllamaReply(SimpleNamespace(arrived_at=0), generation, OllamaChatBody())


def test_calls_arrive_whole_and_one_that_was_cut_short_is_left_out():
    events = [
        Token(0, 0, "So:", calls=[CallDelta(0, "paint", '{\n  "a"')]),
        Token(0, 0, "", calls=[CallDelta(0, None, ': [\n1, "x\\ny"]}'), CallDelta(1, "wait", "{}")]),
        Token(0, 0, "", calls=[CallDelta(2, "remove", '{"path": "/tm')]),
        End(0, "length"),
    ]
    text, calls, last = map(ChatResponse.model_validate_json, reply().encode(events).splitlines())
    assert (text.message.content, text.message.tool_calls, last.done, last.done_reason) == ("So:", None, True, "length")
    made = [(call.function.name, call.function.arguments) for call in calls.message.tool_calls]
    assert made == [("paint", {"a": [1, "x\ny"]}), ("wait", {})]


def test_a_failure_within_a_stream_is_its_last_line():
    assert reply().fail(RequestError("No engine.", status=503)) == b'{"error":"No engine."}\n'


def test_results_are_paired_with_calls_by_id_then_by_name_then_in_order():
    calls = [{"function": {"name": name, "arguments": {"n": 1}, "index": 0}} for name in ("a", "b", "a")]
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "thinking": "Hm.", "tool_calls": [*calls, calls[0] | {"id": "own"}]},
        {"role": "tool", "content": "4", "tool_call_id": "own"},
        {"role": "tool", "content": "2", "tool_name": "b"},
        {"role": "tool", "content": "1"},
        {"role": "tool", "content": "3", "images": None},
    ]
    tools = [{"type": "function", "function": {"name": "a", "parameters": {"type": "object"}}}]
    body, ignored = parse_fields({"messages": messages, "tools": tools}, OllamaChatBody)
    chat = to_chat(body)
    _, asked, *results = chat.turns
    ids = [call.id for call in asked.tool_calls]
    assert len(set(ids)) == 4 and [ids.index(result.tool_call_id) for result in results] == [3, 1, 0, 2]
    assert (asked.reasoning, asked.tool_calls[0].arguments, chat.tools[0].name) == (
        "Hm.",
        '{"n":1}',
        "a",
    ) and not ignored
