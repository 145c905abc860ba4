"""What outlives the API's death under `baton serve`: the port, stored responses, adapters and Baton's own clients."""

import json
import socket
import subprocess
from functools import partial
from itertools import islice

import openai
import pytest

from tests.support.adapters import peft_adapter
from tests.support.faulty_stack import FaultyStack
from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.media_files import image_part, square
from tests.support.stack import BATON, PATIENCE, LoneApi, Stack, clean_environment, wait_for
from tests.support.valkey import Valkey


@pytest.fixture(scope="module")
def stack(tiny_model):
    with FaultyStack(tiny_model, "--allow-runtime-lora") as stack:
        yield stack


def asked(stack, **fields):
    return {
        "model": stack.model,
        "input": "Hello",
        "max_output_tokens": 100,
        "extra_body": {"seed": 1, "ignore_eos": True},
    } | fields


def test_a_background_stream_is_picked_up_after_the_apis_death_with_nothing_missing_or_doubled(stack):
    responses, events = stack.client().responses, []
    calm = responses.create(**asked(stack))
    follow_up = asked(stack, input="And then?", max_output_tokens=8)
    with stack.slowed(), pytest.raises(Exception, match=r"(?i)connection"):
        for event in responses.create(background=True, stream=True, **asked(stack)):
            events.append(event)
            if len(events) == 12:
                stack.kill("api")
                socket.create_connection(("127.0.0.1", stack.port)).close()
    response_id = events[0].response.id
    assert responses.retrieve(response_id).status == "in_progress"
    events += responses.retrieve(response_id, stream=True, starting_after=events[-1].sequence_number)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(getattr(event, "delta", "") for event in events) == events[-1].response.output_text
    assert events[-1].response.output_text == calm.output_text and events[-1].response.usage.output_tokens == 100
    after_calm, after_kill = (
        responses.create(previous_response_id=each, **follow_up) for each in (calm.id, response_id)
    )
    assert after_kill.output_text == after_calm.output_text and after_kill.usage.input_tokens > 100


@pytest.mark.full
def test_replicas_that_share_valkey_finish_and_continue_each_others_responses(stack):
    workers = [stack.replicas(service)[0] for service in ("preprocess", "engine", "detok")]
    flags = [f"--{worker['service']}-addresses={worker['address']}" for worker in workers]
    calm = stack.client().responses.create(**asked(stack))
    expected = stack.client().responses.create(**asked(stack, previous_response_id=calm.id)).output_text
    with Valkey() as valkey:
        replica = partial(LoneApi, stack.model, *flags, "--response-store", valkey.url)
        with stack.slowed(), replica() as first, replica():  # Leaving the block kills both.
            stream = first.client().responses.create(background=True, stream=True, **asked(stack))
            events = list(islice(stream, 12))
        with replica() as one, replica() as other:
            response_id = events[0].response.id
            events += one.client().responses.retrieve(response_id, stream=True, starting_after=11)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert "".join(getattr(event, "delta", "") for event in events) == calm.output_text
            assert "Taking over" in one.log + other.log
            for api in (one, other):
                assert (
                    api.client().responses.create(**asked(stack, previous_response_id=response_id)).output_text
                    == expected
                )


def test_baton_chat_carries_on_and_prints_each_word_once(stack):
    command = [*BATON, "chat", "--url", stack.url, "-q", "Hello", "--max-tokens", "60", "--seed", "1"]
    calm = subprocess.run(command, env=clean_environment(), capture_output=True, check=True).stdout
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE, bufsize=0) as chat:
        with stack.slowed():
            start = chat.stdout.read(1)
            stack.kill("api")
            assert chat.poll() is None
        assert start + chat.stdout.read() == calm and chat.wait() == 0


