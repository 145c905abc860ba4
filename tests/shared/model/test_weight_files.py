"""Shards that have no index are accounted for by their names."""

import pytest

from baton_shared.errors import StartupError
from baton_shared.model.weight_files import choose_weight_files


def shards(*numbers):
    return [f"model-{number:05}-of-00003.safetensors" for number in numbers]


@pytest.mark.parametrize("numbers", [(1, 2, 3), (0, 1, 2), (0, 1, 2, 3)])
def test_shards_may_count_from_one_or_from_zero(tmp_path, numbers):
    assert choose_weight_files("model", tmp_path, shards(*numbers), "auto") == shards(*numbers)


@pytest.mark.parametrize(("numbers", "missing"), [((2, 3), 1), ((1, 3), 2), ((1, 2), 3), ((0, 1), 2)])
def test_a_missing_shard_is_named(tmp_path, numbers, missing):
    with pytest.raises(StartupError, match=f"lacks {shards(missing)[0]}"):
        choose_weight_files("model", tmp_path, shards(*numbers), "auto")
