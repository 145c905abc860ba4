"""The router against round robin, on a simulated fleet."""

import pytest

from bench.routing import WORKLOADS, Fleet


@pytest.mark.parametrize(("engines", "apis"), [(8, 2), pytest.param(64, 8, marks=pytest.mark.full)])
def test_the_router_finds_more_in_the_cache_than_round_robin_and_spreads_the_load(engines, apis):
    workload = WORKLOADS["conversations"]
    routed, in_turn = (Fleet(workload, engines, apis, each).run(16) for each in (False, True))
    assert routed.hit_rate > max(0.75, in_turn.hit_rate + 0.2)
    assert routed.spread < 1.2 * in_turn.spread
