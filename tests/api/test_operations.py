"""What an operator sees of a real server, and how a small one behaves under too much load."""

import asyncio
import json
import shlex
import shutil
import socket
from hashlib import sha256
from itertools import islice
from types import SimpleNamespace

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton_api import lifecycle
from baton_api.generation.request import Request, SamplingOptions
from baton_api.generation.sampling import SamplingDefaults
from baton_shared.errors import StartupError
from baton_shared.listening import listen
from baton_shared.messages.preprocess import Prepared
from baton_shared.messages.prompt import Prompt
from baton_shared.model.folder import open_model
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.model import ModelSettings
from tests.api.stand_ins import stand_in_api
from tests.support.checkpoints import write_json
from tests.support.stack import Stack, wait_for

LONG = {"model": "small", "temperature": 0, "max_tokens": 150, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def stack(tiny_model, tmp_path_factory):
    """Its pool holds two full sequences, and its generation config has opinions."""
    model = shutil.copytree(tiny_model, tmp_path_factory.mktemp("small") / "model")
    write_json(model / "generation_config.json", {"eos_token_id": [2, 77], "top_k": 1, "max_new_tokens": 7})
    (model / "chat_template.jinja").write_text("{{ greeting }}{{ messages[0].content }}")
    flags = "--max-model-len 256 --kv-cache-tokens 512 --max-num-seqs 4 --max-concurrent-requests 12 --log-format json"
    with Stack(model, *flags.split(), "--served-model-name", "small", "alias") as stack:
        yield stack


def metrics(stack):
    families = text_string_to_metric_families(stack.request("/metrics")[1])
    return {
        (
            sample.name,
            *[sample.labels[key] for key in ("finished_reason", "status") if key in sample.labels],
        ): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("model_name") == "small"
    }


def idle(stack):
    [engine] = stack.replicas("engine")
    return not (engine["running"] or engine["waiting"] or engine["used_blocks"])


def test_the_ready_line_holds_a_command_that_works(stack):
    line = wait_for(lambda: next((line for line in stack.log.splitlines() if "curl " in line), None), "the ready line")
    _, url, _, _, _, body = shlex.split(line)
    status, answer = stack.request(url.removeprefix(stack.url), body.encode())
    assert (status, answer["object"]) == (200, "chat.completion")


def test_status_lists_every_process(stack):
    replicas = stack.request("/status")[1]["replicas"]
    assert [each["service"] for each in replicas] == ["api", "preprocess", "engine", "detok"]
    assert {(each["state"], each["host"]) for each in replicas} == {("ready", socket.gethostname())}
    assert all(psutil.pid_exists(each["pid"]) for each in replicas)
    assert replicas[2]["backend"] and replicas[2]["fallbacks"] == []
    assert replicas[2]["settings"].items() >= {"--dtype": "auto", "--backend": replicas[2]["backend"]}.items()


def test_the_tokenizer_and_the_template_in_use_are_described(stack):
    info = stack.request("/tokenizer_info")[1]
    assert info["chat_template"] == "{{ greeting }}{{ messages[0].content }}" and info["tokenizer_class"]
    assert stack.request("/detokenize", {"tokens": [2]})[1]["prompt"] == info["eos_token"]
    [preprocess] = stack.replicas("preprocess")
    assert preprocess["settings"]["--chat-template"] == sha256(info["chat_template"].encode()).hexdigest()[:16]


def test_defaults_end_tokens_and_template_arguments_come_from_where_they_should(stack):
    def chat(**fields):
        body = {"model": "alias", "messages": [{"role": "user", "content": "x"}], "return_token_ids": True}
        return stack.request("/v1/chat/completions", body | fields)[1]

    plain = chat(ignore_eos=True)
    assert (plain["model"], plain["usage"]["completion_tokens"]) == ("small", 7)
    assert plain["choices"] == chat(ignore_eos=True, temperature=0)["choices"]
    assert chat(logit_bias={77: 100})["choices"][0]["token_ids"] == [77]
    assert chat(chat_template_kwargs={"greeting": "xx"})["prompt_token_ids"] == plain["prompt_token_ids"] * 3


def test_a_request_shows_in_the_metrics_and_in_one_log_line_without_its_text(stack):
    before = metrics(stack)
    _, answer = stack.request("/v1/completions", {"prompt": "SECRET", "n": 2, "max_tokens": 5, "ignore_eos": True})
    assert stack.request("/v1/completions", {"prompt": "SECRET", "model": "other"})[0] == 404
    change = {key: value - before.get(key, 0) for key, value in metrics(stack).items()}
    assert change["vllm:prompt_tokens_total",] == 6 and change["vllm:generation_tokens_total",] == 10
    assert change["vllm:iteration_tokens_total_sum",] == 16 and change["vllm:num_requests_waiting_by_reason",] == 0
    assert change["vllm:request_success_total", "length"] == 2 and change["baton:request_errors_total", "404"] == 1
    assert change["vllm:time_to_first_token_seconds_count",] == change["vllm:e2e_request_latency_seconds_count",] == 1
    assert {("vllm:num_requests_running",), ("vllm:kv_cache_usage_perc",), ("baton:resumes_total",)} <= change.keys()

    request_id = answer["id"].removeprefix("cmpl-")
    [line] = wait_for(lambda: [json.loads(line) for line in stack.log.splitlines() if request_id in line], "its line")
    assert (line["outcome"], line["prompt_tokens"], line["completion_tokens"]) == ("length", 6, 10)
    assert all(line[f"{stage}_seconds"] >= 0 for stage in ("preprocess", "queue", "prefill", "decode"))
    assert "SECRET" not in stack.log


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_under_overload_each_request_gets_its_solo_answer_or_a_429(stack):
    async with stack.async_client() as client:

        async def text(number):
            try:
                return (await client.completions.create(prompt=[10 + number % 3] * 100, **LONG)).choices[0].text
            except openai.RateLimitError as error:
                assert error.response.headers["Retry-After"]
                return None

        solo = [await text(number) for number in range(3)]
        engine = psutil.Process(stack.replicas("engine")[0]["pid"])
        engine.suspend()  # No answer can end and make room before all thirty requests have arrived.
        tasks = [asyncio.create_task(text(number)) for number in range(30)]
        try:
            for refusal in islice(asyncio.as_completed(tasks), 18):
                assert await refusal is None
        finally:
            engine.resume()
        answers = asyncio.gather(*tasks)
        while not answers.done():
            assert (await asyncio.to_thread(stack.request, "/health"))[0] == 200
            await asyncio.sleep(0.1)
    served = [(text, solo[number % 3]) for number, text in enumerate(answers.result()) if text is not None]
    assert len(served) == 12 and all(text == expected for text, expected in served)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_running_and_queued_choices(stack, stream):
    before = metrics(stack)["vllm:request_success_total", "abort"]
    body = json.dumps({"prompt": [9], "n": 128, "max_tokens": 255, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", stack.port)) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: not idle(stack), "it to start")
    wait_for(lambda: idle(stack), "it to be freed")
    assert metrics(stack)["vllm:request_success_total", "abort"] > before + 64
    assert "Traceback" not in stack.log


@pytest.mark.parametrize("quiet", [False, True])
async def test_the_request_line_and_the_periodic_line_can_be_left_out(quiet, caplog, monkeypatch):
    monkeypatch.setattr(lifecycle, "STATS_SECONDS", 0.01)
    caplog.set_level("INFO", "baton_api")
    async with stand_in_api(disable_log_requests=quiet, disable_log_stats=quiet) as api:
        await api.text(max_tokens=50)
    assert ("1 running, 0 waiting; KV cache" in caplog.text) != quiet
    assert ("2 tokens in (0 cached), 50 out" in caplog.text) != quiet


def test_a_port_in_use_is_one_sentence(stack):
    with pytest.raises(StartupError, match=f"Port {stack.port} on 127.0.0.1 is in use"):
        listen("127.0.0.1", stack.port)


def test_sampling_defaults_and_end_tokens_can_come_from_another_folder(tiny_model, tmp_path):
    model, settings = open_model(ModelSettings(str(tiny_model))), ApiSettings(generation_config=str(tmp_path))
    with pytest.raises(StartupError, match="a folder with a generation_config"):
        SamplingDefaults(model, settings)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": 77, "temperature": 0.25})
    limits = SimpleNamespace(max_model_len=100, vocab_size=320, max_logprobs=20)
    request, prepared = Request(inputs=[[1]], sampling=SamplingOptions()), Prepared(0, Prompt([1]))
    sampling = SamplingDefaults(model, settings).apply(request, prepared, limits)
    assert (sampling.temperature, sampling.stop_token_ids) == (0.25, [2, 77])