@pytest.mark.full
def test_baton_batch_carries_on_and_answers_each_line_once(stack, tmp_path):
    body = {"prompt": "a", "max_tokens": 20, "seed": 1, "ignore_eos": True}
    lines = [{"custom_id": str(number), "url": "/v1/completions", "body": body} for number in range(40)]
    (source := tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    command = [*BATON, "batch", source, "-o", tmp_path / "out.jsonl", "--url", stack.url, "--concurrency", "8"]
    with stack.slowed():
        batch = subprocess.Popen(command, env=clean_environment())
        wait_for(lambda: stack.replicas("engine")[0]["running"], "the batch to begin")
        stack.kill("api")
    assert batch.wait(PATIENCE) == 0
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [result["custom_id"] for result in results] == [line["custom_id"] for line in lines]
    assert len({result["response"]["body"]["choices"][0]["text"] for result in results}) == 1


@pytest.mark.full
def test_a_tool_call_keeps_its_id_and_its_schema_across_the_apis_death(stack):
    parameters = {
        "type": "object",
        "properties": {"code": {"type": "string", "pattern": "^[a-z]{150}$"}},
        "required": ["code"],
    }
    tool = {"type": "function", "name": "unlock", "parameters": parameters, "strict": True}
    responses, options = (
        stack.client().responses,
        asked(stack, tools=[tool], tool_choice={"type": "function", "name": "unlock"}),
    )
    options |= {"max_output_tokens": 400, "extra_body": {"seed": 1}}
    (calm,) = responses.create(**options).output
    with stack.slowed(), responses.create(background=True, stream=True, **options) as stream:
        before = [next(stream) for _ in range(12)]
        stack.kill("api")
    *_, last = stack.client().responses.retrieve(before[0].response.id, stream=True, starting_after=11)
    (call,) = last.response.output
    assert (call.call_id, call.id, call.arguments) == (before[3].item.call_id, before[3].item.id, calm.arguments)


@pytest.mark.full
def test_an_adapter_that_was_loaded_at_run_time_outlives_the_api(stack, tiny_model, tmp_path):
    peft_adapter(tiny_model, tmp_path, strength=1)
    assert stack.request("/v1/load_lora_adapter", {"lora_name": "tuned", "lora_path": str(tmp_path)})[0] == 200
    body = {"model": "tuned", "prompt": "Hello", "max_tokens": 8, "seed": 1}
    before = stack.request("/v1/completions", body)[1]["choices"]
    stack.kill("api")
    assert stack.request("/v1/completions", body)[1]["choices"] == before


@pytest.mark.full
def test_a_background_response_with_a_picture_loads_its_model_again_and_then_lets_it_go(tmp_path):
    picture = {"type": "input_image", "image_url": image_part(square("red"))["image_url"]["url"]}
    with FaultyStack(tiny_media_checkpoint(tmp_path, "idefics3"), "--keep-alive", 0) as stack:
        responses, options = stack.client().responses, asked(stack, input=[{"role": "user", "content": [picture]}])
        with stack.slowed(), responses.create(background=True, stream=True, **options) as stream:
            before = list(islice(stream, 12))
            calm = responses.create(**options | {"max_output_tokens": 30})
            stack.kill("api")
        *_, last = stack.client().responses.retrieve(before[0].response.id, stream=True, starting_after=11)
        assert last.response.usage.output_tokens == 100 and "Taking over" in stack.log
        assert last.response.output_text.startswith(calm.output_text.rstrip("\ufffd"))
        wait_for(lambda: stack.models()[stack.model]["state"] == "unloaded", "the model to be unloaded")


@pytest.mark.full
def test_stored_responses_outlive_the_whole_server_and_one_flag_turns_them_off(tiny_model, tmp_path):
    home = {"XDG_STATE_HOME": str(tmp_path)}
    with FaultyStack(tiny_model, env=home) as stack:
        calm = stack.client().responses.create(**asked(stack))
        expected = stack.client().responses.create(**asked(stack, previous_response_id=calm.id)).output_text
        with stack.slowed(), stack.client().responses.create(background=True, stream=True, **asked(stack)) as stream:
            cut = next(stream).response
            assert len(list(islice(stream, 12))) == 12
            stack.process.kill()
    with Stack(tiny_model, env=home) as stack:
        responses = stack.client().responses
        assert list(responses.retrieve(cut.id, stream=True))[-1].response.output_text == calm.output_text
        assert responses.create(**asked(stack, previous_response_id=cut.id)).output_text == expected
    assert (tmp_path / "baton/responses.sqlite").exists()
    with Stack(tiny_model, "--response-store", "off", env={"XDG_STATE_HOME": str(tmp_path / "off")}) as stack:
        assert stack.client().responses.create(**asked(stack)).store is False
        with pytest.raises(openai.BadRequestError, match="--response-store"):
            stack.client().responses.retrieve(calm.id)
    assert not (tmp_path / "off").exists()
