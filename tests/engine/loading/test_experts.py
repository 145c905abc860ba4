"""A mixture of experts gives the same logits however its experts are stored, and a fault in them is named."""

import re
from functools import cache

import pytest
import torch

from baton_shared.errors import StartupError
from tests.support.families import MIXTURES, case_params, write_case
from tests.support.models import load, random_ids, transformers_model
from tests.support.rewrites import copy_of, edit_json, edit_tensors, make_native, save_tensors, shard, tensors_of

IDS = random_ids(20)
STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives a case's folder as transformers saves it, and its logits, which test_families.py judges."""

    @cache
    def build(case):
        path = write_case(tmp_path_factory.mktemp(case), case)
        return path, load(path, "cpu").logits(IDS)

    return build


def transposed(tensors):
    return {name: tensor.mT if STACK.fullmatch(name) else tensor for name, tensor in tensors.items()}


def one_by_one(tensors):
    """As the tools that quantize transformers' modules save them."""
    split = {name: tensor for name, tensor in tensors.items() if not STACK.fullmatch(name)}
    for stack in filter(None, map(STACK.fullmatch, tensors)):
        roles = stack[2].split("_")
        for expert, matrix in enumerate(tensors[stack[0]]):
            for role, part in zip(roles, matrix.chunk(len(roles)), strict=True):
                split[f"{stack[1]}.{expert}.{role}_proj.weight"] = part
    return split


@pytest.mark.parametrize("case", case_params(MIXTURES, quick=["granitemoe", "laguna"]))
def test_stacked_transposed_and_single_experts_give_the_same_bits(published, case, tmp_path):
    original, expected = published(case)
    path, in_memory = copy_of(original, tmp_path / "model"), transformers_model(original).state_dict()
    assert any(map(STACK.fullmatch, in_memory))
    for tensors in (in_memory, transposed(in_memory), one_by_one(in_memory)):
        save_tensors(path, {name: tensor.clone() for name, tensor in tensors.items()})
        assert torch.equal(load(path, "cpu").logits(IDS), expected)


@pytest.mark.parametrize("torch_files", [False, True])
def test_a_layers_experts_may_lie_in_several_files(published, tmp_path, torch_files):
    original, expected = published("mixtral")
    shard(path := copy_of(original, tmp_path / "model"), torch_files=torch_files)
    assert torch.equal(load(path, "cpu").logits(IDS), expected)


def test_mixtral_gives_the_same_bits_in_mistrals_own_layout(tmp_path):
    path = write_case(tmp_path, "mixtral", rms_norm_eps=1e-5, tie_word_embeddings=False)
    expected = load(path, "cpu").logits(IDS)
    tensors = tensors_of(path)
    save_tensors(path, {name.replace("block_sparse_moe", "feed_forward"): each for name, each in tensors.items()})
    make_native(path, moe={"num_experts": 5, "num_experts_per_tok": 2})
    assert torch.equal(load(path, "cpu").logits(IDS), expected)


def test_prediction_heads_are_passed_over_but_a_layer_that_the_config_lacks_is_not(published, tmp_path):
    original, expected = published("glm4_moe")
    path = copy_of(original, tmp_path / "model")
    head = {name.replace(".1.", ".2.", 1): each for name, each in tensors_of(path).items() if "layers.1." in name}
    edit_tensors(path, head | {"model.layers.2.eh_proj.weight": torch.ones(64, 128)})
    edit_json(path / "config.json", num_nextn_predict_layers=1)
    assert torch.equal(load(path, "cpu").logits(IDS), expected)
    edit_json(path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(StartupError, match=r"no place for model\.layers\.2\."):
        load(path)


@pytest.mark.parametrize(
    ("case", "keys", "message"),
    [
        ("mixtral", {"num_local_experts": 4}, r"no place for .*experts\.4\..*not those that the config describes"),
        ("mixtral", {"num_local_experts": 6}, r"lacks .*experts\.5\."),
        ("mixtral", {"num_local_experts": 1 << 20}, "above the limit of 4096"),
        ("mixtral", {"num_experts_per_tok": 6}, "to use 6 experts, but has only 5"),
        ("granitemoe", {"intermediate_size": 48}, r"input_linear\.weight is \[5, 80, 64\]"),
        ("glm4_moe", {"n_group": 5}, "5 equal groups cannot be taken from 12 experts"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, r"attn_type_list is \[1, 0\]"),
        ("laguna", {"moe_apply_router_weight_on_input": True}, "moe_apply_router_weight_on_input is true"),
        ("laguna", {"num_attention_heads_per_layer": [4]}, "lists 1 layers of 2"),
    ],
)
def test_a_config_that_does_not_fit_its_experts_is_refused_with_the_cause(published, tmp_path, case, keys, message):
    edit_json(copy_of(published(case)[0], tmp_path / "model") / "config.json", **keys)
    with pytest.raises(StartupError, match=message):
        load(tmp_path / "model")
