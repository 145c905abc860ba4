"""Groups on NCCL, with their graphs and steps in flight, give one GPU's answers."""

from dataclasses import replace

import pytest
import torch
from msgspec.structs import replace as changed

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import ask
from tests.support.groups import Job, distance, random_adapter, run_in_group, run_job
from tests.support.models import MATCH, random_ids

pytestmark = pytest.mark.full


@pytest.mark.parametrize(("shards", "stages"), [(2, 1), (1, 2), (2, 2), (8, 1)])
def test_a_group_gives_one_devices_logprobs(device, tmp_path, shards, stages):
    on_gpus = device == "cuda"
    if shards * stages > (torch.cuda.device_count() if on_gpus else 2) or (stages > 1 and not on_gpus):
        pytest.skip(f"there are fewer than {shards * stages} GPUs")
    model = tiny_checkpoint(tmp_path / "model", hidden_size=128, num_attention_heads=8)
    length, tokens = (300, 20) if on_gpus else (6, 2)
    requests = [ask(random_ids(length + at, seed=at), tokens, temperature=0, logprobs=2) for at in range(3)]
    requests[2] = changed(requests[2], adapter=random_adapter(model, tmp_path / "adapter"))
    settings = {"backend": "triton", "max_num_seqs": 4, "max_num_batched_tokens": 512 if on_gpus else 16}
    limits = {"async_scheduling": True, "max_step_tokens": settings["max_num_batched_tokens"]}
    job = Job(str(model), requests, settings=settings, devices={"device": device}, limits=limits, ordered=False)
    jobs = {"default": job}
    if on_gpus:
        exact = replace(job, devices=job.devices | {"deterministic": True}, ordered=True)
        jobs |= {"deterministic": exact, "alone": replace(exact, requests=requests[1:2])}

    expected, group = run_job(job).answers, run_in_group(jobs, shards, stages, device)
    assert all(outcome.fallbacks == [] for outcome in group.values())
    assert max(map(distance, group["default"].answers, expected)) < MATCH
    if on_gpus:
        assert group["alone"].answers == group["deterministic"].answers[1:2]
