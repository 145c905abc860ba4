"""When a request whose workers die is given up."""

import pytest

from baton_api.replicas.attempts import MAX_DEATHS_IN_A_ROW, Attempts, Lost
from baton_shared.errors import RequestError


def test_deaths_that_nothing_explains_end_a_request_only_if_it_never_advances():
    attempts = Attempts()
    for _ in range(3):
        attempts.note_progress()
        for _ in range(MAX_DEATHS_IN_A_ROW - 1):
            attempts.note_loss(Lost(died=True), "engine")
    with pytest.raises(RequestError, match="in a row died") as raised:
        attempts.note_loss(Lost(died=True), "engine")
    assert raised.value.status == 503
