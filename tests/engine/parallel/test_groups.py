"""Real groups of ranks give one rank's logprobs, hold only their shares, and stay in step when one of them fails."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec.structs import replace as changed

from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.engines import ask
from tests.support.families import CASES, FAMILY_CASES, MIXTURES, write_case, write_checkpoint
from tests.support.groups import Job, distance, random_adapter, run_in_group, run_job
from tests.support.media_cases import Reference
from tests.support.media_checkpoints import MEDIA_FAMILIES, make_native_voxtral, tiny_media_checkpoint
from tests.support.models import random_ids
from tests.support.packed_checkpoints import pack_checkpoint
from tests.support.rewrites import edit_json, make_fp8

TOLERANCE = 1e-3  # float32 throughout, so only the order of the sums differs
SCORED = {"logprobs": 5, "prompt_logprobs": 5}
TEXT_CASES = {
    "llama": ("llama", {"vocab_size": 321, "intermediate_size": 101, "num_hidden_layers": 3}),
    "one-kv-head": ("llama", CASES["llama-tied-biases"][1] | {"num_key_value_heads": 1}),
    "fp8-blocks": ("llama", {}),
    "int8": ("llama", {"intermediate_size": 600}),
    "int4": ("llama", {"intermediate_size": 600}),
    "fp8": ("llama", {}),
    "delta-nets": CASES["qwen3_5_text"],
    "mamba": CASES["granite4-h-without-experts"],  # The ranks share its one key head, and so its norm.
    "no-attention-in-a-stage": ("lfm2", {"num_hidden_layers": 2}),
    **dict.fromkeys(["awq", "nvfp4"], ("llama", {})),
    "gptq-act-order": CASES["qwen2_moe"],
    "experts-sliced": CASES["laguna"],
    "experts-whole": CASES["granitemoe"],  # The ranks hold two and three.
    "latent": CASES["deepseek_v3"],
    "sinks": CASES["gpt_oss"],
    **{name: CASES[name] for name in ("mpt", "mpt-grouped-normed", "gpt2", "qwen3", "mistral", "gemma4_text", "olmo2")},
}
MEDIA_CASES = ["mllama", "qwen2_vl", "voxtral", "whisper", "idefics3", "qwen3_vl", "gemma4_unified"]
OTHER_MEDIA_CASES = [family for family in MEDIA_FAMILIES if family not in MEDIA_CASES]
ANY_MIXTURES = [*MIXTURES, "qwen3_next", "lfm2_moe", "nemotron_h", "gpt_oss", "deepseek_v3"]
BIG = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 32, "vocab_size": 8192}


def text_job(folder, name, model):
    if name == "fp8-blocks":  # The shards' edges fall inside blocks.
        make_fp8(model, (24, 20), "weight_scale_inv")
        edit_json(model / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [24, 20]})
    if is_packed := name in ("awq", "nvfp4", "gptq-act-order"):
        pack_checkpoint(model, name)
    plain = ask(random_ids(37), 3, temperature=0, **SCORED)
    adapted = changed(plain, adapter=random_adapter(model, folder / f"{name}-adapter"))
    settings = {"quantization": name} if name in ("int8", "int4", "fp8") else {}
    # The cpu back end rounds the inputs in runs of 32, which start anew in each shard.
    if is_packed or name in ("int8", "int4"):
        settings["backend"] = "reference"
    requests = [plain, adapted, ask(random_ids(5, seed=1), 3, logprobs=5)]
    return Job(str(model), requests, settings=settings, expert_parallel=name == "experts-whole")


def media_job(folder, family):
    model = tiny_media_checkpoint(folder / family, family, window_seconds=2.0 if family == "whisper" else 30.0)
    reference = Reference(model, family)
    cases = [reference.case(["Look ", reference.part(seed), " here"]) for seed in (0, 0, 1)]
    if family == "voxtral":
        make_fp8(model)
        make_native_voxtral(model, quantization={"qformat_weight": "fp8_e4m3"})
    requests = [changed(ask([], 3, temperature=0, logprobs=5), prompt=case.prompt) for case in cases]
    requests[1].adapter = random_adapter(model, folder / f"{family}-adapter")
    return Job(str(model), requests, [[bytes(frame) for frame in case.frames] for case in cases])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    models = {name: write_checkpoint(folder / name, *case) for name, case in TEXT_CASES.items()}
    jobs = {name: text_job(folder, name, model) for name, model in models.items()}
    jobs |= {family: media_job(folder, family) for family in MEDIA_CASES}
    llama, pictures = jobs["llama"], jobs["mllama"]
    jobs["lacks-adapter"] = replace(llama, lacks_adapter=llama.requests[1].adapter.path)

    broken = changed(pictures.requests[0].prompt.media[0], digest=b"malformed", tensors={})
    malformed = changed(pictures.requests[0], prompt=changed(pictures.requests[0].prompt, media=[broken]))
    jobs["malformed"] = replace(pictures, requests=[malformed, *pictures.requests[1:]])

    kinds = [{}, {"frequency_penalty": 0.7}, {"top_p": 0.9}]
    crowd = [ask(random_ids(20 + at), 6, seed=at, logprobs=2, **kinds[at % 3]) for at in range(6)]
    jobs["crowd"] = Job(llama.model, crowd)
    drafted = [ask(random_ids(20), 40, seed=at, logprobs=2) for at in range(2)]
    jobs["undrafted"] = Job(llama.model, drafted)
    jobs["drafted"] = Job(llama.model, drafted, settings={"speculative_model": llama.model}, limits={"max_drafts": 3})
    jobs["ring"] = Job(llama.model, crowd, ordered=False)
    jobs["overlapped"] = Job(llama.model, crowd, limits={"async_scheduling": True, "max_step_tokens": 24})
    jobs["out-of-memory"] = replace(jobs["overlapped"], calls_out_of_memory=[7, 14, 20])
    jobs["hybrid-crowd"] = replace(jobs["overlapped"], model=jobs["delta-nets"].model)
    jobs["hybrid-out-of-memory"] = replace(jobs["hybrid-crowd"], calls_out_of_memory=[7, 30, 52])
    jobs["big"] = Job(str(tiny_checkpoint(folder / "big", **BIG)), [], settings={"max_num_seqs": 1})
    jobs["default-pool"] = Job(llama.model, [], settings={"kv_cache_tokens": None, "max_num_seqs": 8192})
    return jobs


@pytest.fixture(scope="module")
def alone(jobs):
    return {name: run_job(jobs[name]).answers for name in [*TEXT_CASES, *MEDIA_CASES, "crowd"]}


@pytest.fixture(
    scope="module",
    params=[(2, 2), *(pytest.param(sizes, marks=pytest.mark.full) for sizes in [(2, 1), (1, 2)])],
    ids=["tp2-pp2", "tp2", "pp2"],
)
def group(request, jobs):
    return run_in_group(jobs, *request.param)


@pytest.mark.parametrize("name", [*TEXT_CASES, *MEDIA_CASES])
def test_a_group_gives_one_ranks_logprobs_with_and_without_an_adapter(group, alone, name):
    for answer, expected in zip(group[name].answers, alone[name], strict=True):
        assert distance(answer, expected) < TOLERANCE
    plain, adapted = (answer.logprobs[0].top_logprobs for answer in alone[name][:2])
    assert max(abs(a - b) for a, b in zip(plain, adapted, strict=True)) > 10 * TOLERANCE


@pytest.fixture(scope="module")
def every_family(tmp_path_factory):
    """(the jobs, their outcomes on two tensor-parallel ranks)."""
    folder = tmp_path_factory.mktemp("families")
    jobs = {case: text_job(folder, case, write_case(folder / case, case)) for case in FAMILY_CASES}
    jobs |= {f"{case}-whole": replace(jobs[case], expert_parallel=True) for case in ANY_MIXTURES}
    return jobs, run_in_group(jobs, 2, 1)


@pytest.mark.full
@pytest.mark.parametrize("case", [*FAMILY_CASES, *(f"{case}-whole" for case in ANY_MIXTURES)])
def test_every_family_gives_one_ranks_logprobs_on_two_with_and_without_an_adapter(every_family, case):
    jobs, outcomes = every_family
    for answer, expected in zip(outcomes[case].answers, run_job(jobs[case]).answers, strict=True):
        assert distance(answer, expected) < TOLERANCE


@pytest.mark.full
def test_every_other_tower_gives_one_ranks_logprobs_on_two(tmp_path):
    jobs = {family: media_job(tmp_path, family) for family in OTHER_MEDIA_CASES}
    outcomes = run_in_group(jobs, 2, 1)
    for family, job in jobs.items():
        for answer, expected in zip(outcomes[family].answers, run_job(job).answers, strict=True):
            assert distance(answer, expected) < TOLERANCE, family


def test_a_draft_model_on_the_leader_changes_no_bit_of_an_answer(group):
    assert group["drafted"].answers == group["undrafted"].answers and group["drafted"].accepted_drafts > 0


def test_chunks_and_steps_in_flight_change_no_bit_of_an_answer(group, alone):
    assert group["overlapped"].answers == group["crowd"].answers
    assert max(map(distance, group["crowd"].answers, alone["crowd"])) < TOLERANCE


def test_the_all_reduce_that_gpus_use_gives_the_same_sums(group, alone):
    assert max(map(distance, group["ring"].answers, alone["crowd"])) < TOLERANCE


def test_steps_that_run_out_of_memory_on_one_rank_are_made_again(group):
    assert group["out-of-memory"].answers == group["crowd"].answers
    assert group["hybrid-out-of-memory"].answers == group["hybrid-crowd"].answers


def test_an_adapter_that_one_rank_lacks_fails_only_its_own_request(group):
    first, adapted, last = group["lacks-adapter"].answers
    assert adapted.error == f"On rank {len(group['llama'].pool_blocks) - 1}: The adapter is not on this host."
    assert [first, last] == group["llama"].answers[::2]


def test_malformed_media_fails_only_its_own_request(group):
    malformed, *others = group["malformed"].answers
    assert "does not take" in malformed.error and others == group["mllama"].answers[1:]


def test_the_ranks_agree_on_one_pool(group):
    assert len(set(group["default-pool"].pool_blocks)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_ranks_peak_memory_is_close_to_its_share_of_the_weights(group, jobs):
    peaks = group["big"].peak_bytes
    share = Path(jobs["big"].model, "model.safetensors").stat().st_size / len(peaks)
    assert all(0.9 * share < peak < 1.2 * share for peak in peaks)


@pytest.mark.full
def test_smollm2_on_three_ranks_matches_one_and_is_the_same_alone_and_in_a_batch():
    """With three ranks, unlike two, the order of a sum shows."""
    prompts = [random_ids(length, 49152, seed=length) for length in (21, 8, 34)]
    requests = [ask(prompt, 4, temperature=0, **SCORED) for prompt in prompts]
    job = Job(SMOL, requests, devices={"kv_cache_dtype": "float32"})
    group = run_in_group({"batch": job, "alone": replace(job, requests=requests[1:2])}, 3, 1)
    assert max(map(distance, group["batch"].answers, run_job(job).answers)) < TOLERANCE
    assert group["alone"].answers == group["batch"].answers[1:2]
