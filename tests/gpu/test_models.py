"""Each family, and so each kind of layer, gives its reference's logits on the device."""

import pytest

from tests.support.families import FAMILY_CASES, build_case
from tests.support.models import load, random_ids

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    "case", [case if case == "llama" else pytest.param(case, marks=pytest.mark.gpu) for case in FAMILY_CASES]
)
def test_each_family_matches_its_reference(device, case, tmp_path):
    ids = random_ids(34)
    expected, driver = build_case(tmp_path, case, ids), load(tmp_path, "triton", device=device)
    driver.assert_close(driver.logits(ids, chunk=33), expected)
