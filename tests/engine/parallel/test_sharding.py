"""How a model is dealt out to ranks, and ranks to hosts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_engine.models.experts_spec import ExpertsSpec
from baton_engine.models.families.mixtures import with_experts
from baton_engine.models.sharding import Shard
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec, MlpSpec
from baton_engine.models.weight_spec import NormSpec, WeightSpec
from baton_engine.parallel.rank_info import find_rank_info
from baton_shared.errors import StartupError
from baton_shared.settings.parallel import ParallelSettings

TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "first", "WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}


def decoder(heads, kv_heads, layers=4, **attention):
    layer = AttentionSpec(heads, kv_heads, 8, 1.0, **attention), MlpSpec(96, "silu", True)
    return DecoderSpec(320, 8 * heads, 128, NormSpec(1e-5), (layer,) * layers, tied=True)


@given(st.integers(1, 16), st.integers(16, 200_000))
def test_any_width_is_dealt_out_whole_and_nearly_evenly(shards, width):
    spans = Shard(tp_size=shards).slices(WeightSpec("up", (width, 8), split="outputs"))
    assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), width]
    assert all(0 < span.stop - span.start <= 1.25 * width / shards + 1 for span in spans)


def test_qwen2_vl_72b_is_cut_between_its_fp8_blocks():
    assert all(
        span.start % 128 == 0 for span in Shard(tp_size=8).slices(WeightSpec("down", (8192, 29568), split="inputs"))
    )


def test_with_more_ranks_than_kv_heads_each_holds_the_head_that_its_queries_read():
    [keys] = [module for module in decoder(16, 2, 1).weight_specs() if module.role == "k"]
    assert Shard(tp_size=8).slices(keys) == [slice(0, 8)] * 4 + [slice(8, 16)] * 4


@given(st.integers(1, 9), st.integers(9, 100))
def test_every_layer_has_one_stage_and_the_last_stage_has_the_fewest(stages, count):
    runs = [Shard(pp_rank=stage, pp_size=stages).layers(count) for stage in range(stages)]
    assert [layer for run in runs for layer in run] == list(range(count))
    assert 0 < len(runs[-1]) == min(map(len, runs)) >= max(map(len, runs)) - 1


@pytest.mark.parametrize(
    ("shard", "spec", "words"),
    [
        (Shard(tp_size=2), decoder(9, 3), "These sizes do: 1, 3, 9."),
        (Shard(tp_size=8), decoder(28, 4), "These sizes do: 1, 2, 4, 28."),
        (Shard(pp_size=2), decoder(4, 4, kv_source=0), "cannot cut this model"),
        (Shard(pp_size=5), decoder(4, 4), "more than the model's 4 layers"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(shard, spec, words):
    with pytest.raises(StartupError, match=words):
        shard.check(spec)


def test_every_expert_has_one_rank_and_a_rank_that_would_have_none_is_refused():
    shards = [Shard(rank, 4, expert_parallel=True) for rank in range(4)]
    assert [list(shard.experts(6)) for shard in shards] == [[0], [1, 2], [3], [4, 5]]
    with pytest.raises(StartupError, match="cannot deal this model's 3 experts out"):
        shards[0].check(with_experts(decoder(4, 4), ExpertsSpec(3, 2, MlpSpec(96, "silu", True))))


def test_a_stage_stays_on_one_host_and_the_leader_has_the_last():
    rank_infos = [find_rank_info(ParallelSettings(4, 2, 2, node, "first"), {}) for node in (0, 1)]
    assert [(rank_info.rank, rank_info.pp_rank, rank_info.local_world_size) for rank_info in rank_infos] == [
        (0, 1, 4),
        (4, 0, 4),
    ]


@pytest.mark.parametrize(("local_ranks", "master"), [("2", "first"), ("4", "127.0.0.1")])
def test_torchrun_places_a_rank_and_one_host_keeps_to_loopback(local_ranks, master):
    rank_info = find_rank_info(ParallelSettings(2, 2), TORCHRUN | {"LOCAL_WORLD_SIZE": local_ranks})
    assert (rank_info.rank, rank_info.local_rank, rank_info.master, rank_info.starts_others) == (3, 1, master, False)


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
        find_rank_info(settings, environment)
