"""A trainer can pause a server, put it to sleep and replace its weights, and no answer mixes two versions."""

import math
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton import LLM, LoRARequest, SamplingParams
from tests.support.checkpoints import tiny_checkpoint
from tests.support.faulty_stack import FaultyStack
from tests.support.rewrites import save_tensors, tensors_of
from tests.support.stack import have_ended, wait_for

PROMPT = list(range(5, 55))
BODY = {"prompt": PROMPT, "max_tokens": 8, "seed": 1, "logprobs": 3, "echo": True, "ignore_eos": True}
LONG = BODY | {"max_tokens": 100}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Its weights are not those of `tiny_stack`, until a test gives it those."""
    model = tiny_checkpoint(tmp_path_factory.mktemp("untrained"), seed=7)
    with FaultyStack(model, "--enable-training-routes") as stack:
        yield stack


def answer(stack, body=BODY):
    status, reply = stack.request("/v1/completions", body)
    assert status == 200, reply
    return reply["choices"]


def post(stack, path, body=b""):
    status, reply = stack.request(path, body)
    assert status == 200, reply
    return reply


def begin(stack, threads, body=LONG):
    running = threads.submit(stack.request, "/v1/completions", body)
    wait_for(lambda: any(engine["running"] for engine in stack.replicas("engine")), "the answer to begin")
    return running


def test_the_routes_need_the_flag_and_an_admins_key(tiny_stack):
    from baton_api.access import Level
    from baton_api.dialects.training import DIALECT

    status, reply = tiny_stack.request("/pause", b"")
    assert status == 403 and "--enable-training-routes" in reply["error"]["message"]
    assert {route.level for route in DIALECT.routes} == {Level.ADMIN}


def test_nccl_transfer_is_refused_by_name(stack):
    for path in ("/init_weight_transfer_engine", "/update_weights"):
        status, reply = stack.request(path, {"update_info": {}})
        assert status == 400 and "NCCL" in reply["error"]["message"]


def test_a_pause_that_keeps_requests_changes_no_answer(stack):
    expected = answer(stack, LONG)
    with ThreadPoolExecutor() as threads:
        with stack.slowed():
            running = begin(stack, threads)
            assert post(stack, "/pause?mode=keep&clear_cache=False") == {"status": "paused"}
        queued = threads.submit(answer, stack, LONG)
        wait_for(lambda: not stack.replicas("engine")[0]["running"], "the engine to be idle")
        time.sleep(0.3)
        assert stack.request("/is_paused")[1] == {"is_paused": True} and not running.done() and not queued.done()
        post(stack, "/resume")
        assert running.result()[1]["choices"] == queued.result() == expected


@pytest.mark.parametrize(("mode", "status"), [("abort", 503), ("wait", 200)])
def test_the_other_pauses_refuse_new_requests(stack, mode, status):
    with ThreadPoolExecutor() as threads, stack.slowed():
        running = begin(stack, threads, BODY | {"max_tokens": 40})
        post(stack, f"/pause?mode={mode}")
        assert running.result()[0] == status and stack.request("/v1/completions", BODY)[0] == 503
        post(stack, "/resume")
    assert stack.request("/pause?mode=freeze", b"")[0] == 400 and answer(stack)


def test_nothing_is_found_in_a_prefix_cache_that_was_reset(stack):
    def cached():
        return post(stack, "/v1/completions", {"prompt": PROMPT})["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 48 and post(stack, "/reset_prefix_cache") == {"success": True}
    assert [cached(), cached()] == [0, 48]


def test_tokens_in_and_tokens_out_match_completions(stack):
    params = {"max_tokens": 5, "seed": 2, "n": 2, "logprobs": 2, "temperature": 0.7}
    choices = post(stack, "/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": params})["choices"]
    for own, other in zip(choices, answer(stack, params | {"prompt": PROMPT, "return_token_ids": True}), strict=True):
        content = own["logprobs"]["content"]
        assert own["token_ids"] == other["token_ids"] == [each["token_id"] for each in content]
        assert [each["logprob"] for each in content] == other["logprobs"]["token_logprobs"]


def refused_reload(stack, reason):
    stack.process.send_signal(signal.SIGHUP)
    wait_for(lambda: f"The reload failed, so the old settings stay. It would {reason}" in stack.log, "the refusal")


def test_new_weights_end_a_sleep_give_a_fresh_servers_bits_and_outlive_a_kill_and_sighup(stack, tiny_stack, tmp_path):
    folder = shutil.copytree(tiny_stack.model, tmp_path / "step")
    old, new = answer(stack, LONG), answer(tiny_stack, LONG)
    engine = psutil.Process(stack.replicas("engine")[0]["pid"])
    with ThreadPoolExecutor() as threads:
        with stack.slowed():
            running, falling_asleep = begin(stack, threads), threads.submit(post, stack, "/sleep")
        falling_asleep.result()
        assert stack.request("/is_sleeping")[1] == {"is_sleeping": True} and have_ended([engine])
        refused_reload(stack, "wake the engines")
        queued = threads.submit(answer, stack, LONG)
        post(stack, "/update_weights", {"weight_dir": str(folder)})
        assert running.result()[1]["choices"] == old != new == queued.result()
        shutil.rmtree(folder)
        refused_reload(stack, "lose the weights")
        with stack.slowed():
            running = begin(stack, threads)
            os.kill(stack.replicas("engine")[0]["pid"], signal.SIGKILL)
        assert running.result()[1]["choices"] == new
    assert len({each.request("/v1/models")[1]["data"][0]["fingerprint"] for each in (stack, tiny_stack)}) == 1


def test_a_folder_that_is_no_such_model_is_refused_at_once(stack, tmp_path):
    pid, other = stack.replicas("engine")[0]["pid"], tiny_checkpoint(tmp_path / "other", rms_norm_eps=0.5)
    for folder, cause in [(tmp_path / "none", "cannot be read"), (tmp_path, "no weights"), (other, "rms_norm_eps")]:
        status, reply = stack.request("/update_weights", {"weight_dir": str(folder)})
        assert status == 400 and cause in reply["error"]["message"]
    assert stack.replicas("engine")[0]["pid"] == pid


@pytest.mark.full
def test_two_engines_change_together_or_not_at_all_and_a_new_api_knows(tiny_stack, tmp_path):
    broken = shutil.copytree(tiny_stack.model, tmp_path / "broken")
    tensors = tensors_of(broken, "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_tensors(broken, tensors, "model.safetensors")
    with FaultyStack(tiny_checkpoint(tmp_path / "old", seed=7), "--enable-training-routes", "--engines", 2) as stack:
        wait_for(lambda: len(stack.replicas("engine")) == 2, "both engines")
        many = BODY | {"prompt": [[token] * 20 for token in range(5, 21)]}  # enough to reach both
        old = answer(stack, many)
        status, reply = stack.request("/update_weights", {"weight_dir": str(broken)})
        assert status == 400 and "up_proj" in reply["error"]["message"] and answer(stack, many) == old
        unmixed = answer(stack, LONG)
        with ThreadPoolExecutor() as threads:
            with stack.slowed():
                frozen = begin(stack, threads)
                post(stack, "/pause?mode=keep&clear_cache=false")
            post(stack, "/update_weights", {"weight_dir": tiny_stack.model})
            post(stack, "/resume")
            assert frozen.result()[1]["choices"] == unmixed
        assert answer(stack, many) == answer(tiny_stack, many)
        api = psutil.Process(stack.replicas("api")[0]["pid"])
        api.kill()
        wait_for(lambda: have_ended([api]), "the API to end")
        stack.wait_until_healthy()
        assert answer(stack, many) == answer(tiny_stack, many)


@pytest.mark.full
def test_an_llm_has_the_trainers_methods(tiny_model, tmp_path):
    params = SamplingParams(max_tokens=1, seed=0, temperature=0.7, top_k=3, logprobs=3)

    def logprobs():
        return [each.logprob for each in llm.generate([PROMPT], params)[0].outputs[0].logprobs[0].values()]

    with LLM(tiny_model, logprobs_mode="processed_logprobs", enable_sleep_mode=True, enable_lora=True) as llm:
        before = logprobs()
        assert sum(map(math.exp, before)) == pytest.approx(1)
        llm.pause_generation()
        assert llm.is_paused()
        llm.resume_generation()
        llm.sleep(level=2)
        assert llm.is_sleeping()
        with pytest.raises(RuntimeError, match="wake_up"):
            logprobs()
        with pytest.raises(RuntimeError, match="wake_up"):  # Only an engine can say whether an adapter fits.
            llm.generate([PROMPT], lora_request=LoRARequest("new", 1, str(tmp_path)))
        llm.wake_up()
        assert llm.reset_prefix_cache() and logprobs() == before
        diverged = tiny_checkpoint(tmp_path / "diverged")
        tensors = tensors_of(diverged)
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = math.nan
        save_tensors(diverged, tensors)
        with pytest.raises(ValueError, match=r"up_proj.* NaN"):
            llm.update_weights(diverged)
        assert logprobs() == before
        llm.update_weights(tiny_checkpoint(tmp_path / "trained", seed=7))
        assert logprobs() != before


def test_a_whole_step_of_rollouts_fits_in_one_request(tiny_stack):
    assert len(answer(tiny_stack, {"prompt": [[9]] * 1025, "n": 4, "max_tokens": 1})) == 4100
    assert len(answer(tiny_stack, {"prompt": [9], "n": 256, "max_tokens": 1})) == 256
