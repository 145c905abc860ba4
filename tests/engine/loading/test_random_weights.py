"""--load-format dummy serves a config with no weights, and says so."""

import pytest

from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.models import load, random_ids


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2_vl"])
def test_every_start_makes_the_same_finite_model_from_the_config_alone(tmp_path, caplog, family):
    path = (tiny_media_checkpoint if family == "qwen2_vl" else tiny_checkpoint)(tmp_path, family)
    (path / "model.safetensors").unlink()
    first, second = (load(path, load_format="dummy").logits(random_ids(20)) for _ in range(2))
    assert first.isfinite().all() and first.std() > 0.01 and first.equal(second)
    assert "THE WEIGHTS ARE RANDOM" in caplog.text


def test_no_replica_and_no_batch_takes_it_for_the_real_model(tiny_model):
    real, random = (open_model(ModelSettings(str(tiny_model), load_format=each)) for each in ("auto", "dummy"))
    assert random.fingerprint not in [real.fingerprint, *real.fingerprint_aliases]
