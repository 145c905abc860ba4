"""`baton.LLM` and `AsyncLLM` give what the HTTP API gives, keep its promises, and leave no process behind."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pydantic
import pytest
from tqdm import tqdm

from baton import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    LoRARequest,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)
from tests.support.faulty_stack import FaultyWorkers
from tests.support.stack import clean_environment, have_ended, wait_for

PROMPTS = ["The capital of France is", "Once upon a time", "1, 2, 3,"]
ENDLESS = partial(SamplingParams, max_tokens=2000, ignore_eos=True)


@pytest.fixture(scope="module")
def workers():
    with closing(FaultyWorkers()) as workers:
        yield workers


@pytest.fixture(scope="module")
def llm(tiny_model, workers):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (workers.variables | {"BATON_THREADS": "1", "VLLM_API_KEY": "for another server"}).items():
            patch.setenv(name, value)
        llm = LLM(model=tiny_model, enable_lora=True, trust_remote_code=False, tensor_parallel_size=1, revision=None)
    with llm:
        yield llm


def replicas(llm, service):
    status = asyncio.run(llm._client.call("/status", method="GET"))
    return [replica for replica in status["replicas"] if replica["service"] == service]


def bar_that_calls(action, at):
    class Bar(tqdm):
        done = 0

        def update(self, count):
            self.done += count
            if self.done == at:
                action()

    return Bar


def test_generate_gives_the_tokens_and_logprobs_of_the_http_api(llm, tiny_stack):
    options = {"n": 2, "temperature": 0.8, "top_p": 0.95, "seed": 3, "logprobs": 2, "prompt_logprobs": 1}
    outputs = llm.generate(PROMPTS, SamplingParams(**options))
    assert [output.prompt for output in outputs] == PROMPTS
    for output in outputs:
        body = {"prompt": output.prompt, "return_token_ids": True, "return_tokens_as_token_ids": True} | options
        choices = tiny_stack.request("/v1/completions", body)[1]["choices"]
        assert output.finished and output.prompt_token_ids == choices[0]["prompt_token_ids"]
        assert [
            each and {str(i): (it.logprob, it.rank) for i, it in each.items()} for each in output.prompt_logprobs
        ] == [
            each and {i: (it["logprob"], it["rank"]) for i, it in each.items()}
            for each in choices[0]["prompt_logprobs"]
        ]
        for own, choice in zip(output.outputs, choices, strict=True):
            assert (own.index, own.text, own.token_ids, own.finish_reason) == tuple(
                choice[name] for name in ("index", "text", "token_ids", "finish_reason")
            )
            tops = [{f"token_id:{i}": it.logprob for i, it in position.items()} for position in own.logprobs]
            assert tops == choice["logprobs"]["top_logprobs"]
            assert own.cumulative_logprob == pytest.approx(sum(choice["logprobs"]["token_logprobs"]))
            assert all({1, 2} <= {it.rank for it in position.values()} for position in own.logprobs)


def test_every_form_of_prompt_gives_the_same_answer(llm):
    greedy, tokenizer = SamplingParams(temperature=0), llm.get_tokenizer()
    messages = [{"role": "user", "content": "Hello"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(text)
    outputs = llm.generate([text, {"prompt": text}, TokensPrompt(prompt_token_ids=np.array(ids))], greedy)
    outputs += llm.generate(ids, greedy) + llm.chat(messages, greedy) + llm.chat([messages, messages], [greedy] * 2)
    assert [output.prompt for output in outputs] == [text, text, None, None, text, text, text]
    assert all(
        each.prompt_token_ids == ids and each.outputs[0].token_ids == outputs[0].outputs[0].token_ids
        for each in outputs
    )
    assert llm.generate([]) == []


def test_structured_output_is_enforced(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]), n=4)
    assert {choice.text for choice in llm.generate("Well?", params)[0].outputs} <= {"yes", "no"}


def test_a_schema_may_be_a_pydantic_model_and_an_answer_that_is_cut_short_gets_a_warning(llm, caplog):
    verdict = pydantic.create_model("Verdict", is_good=bool)
    (whole,) = llm.generate("Well?", SamplingParams(structured_outputs={"json": verdict}, max_tokens=200))
    assert verdict.model_validate_json(whole.outputs[0].text) and not caplog.text
    llm.generate("Well?", SamplingParams(structured_outputs=StructuredOutputsParams(json=verdict), max_tokens=2))
    assert "1 structured outputs reached max_tokens" in caplog.text
    with pytest.raises(TypeError, match="SamplingParams"):
        llm.generate("Well?", {"max_tokens": 2})


def test_an_adapter_gives_the_logprobs_of_peft(llm, tiny_model, tmp_path):
    import torch

    from tests.support.adapters import peft_adapter

    reference, ids = peft_adapter(tiny_model, tmp_path), list(range(5, 25))
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    adapted, base = llm.generate([ids, ids], params, lora_request=[LoRARequest("mine", 1, str(tmp_path)), None])
    expected = reference(torch.tensor([ids])).logits[0].log_softmax(1)[range(19), ids[1:]].tolist()
    assert [each[i].logprob for each, i in zip(adapted.prompt_logprobs[1:], ids[1:], strict=True)] == pytest.approx(
        expected, abs=1e-3
    )
    assert adapted.prompt_logprobs != base.prompt_logprobs


def test_errors_have_the_servers_message_and_leave_the_object_usable(llm, tiny_model, tmp_path):
    with pytest.raises(ValueError, match="maximum context length") as raised:
        llm.generate(["a", [5] * 3000, "b"])
    assert "prompt 1 " in raised.value.__notes__[0]
    with pytest.raises(ValueError, match="top_p"):
        llm.generate("a", SamplingParams(top_p=2))
    with pytest.raises(ValueError, match="'audio'"):
        llm.generate({"prompt": "a", "multi_modal_data": {"audio": [0]}})
    with pytest.raises(ValueError, match="2 sampling_params for 3 prompts"):
        llm.generate(PROMPTS, [SamplingParams()] * 2)
    assert len(llm.generate(PROMPTS)) == 3
    with pytest.raises(ValueError, match="Did you mean --max-model-len"):
        LLM(tiny_model, max_model_length=5)
    with pytest.raises(ValueError, match="port does not apply"):
        LLM(tiny_model, port=8000)
    with pytest.raises(ValueError, match=tmp_path.name):
        LLM(tmp_path)


async def test_it_works_while_a_loop_is_running(llm):
    assert len(llm.generate(PROMPTS)) == 3


def test_ctrl_c_cancels_the_call(llm, workers):
    interrupt = bar_that_calls(lambda: os.kill(os.getpid(), signal.SIGINT), at=1)
    with workers.slowed():
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS, [SamplingParams(max_tokens=1), ENDLESS(), ENDLESS()], use_tqdm=interrupt)
        wait_for(lambda: replicas(llm, "engine")[0]["running"] == 0, "the cancellation", 5)
    assert len(llm.generate(PROMPTS)) == 3


@pytest.mark.parametrize("service", ["engine", pytest.param("api", marks=pytest.mark.full)])
def test_a_process_killed_halfway_through_1000_prompts_changes_no_output(llm, service):
    prompts = [f"Number {number} is" for number in range(1000)]
    params = [SamplingParams(seed=number, max_tokens=4, logprobs=0) for number in range(1000)]
    expected = [output.outputs for output in llm.generate(prompts, params)]
    pid = replicas(llm, service)[0]["pid"]
    outputs = llm.generate(prompts, params, use_tqdm=bar_that_calls(lambda: os.kill(pid, signal.SIGKILL), at=500))
    assert [output.outputs for output in outputs] == expected
    wait_for(lambda: replicas(llm, service)[0]["pid"] != pid, "the new process")


@pytest.fixture
def async_llm(llm, monkeypatch):
    """On the server of `llm`, since another would take seconds to start."""
    monkeypatch.setattr("baton.client.Client", lambda model, options: llm._client)
    return AsyncLLM.from_engine_args(AsyncEngineArgs(model="unused"))


@pytest.mark.parametrize("kind", RequestOutputKind)
async def test_a_stream_adds_up_to_the_whole_answer(llm, async_llm, workers, kind):
    params = SamplingParams(n=2, seed=1, max_tokens=6, ignore_eos=True, logprobs=1, output_kind=kind)
    [whole] = llm.generate(PROMPTS[0], params)
    with workers.slowed():
        outputs = [output async for output in async_llm.generate(PROMPTS[0], params, "one")]
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert (len(outputs) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
    if kind is not RequestOutputKind.DELTA:
        assert outputs[-1].outputs == whole.outputs
        return
    for choice in whole.outputs:
        deltas = [each for output in outputs for each in output.outputs if each.index == choice.index]
        assert "".join(delta.text for delta in deltas) == choice.text
        assert [position for delta in deltas for position in delta.logprobs] == choice.logprobs


async def test_a_stream_can_be_aborted_and_reports_errors(async_llm, workers):
    with workers.slowed():
        async for output in async_llm.generate("a", ENDLESS(), "two"):  # noqa: B007
            await async_llm.abort("two")
    assert output.finished and output.outputs[0].finish_reason == "abort"
    with pytest.raises(ValueError, match="temperature"):
        await anext(async_llm.generate("a", SamplingParams(temperature=-1)))


def test_a_script_needs_no_guard_imports_no_torch_and_leaves_no_process_when_killed(tiny_model, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom baton import LLM\n"
        f"llm = LLM({str(tiny_model)!r}, seed=0)\n"
        "print(len(llm.generate(['a', 'b'])), 'torch' in sys.modules, flush=True)\ninput()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=clean_environment(), text=True, **pipes) as process:
        assert process.stdout.readline() == "2 False\n"
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(children) == 5
    wait_for(lambda: have_ended(children), "the server to end", 30)


@pytest.mark.full
def test_pictures_go_into_prompts_and_chats_and_shutdown_ends_the_processes(tmp_path):
    from tests.support.media_checkpoints import tiny_media_checkpoint
    from tests.support.media_files import photo

    picture, params = photo(96, 48), SamplingParams(temperature=0, logprobs=0)
    content = [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": "What is it?"}]
    messages, before = [{"role": "user", "content": content}], psutil.Process().children(recursive=True)
    with LLM(tiny_media_checkpoint(tmp_path, "qwen2_vl")) as llm:
        children = set(psutil.Process().children(recursive=True)) - set(before)
        [chat] = llm.chat(messages, params)
        text = chat.prompt.replace("<|image_pad|>", "", chat.prompt.count("<|image_pad|>") - 1)
        same, other = llm.generate(
            [{"prompt": text, "multi_modal_data": {"image": each}} for each in (picture, photo(96, 48, 1))], params
        )
        assert same.prompt_token_ids == chat.prompt_token_ids
        assert same.outputs[0].logprobs == chat.outputs[0].logprobs != other.outputs[0].logprobs
        with pytest.raises(ValueError, match="once for each"):
            llm.generate({"prompt": "What is it?", "multi_modal_data": {"image": picture}})
    assert children and have_ended(children)
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate("a")


@pytest.mark.full
def test_embed_score_and_classify_agree_with_transformers():
    import torch
    import transformers

    from tests.support.encoder_checkpoints import MINILM, MS_MARCO

    texts = [f"Berlin has {number} museums." for number in range(40)]
    with LLM(MINILM) as llm:
        states = transformers.AutoModel.from_pretrained(MINILM)(**llm.get_tokenizer()(texts[35], return_tensors="pt"))
        expected = torch.nn.functional.normalize(states.last_hidden_state.mean(1))[0].tolist()
        assert llm.embed(texts)[35].outputs.embedding == pytest.approx(expected, abs=1e-3)
    with LLM(MS_MARCO) as llm:
        model, encode = transformers.AutoModelForSequenceClassification.from_pretrained(MS_MARCO), llm.get_tokenizer()
        scores = [output.outputs.score for output in llm.score("How many museums?", texts)]
        logit = model(**encode("How many museums?", texts[35], return_tensors="pt")).logits[0, 0]
        assert len(scores) == 40 and min(abs(scores[35] - logit), abs(scores[35] - logit.sigmoid())) < 1e-3
        assert [len(output.outputs.probs) for output in llm.classify(texts[:2])] == [1, 1]
