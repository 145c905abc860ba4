"""Layers are sorted into few groups that waste little of a block, and windows let a small pool serve a long context."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_engine.cache_groups import CacheSpec, Cross, Full, Window, blocks_to_run, group_layers, longest_sequence

CONTEXT = 1 << 17
LOCAL = Window(1024)


def layers(*runs):
    """Each run is (how many layers, kind, KV heads, head size)."""
    return list(enumerate(CacheSpec(*spec) for count, *spec in runs for _ in range(count)))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        pytest.param(layers((32, Full(), 8, 128)), [(Full(), 32)], id="llama"),
        pytest.param(layers((13, LOCAL, 4, 256), (13, Full(), 4, 256)), [(LOCAL, 13), (Full(), 13)], id="gemma 2"),
        pytest.param(layers((12, LOCAL, 4, 256), (13, Full(), 4, 256)), [(LOCAL, 12), (Full(), 13)], id="uneven"),
        pytest.param(layers((50, LOCAL, 16, 256), (10, Full(), 4, 512)), [(LOCAL, 5)] * 10 + [(Full(), 10)], id="31B"),
        pytest.param(layers((12, LOCAL, 1, 256), (3, Full(), 1, 512)), [(LOCAL, 6)] * 2 + [(Full(), 3)], id="E2B"),
        pytest.param(layers((32, Full(), 8, 128), (8, Cross(), 8, 128)), [(Full(), 8)] * 4 + [(Cross(), 8)], id="11B"),
        pytest.param(layers((2, Window(CONTEXT), 8, 64), (2, Full(), 8, 64)), [(Full(), 4)], id="endless window"),
    ],
)
def test_published_models_get_groups_of_equal_bytes(model, expected):
    assert [(group.spec.kind, len(group.layers)) for group in group_layers(model, CONTEXT)] == expected


SPECS = st.builds(CacheSpec, st.sampled_from([Full(), LOCAL, Cross()]), st.integers(1, 3), st.sampled_from([64, 80]))


@given(st.lists(SPECS, min_size=1, max_size=40))
def test_every_layer_is_in_one_group_of_its_own_spec(specs):
    grouped = [(layer, group.spec) for group in group_layers(enumerate(specs), CONTEXT) for layer in group.layers]
    assert sorted(grouped, key=lambda pair: pair[0]) == list(enumerate(specs))


def test_a_pool_that_holds_a_window_and_a_step_limits_only_the_full_layers():
    window_blocks = blocks_to_run([LOCAL], CONTEXT, 0, 512)
    assert longest_sequence([LOCAL], window_blocks, CONTEXT, 0, 512) == CONTEXT
    assert longest_sequence([LOCAL, Full()], window_blocks + 1000, CONTEXT, 0, 512) == 16_000
    assert longest_sequence([Full(), Cross()], 1000, CONTEXT, 1600, 512) == 14_400
