"""Experts load in every quantized format, whether each has tensors of its own or they are stacked either way."""

import pytest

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


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        *((layout, kind) for layout in ("by expert", "stacked") for kind in KINDS + OTHERS),
        *(("transposed", kind) for kind in KINDS),
    ],
)
def test_experts_match_their_dequantized_weights(mixture, tmp_path, layout, kind):
    path = copy_of(mixture, tmp_path / "model")
    if layout != "by expert":
        stack_experts(path, layout == "transposed")
    twin = pack_checkpoint(path, kind, matching="experts", transposed=layout == "transposed")
    if layout == "transposed":
        save_tensors(twin, {name: x.mT if x.dim() == 3 else x for name, x in tensors_of(twin).items()})
    model = load(path)
    model.assert_close(model.logits(IDS), logits_of(transformers_model(twin), IDS))
