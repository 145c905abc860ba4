"""A checkpoint in a packed format gives the logits that transformers gives on the same weights, dequantized."""

import pytest

from tests.support.models import load, logits_of, random_ids, transformers_model
from tests.support.packed_checkpoints import PACKED, pack_checkpoint

IDS = random_ids()


@pytest.mark.parametrize("kind", PACKED)
def test_format_matches_its_dequantized_weights(path, kind):
    expected = logits_of(transformers_model(pack_checkpoint(path, kind)), IDS)
    model = load(path)
    model.assert_close(model.logits(IDS), expected)
