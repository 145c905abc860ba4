"""Experts load in every quantized format, whether each has tensors of its own or they are stacked either way."""

import pytest
import torch

from baton_engine.inspection import EngineConfig, inspect
from baton_engine.kernels.reference.experts import ExpertStack
from baton_engine.loading.formats.integers import IntegerScheme
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.encoded_weights import encoded_weight
from tests.support.families import case_params
from tests.support.family_checkpoints import family_checkpoint
from tests.support.models import load, logits_of, random_ids, transformers_model
from tests.support.packed_checkpoints import pack_checkpoint, stack_experts
from tests.support.rewrites import copy_of, save_tensors, tensors_of

IDS = random_ids(20)
KINDS = ["fp8-blocks", "modelopt-fp8", "modelopt-nvfp4", "modelopt-mxfp4", "w8a8"]  # that keep the name `weight`
OTHERS = ["mxfp4-blocks", "awq", "gptq", "gptq-act-order", "w4a16", "w4a16-asymmetric-act-order", "nvfp4", "mxfp4"]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Its gate and up together are square, so only the other stack shows whether they are transposed."""
    return family_checkpoint(tmp_path_factory.mktemp("mixture"), "qwen3_moe", moe_intermediate_size=32)


def packed_mixture(mixture, path, layout, kind):
    """The folder, and one with the same weights dequantized."""
    copy_of(mixture, path)
    if layout != "by expert":
        stack_experts(path, layout == "transposed")
    twin = pack_checkpoint(path, kind, matching="experts", transposed=layout == "transposed")
    if layout == "transposed":
        save_tensors(twin, {name: x.mT if x.dim() == 3 else x for name, x in tensors_of(twin).items()})
    return path, twin


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        *((layout, kind) for layout in ("by expert", "stacked") for kind in KINDS + OTHERS),
        *(("transposed", kind) for kind in KINDS),
    ],
)
def test_experts_match_their_dequantized_weights(mixture, tmp_path, layout, kind):
    path, twin = packed_mixture(mixture, tmp_path / "model", layout, kind)
    model = load(path)
    model.assert_close(model.logits(IDS), logits_of(transformers_model(twin), IDS))


@pytest.mark.parametrize("kind", case_params(KINDS + OTHERS, quick=["gptq-act-order"]))
def test_the_cpu_back_end_multiplies_them(mixture, tmp_path, kind):
    """It rounds activations to 8 bits, which may flip a choice of experts, so the typical token is compared."""
    path, twin = packed_mixture(mixture, tmp_path / "model", "by expert", kind)
    gaps = load(path, "cpu").logits(IDS).log_softmax(-1) - logits_of(transformers_model(twin), IDS).log_softmax(-1)
    assert gaps.abs().median() < 0.03


@pytest.mark.parametrize("kind", ["fp8-blocks", "modelopt-nvfp4", "w4a16"])
def test_stacks_that_are_a_modules_weight(tmp_path, kind):
    path = family_checkpoint(tmp_path / "model", "granitemoe")
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in tensors_of(path)
    twin = pack_checkpoint(path, kind)
    model = load(path)
    model.assert_close(model.logits(IDS), logits_of(transformers_model(twin), IDS))


def test_check_counts_the_experts_of_a_stack(mixture, tmp_path):
    path, _ = packed_mixture(mixture, tmp_path / "model", "stacked", "mxfp4-blocks")
    findings = {}
    inspect(open_model(ModelSettings(str(path))), EngineConfig(), findings.__setitem__)
    assert findings["Quantization"] == "MXFP4 in 24 matrices of experts"


def test_a_ranks_slices_of_experts_stay_alike_whatever_their_input_orders():
    generator = torch.Generator().manual_seed(0)
    experts = [encoded_weight("gptq-act-order", 8, 512, generator) for _ in range(12)]
    assert len({weight.take_columns(256, 512).width for weight, _ in experts}) > 1
    shards = [weight.take_columns(256, 512, same_width=True) for weight, _ in experts]
    assert ExpertStack.of(shards).joined is not None
    for shard, (_, real) in zip(shards, experts, strict=True):
        torch.testing.assert_close(shard.dequantize(), real[:, 256:])


@pytest.mark.parametrize("inputs", [256, 200])
def test_an_act_order_expert_that_calibration_never_reached_is_stored_as_the_others(inputs):
    scheme, generator = IntegerScheme(4, 64, act_order=True), torch.Generator().manual_seed(0)
    words = torch.randint(1 << 31, (8, inputs // 8), dtype=torch.int32, generator=generator)
    scales, in_order = torch.rand(8, 4, generator=generator), torch.arange(inputs) // 64
    orders = [in_order[torch.randperm(inputs, generator=generator)], in_order, None]
    experts = [scheme.weight(words, inputs, scales, None, order, None) for order in orders]
    assert ExpertStack.of(experts).joined is not None
    assert ExpertStack.of([each.take_columns(96, inputs, same_width=True) for each in experts]).joined is not None
    plain = IntegerScheme(4, 64).weight(words, inputs, scales, None, in_order, None)
    assert plain.input_order is None and torch.equal(experts[2].dequantize(), plain.dequantize())
