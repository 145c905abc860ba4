"""A picture model's folder with no weights, which is all that preprocess reads."""

import pytest

from tests.support.checkpoints import write_json
from tests.support.processor_folders import write_picture_files


@pytest.fixture
def picture_model(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "qwen2_vl", "eos_token_id": 2, "vision_config": {}})
    write_picture_files(tmp_path, "qwen2_vl")
    return tmp_path
