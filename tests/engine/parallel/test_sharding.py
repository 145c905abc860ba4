"""How a model is dealt out to ranks, and ranks to hosts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_engine.models.sharding import Share
from baton_engine.models.spec import AttentionSpec, DecoderSpec, MlpSpec, Module, NormSpec
from baton_engine.parallel.place import find_place
from baton_shared.errors import StartupError
from baton_shared.settings.parallel import ParallelSettings

TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "first", "WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}


def decoder(heads, kv_heads, layers=4):
    layer = AttentionSpec(heads, kv_heads, 8, 1.0), MlpSpec(96, "silu", True)
    return DecoderSpec(320, 8 * heads, 128, NormSpec(1e-5), (layer,) * layers, tied=True)


@given(st.integers(1, 16), st.integers(16, 200_000))
def test_any_width_is_dealt_out_whole_and_nearly_evenly(shards, width):
    spans = Share(shards=shards).spans(Module("up", (width, 8), split="outputs"))
    assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), width]
    assert all(0 < span.stop - span.start <= 1.25 * width / shards + 1 for span in spans)


def test_qwen2_vl_72b_is_cut_between_its_fp8_blocks():
    assert all(span.start % 128 == 0 for span in Share(shards=8).spans(Module("down", (8192, 29568), split="inputs")))


def test_with_more_ranks_than_kv_heads_each_holds_the_head_that_its_queries_read():
    [keys] = [module for module in decoder(16, 2, 1).modules() if module.role == "k"]
    assert Share(shards=8).spans(keys) == [slice(0, 8)] * 4 + [slice(8, 16)] * 4


@given(st.integers(1, 9), st.integers(9, 100))
def test_every_layer_has_one_stage_and_the_last_stage_has_the_fewest(stages, count):
    runs = [Share(stage=stage, stages=stages).layers(count) for stage in range(stages)]
    assert [layer for run in runs for layer in run] == list(range(count))
    assert 0 < len(runs[-1]) == min(map(len, runs)) >= max(map(len, runs)) - 1


@pytest.mark.parametrize(
    ("share", "spec", "words"),
    [
        (Share(shards=2), decoder(9, 3), "These sizes do: 1, 3, 9."),
        (Share(shards=8), decoder(28, 4), "These sizes do: 1, 2, 4, 28."),
        (Share(stages=5), decoder(4, 4), "more than the model's 4 layers"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(share, spec, words):
    with pytest.raises(StartupError, match=words):
        share.check(spec)


def test_a_stage_stays_on_one_host_and_the_leader_has_the_last():
    places = [find_place(ParallelSettings(4, 2, 2, node, "first"), {}) for node in (0, 1)]
    assert [(place.rank, place.stage, place.local_ranks) for place in places] == [(0, 1, 4), (4, 0, 4)]


@pytest.mark.parametrize(("local_ranks", "master"), [("2", "first"), ("4", "127.0.0.1")])
def test_torchrun_places_a_rank_and_one_host_keeps_to_loopback(local_ranks, master):
    place = find_place(ParallelSettings(2, 2), TORCHRUN | {"LOCAL_WORLD_SIZE": local_ranks})
    assert (place.rank, place.local_index, place.master, place.starts_others) == (3, 1, master, False)


@pytest.mark.parametrize(
    ("settings", "environment", "words"),
    [
        (ParallelSettings(4, nnodes=3), {}, "evenly"),
        (ParallelSettings(4, nnodes=2), {}, "needs --master-addr"),
        (ParallelSettings(4, nnodes=2, node_rank=2), {}, "must be below"),
        (ParallelSettings(2), TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, "torchrun started 4"),
    ],
)
def test_flags_that_place_no_group_are_refused(settings, environment, words):
    with pytest.raises(StartupError, match=words):
        find_place(settings, environment)
