"""When a request whose workers die is given up."""

import pytest

from baton_api.replicas.retries import MAX_DEATHS_IN_A_ROW, RetryState, WorkerLost
from baton_shared.errors import RequestError


def test_deaths_that_nothing_explains_end_a_request_only_if_it_never_advances():
    retries = RetryState()
    for _ in range(3):
        retries.note_progress()
        for _ in range(MAX_DEATHS_IN_A_ROW - 1):
            retries.note_loss(WorkerLost(died=True), "engine")
    with pytest.raises(RequestError, match="in a row died") as raised:
        retries.note_loss(WorkerLost(died=True), "engine")
    assert raised.value.status == 503
