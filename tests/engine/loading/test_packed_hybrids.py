"""A recurrent layer's projections load from quantized checkpoints, which often leave the small ones in 16 bits."""

import pytest

from tests.support.family_checkpoints import family_checkpoint
from tests.support.models import load, logits_of, random_ids, transformers_model
from tests.support.packed_checkpoints import pack_checkpoint

IDS = random_ids(20)
# AWQ packs the outputs by eight and GPTQ the inputs, so these have multiples of that.
DELTA_NET = {"linear_num_value_heads": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
FAMILIES = {"qwen3_5_text": DELTA_NET, "qwen3_next": DELTA_NET, "lfm2": {}, "nemotron_h": {}, "granitemoehybrid": {}}
KINDS = ["awq", "gptq-act-order", "w4a16", "fp8-blocks", "modelopt-nvfp4"]


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(family, kind, marks=[] if (family, kind) == ("qwen3_5_text", "awq") else pytest.mark.full)
        for family in FAMILIES
        for kind in KINDS
    ],
)
def test_a_hybrid_matches_its_dequantized_weights(tmp_path, family, kind):
    path = family_checkpoint(tmp_path / "model", family, **FAMILIES[family])
    twin = pack_checkpoint(path, kind, matching=r"\.(in_proj|in_proj_(qkvz?|z)|out_proj|[qkvo]_proj)\.")
    model = load(path)
    model.assert_close(model.logits(IDS), logits_of(transformers_model(twin), IDS))
