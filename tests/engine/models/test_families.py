"""Every family gives the logits of an independent reference, however its tokens are fed to it."""

import pytest

from tests.support.families import CASES, build_case
from tests.support.models import CPU_BACKENDS, load, random_ids

IDS = random_ids()


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param)
    return path, build_case(path, request.param, IDS)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_logits_match_whole_chunked_from_the_cache_and_in_a_mixed_batch(case, backend):
    path, expected = case
    load(path, backend).assert_matches(IDS, expected)
