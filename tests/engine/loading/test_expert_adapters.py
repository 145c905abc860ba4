"""LoRA adapters on experts give peft's logits, in each way that they are saved, or are refused."""

import pytest
import torch
from msgspec.structs import replace

from baton_shared.errors import RequestError
from baton_shared.messages.engine import Adapter
from tests.support.adapters import peft_adapter
from tests.support.engines import Engine, ask
from tests.support.families import write_case
from tests.support.models import CPU_BACKENDS, Sequence, distance, load, logits_of, random_ids, transformers_model
from tests.support.rewrites import copy_of, edit_json, edit_tensors, save_tensors, tensors_of

IDS = random_ids()
TOLERANCE = 0.003
FILE = "adapter_model.safetensors"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = "base_model.model.model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("base"), "mixtral")


def adapter_for(base, path, stacks=STACKS, **options):
    """(its folder, peft's logits)."""
    options = {"target_modules": ["q_proj"], "target_parameters": stacks} | options
    return path, logits_of(peft_adapter(base, path, **options), IDS)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return adapter_for(base, tmp_path_factory.mktemp("adapter"), rank_pattern={"gate_up_proj": 6})


def logits_with(base, folder):
    model = load(base)
    model.model.load_adapter(2, model.model.read_adapter(str(folder)))
    return model.logits(IDS, adapter_index=2)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_adapters_of_rising_ranks_share_a_batch_and_an_index_forgets_what_it_held(base, adapter, tmp_path, backend):
    small = adapter_for(base, tmp_path / "small", STACKS[1:], seed=1, r=2)
    attention = adapter_for(base, tmp_path / "attention", [], seed=2)
    model = load(base, backend)
    loads = [(0, attention), (1, small), (3, adapter), (0, adapter), (0, attention)]
    moves = [model.model.load_adapter(index, model.model.read_adapter(str(folder))) for index, (folder, _) in loads]
    assert moves == [False, True, True, False, False]
    expected = {0: attention[1], -1: logits_of(transformers_model(base), IDS), 1: small[1], 3: adapter[1]}
    mixed = model.together([Sequence(IDS, index) for index in expected], [9, 50, 1, 16])
    for (index, wanted), logits in zip(expected.items(), mixed, strict=True):
        assert distance(logits, wanted) < TOLERANCE
        if backend == "cpu":
            assert torch.equal(logits, model.logits(IDS, adapter_index=index))


def test_captured_steps_use_an_adapter_on_experts_that_comes_after_them(base, adapter, tmp_path):
    adapter_for(base, tmp_path, [])
    first, second = (
        replace(ask(IDS[:9], 6, temperature=0, logprobs=3), adapter=Adapter(str(folder), folder.name))
        for folder in (tmp_path, adapter[0])
    )
    engine = Engine(base, threads=1)
    before = engine.run(first)
    assert engine.run(second) == Engine(base, threads=1).run(second) != before
    assert engine.run(first) == before


def test_one_that_an_older_peft_saved_the_other_way_round_gives_the_same_logits(base, adapter, tmp_path):
    folder = copy_of(adapter[0], tmp_path / "older")
    tensors = tensors_of(folder, FILE)
    for a in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        b = a.replace("lora_A", "lora_B")
        inward, outward = tensors[a].unflatten(0, (5, -1)), tensors[b].unflatten(1, (-1, 5))
        tensors[a], tensors[b] = outward.permute(2, 1, 0).flatten(0, 1), inward.permute(2, 1, 0).flatten(1)
    save_tensors(folder, tensors, FILE)
    assert distance(logits_with(base, folder), adapter[1]) < TOLERANCE


def test_one_with_matrices_for_some_single_experts_matches_the_merged_weights(base, tmp_path):
    """That is how PEFT saved them while transformers had a linear layer for each expert."""
    merged, folder, generator = copy_of(base, tmp_path / "merged"), tmp_path / "adapter", torch.manual_seed(0)
    adapter_for(base, folder, [])
    weights, matrices = tensors_of(base), {}
    for module in ("0.w1", "0.w2", "3.w2", "4.w3"):
        name = f"model.layers.1.block_sparse_moe.experts.{module}"
        outputs, inputs = weights[f"{name}.weight"].shape
        a, b = (torch.randn(shape, generator=generator) * 0.1 for shape in ((4, inputs), (outputs, 4)))
        matrices |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        weights[f"{name}.weight"] += 2 * b @ a
    save_tensors(merged, weights)
    save_tensors(folder, matrices, FILE)
    expected = logits_of(transformers_model(merged), IDS)
    assert distance(logits_with(base, folder), expected) < TOLERANCE < 0.1 < distance(load(base).logits(IDS), expected)


def test_square_stacks_load_only_from_a_peft_whose_way_round_is_known(tmp_path):
    base = write_case(tmp_path / "base", "mixtral", intermediate_size=64)
    folder, expected = adapter_for(base, tmp_path / "adapter", STACKS[1:])
    assert distance(logits_with(base, folder), expected) < TOLERANCE
    edit_json(folder / "adapter_config.json", peft_version="0.18.0")
    with pytest.raises(RequestError, match="only square matrices of the experts"):
        logits_with(base, folder)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"target_parameters": None}, {}, r"no projection of this model matches .*mlp\.experts"),
        ({"target_parameters": "gate_up_proj"}, {}, "target_parameters"),
        ({}, {f"{EXPERTS}.lora_A.weight": torch.ones(24, 40)}, r"lora_A.weight is F32 \[24, 40\], where .* \[20, 40\]"),
        ({}, {f"{EXPERTS}.lora_B.weight": None}, "only one of lora_A and lora_B"),
    ],
)
def test_any_other_is_refused_by_name(base, adapter, tmp_path, config, tensors, message):
    folder = copy_of(adapter[0], tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **config)
    edit_tensors(folder, tensors, FILE)
    with pytest.raises(RequestError, match=message):
        logits_with(base, folder)
