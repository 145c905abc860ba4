"""Each vision and audio family gives transformers' logprobs through a real engine, however it is scheduled."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from baton_engine.cache_groups import Window, blocks_to_hold
from baton_engine.models.towers import layers
from baton_engine.scheduling.sequence import count_cross_keys
from baton_shared.errors import RequestError
from baton_shared.links.tensors import attach, detach
from baton_shared.messages.engine import Adapter
from baton_shared.messages.prompt import TensorRef
from tests.support.engines import Engine
from tests.support.families import case_params
from tests.support.media_cases import TOP, Case, Reference, run, text_case
from tests.support.media_checkpoints import MEDIA_FAMILIES, tiny_media_checkpoint

TOLERANCE = 2e-3  # everything is float32
BEFORE = "Here is something that fills more than a block: "
AFTER = "Now tell me, in as many words as you like, what that is."
# Between them these have every way in which a tower's output reaches the decoder.
VARIED = ["idefics3", "whisper", "qwen3_vl", "gemma4", "mistral3", "mllama", "voxtral"]


@pytest.fixture(scope="module", params=case_params(MEDIA_FAMILIES, quick=VARIED))
def rig(request, tmp_path_factory):
    path = tiny_media_checkpoint(tmp_path_factory.mktemp(request.param), request.param, window_seconds=2.56)
    reference = Reference(path, request.param)
    first, second, third = map(reference.part, range(3))
    return SimpleNamespace(
        reference=reference,
        engine=Engine(path, threads=1),
        one=reference.case([BEFORE, first, AFTER]),
        like_one=reference.case([BEFORE, third, AFTER]),
        two=reference.case([BEFORE, second, "And?"], ["Go on."], [first, AFTER]),
        adjacent=reference.case([third, second, AFTER]),
    )


@pytest.fixture
def plans(rig, monkeypatch):
    """Those that the engine runs."""
    executor, seen = rig.engine.core.executor, []
    submit = executor.submit
    monkeypatch.setattr(executor, "submit", lambda plan: seen.append(plan) or submit(plan))
    return seen


def alone(rig, case, **options):
    return run(rig.engine.restart(), case, **options)[0]


def test_every_position_matches_with_one_and_two_parts(rig):
    for case in (rig.one, rig.two, rig.adjacent):
        answer = alone(rig, case, prompt_logprobs=TOP)
        assert len(answer.prompt_logprobs) == len(case.prompt.token_ids) - 1
        assert rig.reference.distance(case, answer) < TOLERANCE


@pytest.mark.parametrize(
    "limits", [{"max_step_tokens": 7}, {"in_flight": 2, "async_scheduling": True}, {"max_drafts": 3}]
)
def test_chunks_and_batch_mates_change_no_bit(rig, limits):
    cases = [text_case(), rig.two, rig.one, text_case(40, 1), rig.adjacent, rig.like_one]
    expected = [alone(rig, case) for case in cases]
    if "max_step_tokens" in limits and any(group.bidirectional for group in rig.engine.cache_groups):
        largest = max(unit.rows for case in cases for unit in case.prompt.media)  # It must fit a step.
        limits = {"max_step_tokens": largest, "interleaved_prefill_tokens": 7}
    assert run(rig.engine.restart(**limits), *cases) == expected
    if rig.reference.family != "whisper":  # transformers has no Whisper without audio
        assert rig.reference.distance(cases[0], expected[0]) < TOLERANCE


def test_a_later_turn_neither_encodes_nor_reads_the_media_again(rig, plans):
    for case in (rig.one, rig.two):
        ids = case.prompt.token_ids
        later = Case(replace(case.prompt, token_ids=[*ids[:-3], 110, 120, 130]), case.frames, case.parts)
        expected = alone(rig, later)
        alone(rig, case)
        plans.clear()
        [answer] = run(rig.engine, later)
        assert answer == expected and answer.cached_tokens == (len(ids) - 3) // 16 * 16
        assert not any(plan.tower_runs for plan in plans)


def test_the_same_words_about_other_media_get_their_own_answer(rig):
    assert rig.like_one.prompt.token_ids == rig.one.prompt.token_ids
    expected, other = alone(rig, rig.like_one), alone(rig, rig.one)
    assert run(rig.engine, rig.like_one) == [expected] != [other]


def test_a_preempted_sequence_resumes_with_the_same_answer_though_its_media_was_dropped(rig):
    cases = [rig.one, rig.two, rig.like_one, rig.two]  # Short prompts go first, so the long ones have to meet.
    groups = rig.engine.cache_groups
    has_window = any(isinstance(group, Window) for group in groups)  # It frees blocks, so the pool fills later.
    options = {"max_tokens": 200 if has_window else 60, "allowed_token_ids": list(range(100, 300))}
    expected = [alone(rig, case, **options) for case in cases]
    prompts = [rig.two.prompt] * 2
    room = sum(blocks_to_hold(groups, len(each.token_ids) + 16, count_cross_keys(each.media)) for each in prompts)
    if has_window:
        room = blocks_to_hold(groups, len(rig.two.prompt.token_ids) + 200)
    engine = rig.engine.restart(num_blocks=room, cached_media_rows=0, prefix_caching=False)
    assert run(engine, *cases, **options) == expected and engine.load.preemptions
    assert rig.reference.distance(rig.two, expected[1]) < TOLERANCE


def test_a_step_encodes_one_costly_unit_while_a_stream_goes_on(rig, plans):
    prompt = replace(rig.two.prompt, media=[replace(unit, cost=10**6) for unit in rig.two.prompt.media])
    costly, expected = Case(prompt, rig.two.frames, rig.two.parts), alone(rig, rig.two)
    for mates in ([], [text_case()]):
        plans.clear()
        assert run(rig.engine.restart(), *mates, costly)[-1] == expected
        assert max(len(plan.tower_runs) for plan in plans) == 1
    assert all(0 in plan.slots for plan in plans[:6])


def test_a_tower_reports_progress_within_its_layers_and_takes_its_largest_unit(rig, monkeypatch):
    tower, calls = rig.engine.core.executor._model.tower, []
    unit = rig.one.prompt.media[0]
    tensors = {name: torch.from_numpy(detach(rig.one.frames, ref)) for name, ref in unit.tensors.items()}
    whole = tower.encode(tensors, unit.options, lambda: calls.append("whole"))
    monkeypatch.setattr(layers, "SLICE_SCORES", 200)
    torch.testing.assert_close(tower.encode(tensors, unit.options, lambda: calls.append("sliced")), whole)
    if rig.reference.family != "gemma4_unified":  # Its tower has no layers.
        assert calls.count("sliced") > calls.count("whole") >= 10
    assert len(tower.encode(*tower.largest_unit(100), lambda: None)) >= unit.rows


def test_a_malformed_unit_fails_its_own_request_alone(rig):
    unit, expected = rig.one.prompt.media[0], alone(rig, rig.two)
    [(name, ref)] = unit.tensors.items()
    frames = list(rig.one.frames)
    array = detach(frames, ref)
    arrays = [array[..., :2], array[..., 1:, :], array[None], array.astype(np.int32), array * np.float32("nan")]
    changes = [{"tensors": {}}, *({"tensors": {name: attach(frames, each)}} for each in arrays)]
    if unit.options:
        changes += [{"options": {}}, {"options": unit.options | {"std": [0, 0, 0]}}]
    if "aspect_ratio_id" in unit.options:
        changes.append({"options": unit.options | {"aspect_ratio_id": 9}})

    def changed(**change):
        media = [replace(unit, digest=b"malformed", **change), *rig.one.prompt.media[1:]]
        return Case(replace(rig.one.prompt, media=media), frames, [])

    for change in changes:
        bad, good = run(rig.engine.restart(), changed(**change), rig.two)
        assert "does not take" in bad.error and good == expected
    refs = [TensorRef(99, ref.dtype, ref.shape), TensorRef(0, "object", ref.shape), TensorRef(0, ref.dtype, (3,))]
    for change in ({"spans": []}, {"spans": [(5, 9999)]}, *({"tensors": {name: each}} for each in refs)):
        with pytest.raises(RequestError, match="does not match"):
            run(rig.engine.restart(), changed(**change))


def test_an_adapter_of_the_text_part_matches_peft(rig, tmp_path):
    from peft import LoraConfig, get_peft_model

    adapted, base = copy.copy(rig.reference), alone(rig, rig.two)
    config = LoraConfig(r=4, target_modules=r".*(text_model|language_model|decoder)\..*(_proj|fc\d)")
    with warnings.catch_warnings(action="ignore"):
        adapted.model = get_peft_model(copy.deepcopy(adapted.model), config).eval()
        generator = torch.Generator().manual_seed(0)
        for name, parameter in adapted.model.named_parameters():
            if ".lora_" in name:
                parameter.data = torch.randn(parameter.shape, generator=generator) * 0.1
        adapted.model.save_pretrained(tmp_path, save_embedding_layers=False)
    [answer] = run(rig.engine, rig.two, adapter=Adapter(str(tmp_path), "tuned"))
    assert adapted.distance(rig.two, answer) < TOLERANCE < 0.1 < rig.reference.distance(rig.two, answer)
    assert run(rig.engine, rig.two) == [base]


@pytest.mark.full  # it tests the tests
@pytest.mark.parametrize(
    ("rig", "building_block"),
    [
        ("gemma3", "running.inputs.InputBuffers._stage_pictures"),
        ("gemma4_unified", "running.inputs.InputBuffers._stage_pictures"),
        ("qwen3_vl", "running.inputs.InputBuffers._stage_positions"),
        ("qwen3_vl", "models.decoder.Decoder._add_deepstack"),
    ],
    indirect=["rig"],
)
def test_the_cases_notice_a_building_block_that_is_taken_out(rig, building_block, monkeypatch):
    monkeypatch.setattr(f"baton_engine.{building_block}", lambda *_: None)
    assert rig.reference.distance(rig.two, alone(rig, rig.two, prompt_logprobs=TOP)) > 10 * TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_the_other_back_ends_match_in_a_mixed_batch(rig, backend, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
        for slow in ("check_kernels", "capture_graphs"):  # so no kernel can be swapped for its fallback, either
            monkeypatch.setattr(f"baton_engine.startup.WarmUp.{slow}", lambda *_: None)
    engine = Engine(rig.reference.path, backend=backend, threads=1, max_num_seqs=2)
    case = rig.reference.case(["a", rig.reference.part(1), "b", rig.reference.part(3), "c"])
    assert rig.reference.distance(case, run(engine, text_case(3), case, max_tokens=2)[1]) < 0.05
