"""A model that embeds or classifies gives the same numbers on several ranks as on one."""

import pytest
import torch

from baton_shared.messages.pooling import EncodedInput
from tests.support.encoder_checkpoints import add_steps, dense, tiny_encoder
from tests.support.groups import Job, run_in_group, run_job
from tests.support.models import random_ids


@pytest.mark.full
def test_two_stages_of_two_shards_give_one_ranks_outputs(tmp_path):
    inputs, jobs = [EncodedInput(random_ids(length), length // 2) for length in (1, 30, 150, 9)], {}
    for model_type, head in {"mpnet": "", "gte": "", "modernbert": "", "bert": "ForSequenceClassification"}.items():
        tiny_encoder(tmp_path / model_type, model_type, head)
        jobs[model_type] = Job(str(tmp_path / model_type), [], inputs=inputs, limits={"max_step_tokens": 32})
    add_steps(tmp_path / "gte", {"pooling_mode": "cls"}, dense(48, 20))
    for name, outcome in run_in_group(jobs, shards=2, stages=2).items():
        torch.testing.assert_close(outcome.pooled, run_job(jobs[name]).pooled, atol=1e-4, rtol=1e-4)
