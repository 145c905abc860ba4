"""A draft model changes no token and no logprob, drafts only while that pays, and must share the vocabulary."""

import json
from dataclasses import replace
from itertools import count

import pytest
import torch
from msgspec import structs

from baton_engine.drafting.drafter import ModelDrafter
from baton_engine.inspection import EngineConfig, inspect
from baton_engine.scheduling.plan import OutOfMemory
from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import tiny_checkpoint, write_json
from tests.support.engines import Engine, ask
from tests.support.families import case_params, write_case
from tests.support.models import random_ids
from tests.support.rewrites import copy_of, save_tensors, tensors_of

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "seed": 7, "choice": 1},
    {"seed": 8, "logit_bias": {9: 4}, "min_tokens": 5, "allowed_token_ids": list(range(5, 200))},
    {"seed": 9, "repetition_penalty": 1.3},
]
REQUESTS = [ask(random_ids(20 + 37 * seed, seed=seed), 40, logprobs=2, **each) for seed, each in enumerate(SAMPLINGS)]


def blurred(model, path):
    """A copy that agrees with the model often, but not always."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: x * (1 + 0.15 * torch.randn(x.shape, generator=generator)) for name, x in tensors_of(model).items()
    }
    save_tensors(copy_of(model, path), tensors)
    return path


def drafting(engine, clock=lambda: 0.0, draft_limits=None, **limits):
    """Restart it with a draft model that has seen nothing. By the default clock drafts cost nothing, so all pay."""
    runner, own = engine.drafter.runner, engine.draft_limits
    engine.drafter = ModelDrafter(runner, replace(own, **draft_limits or {}), tries_lookup=False, clock=clock)
    return engine.restart(max_drafts=4, **limits)


def with_draft(model, draft):
    engine = Engine(model, speculative_model=str(draft))
    engine.draft_path, engine.draft_limits = draft, engine.drafter.limits
    return engine


@pytest.fixture(
    scope="module",
    params=case_params(["llama", "ministral", "qwen3_5_text", "lfm2"], quick=["llama", "qwen3_5_text"]),
)
def engine(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("drafts")
    model = write_case(root / "model", request.param)
    return with_draft(model, blurred(model, root / "draft"))


@pytest.fixture(scope="module")
def plain(engine):
    return engine.restart().run(*REQUESTS)


def test_drafts_change_nothing_alone_or_together(engine, plain):
    for request, expected in zip(REQUESTS[:3], plain, strict=False):
        assert drafting(engine).run(request) == [expected]
        assert engine.load.accepted_tokens > 0
    assert drafting(engine, max_step_tokens=7).run(*REQUESTS) == plain
    assert 0 < engine.load.accepted_tokens < engine.load.draft_tokens


def test_drafts_change_nothing_after_a_prefix_hit_a_resume_or_a_preemption(engine, plain):
    drafting(engine).run(*REQUESTS)
    again = engine.run(*REQUESTS)
    assert again == plain and again[2].cached_tokens > 0
    resumed = [
        structs.replace(each, output_ids=answer.token_ids[:9]) for each, answer in zip(REQUESTS, plain, strict=True)
    ]
    assert [each.token_ids for each in drafting(engine).run(*resumed)] == [each.token_ids for each in plain]
    assert engine.load.accepted_tokens > 0
    crowded = [ask(random_ids(20, seed=seed), 100, seed) for seed in range(3)]
    expected = engine.restart().run(*crowded)
    assert drafting(engine, num_blocks=12 * len(engine.cache_groups)).run(*crowded) == expected
    assert engine.load.preemptions and engine.load.accepted_tokens


def test_a_draft_is_the_token_that_the_draft_model_would_write_by_itself(engine, plain, monkeypatch):
    """So its KV and its recurrent state are right after rejections, and when a slot passes to another sequence."""
    drafting(engine)
    propose, proposed = engine.drafter.propose, []

    def noting(limits, reads_prompts):
        drafts = propose(limits, reads_prompts)
        proposed.extend((each.request, each.token_ids[each.prompt_length :], x) for each, x in drafts.items() if x)
        return drafts

    monkeypatch.setattr(engine.drafter, "propose", noting)
    first = REQUESTS[1]
    follow_up = ask([*first.prompt.token_ids, *plain[1].token_ids, 7, 8], 20, temperature=0)
    engine.run(first, REQUESTS[2])
    engine.run(follow_up)
    alone = Engine(engine.draft_path, quantization="int8")
    assert len(proposed) > 10
    for request, answer, drafts in proposed:
        [written] = alone.run(structs.replace(request, output_ids=answer))
        assert written.token_ids[len(answer) :][: len(drafts)] == drafts


def test_a_draft_model_that_lacks_room_or_memory_only_drafts_less(engine, plain, monkeypatch):
    assert drafting(engine, draft_limits={"num_blocks": 7, "context": 80}).run(*REQUESTS) == plain
    assert engine.load.accepted_tokens > 0
    runner, calls = engine.drafter.runner, count(1)

    def failing(plan, submit=runner.submit):
        if next(calls) % 7 == 0:
            raise OutOfMemory
        return submit(plan)

    monkeypatch.setattr(runner, "submit", failing)
    assert drafting(engine).run(*REQUESTS) == plain and next(calls) > 7


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The same model with a draft model that is a copy of it, and with one that has other weights."""
    root = tmp_path_factory.mktemp("pairs")
    model, stranger = tiny_checkpoint(root / "model"), tiny_checkpoint(root / "stranger", seed=1)
    return {"twin": with_draft(model, model), "stranger": with_draft(model, stranger)}


@pytest.mark.parametrize(
    ("draft", "draft_seconds", "row_seconds", "least_speed"),
    [("twin", 0.1, 0.05, 2), ("stranger", 0.1, 0.05, 0.96), ("twin", 1.2, 0.05, 0.96), ("twin", 0.1, 1, 0.96)],
    ids=["pays", "is never right", "is too slow", "verifying is too slow"],
)
def test_it_drafts_only_while_that_pays(pairs, monkeypatch, draft, draft_seconds, row_seconds, least_speed):
    """The clock is made up: a plain step takes one second."""
    engine, spent = pairs[draft], []

    def timed(runner, seconds):
        submit = runner.submit
        monkeypatch.setattr(runner, "submit", lambda plan: spent.append(seconds(plan)) or submit(plan))

    timed(engine.core.executor, lambda plan: 1 + row_seconds * (len(plan.token_ids) - 1))
    timed(engine.drafter.runner, lambda plan: draft_seconds)
    [answer] = drafting(engine, clock=lambda: sum(spent)).run(ask([5], 400, temperature=0))
    assert len(answer.token_ids) / sum(spent) > least_speed


def test_the_draft_model_does_no_work_for_a_crowd_or_for_a_short_answer_to_a_long_prompt(pairs, monkeypatch):
    engine = drafting(pairs["twin"])
    engine.run(ask([5], 8))
    monkeypatch.setattr(engine.drafter.runner, "submit", lambda plan: pytest.fail("The draft model ran."))
    engine.run(*(ask(random_ids(9, seed=seed), 20, seed) for seed in range(5)))
    engine.run(ask(random_ids(400), 10))


def check(model, draft):
    findings = {}
    folder = open_model(ModelSettings(str(model), speculative_model=str(draft)))
    inspection = inspect(folder, EngineConfig(), findings.__setitem__)
    inspection.estimate_memory(findings.__setitem__)
    return inspection, findings


def test_check_counts_the_draft_model(tiny_model):
    inspection, findings = check(tiny_model, tiny_model)
    assert "Llama" in findings["Draft model"] and "of KV" in findings["Draft memory"]
    types = torch.device("cpu"), torch.float32, torch.float32
    weights, block, _ = replace(inspection, draft=None).rank_bytes(*types)
    pool = block * min(4 * inspection.context, 32768) // 16
    assert weights / 4 < inspection.rank_bytes(*types)[0] - weights - pool < weights / 3


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    file = copy_of(tiny_model, tmp_path / "draft") / "tokenizer.json"
    file.write_text(file.read_text().replace("<|im_start|>", "<|other|>"))
    check(tiny_model, file.parent)  # Special tokens may differ.
    tokenizer = json.loads(file.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    write_json(file, tokenizer)
    with pytest.raises(StartupError, match=r"--speculative-model: .* another vocabulary .* is 'b', not 'a'"):
        check(tiny_model, file.parent)


def test_a_draft_model_may_pad_its_vocabulary_differently(tmp_path):
    small, padded = tiny_checkpoint(tmp_path / "small"), tiny_checkpoint(tmp_path / "padded", vocab_size=1024)
    for model, draft in ((small, padded), (padded, small)):
        engine = with_draft(model, draft)
        requests = ask([5], 40, temperature=5), ask([6], 40, allowed_token_ids=[7, engine.info.vocab_size - 1])
        assert engine.restart().run(*requests) == drafting(engine).run(*requests) and engine.load.draft_tokens
