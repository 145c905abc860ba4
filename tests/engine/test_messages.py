"""The engine lets quick steps share a message, and holds back no token that somebody waits for."""

import threading
from types import SimpleNamespace

import pytest

from baton_engine import server
from baton_shared.messages.engine import EngineInfo, Step
from tests.support.paper_engine import Rig, ask
from tests.support.paper_executor import CONTEXT, VOCAB_SIZE, expected_answer

SESSION = b"api"


def token_counts(monkeypatch, request, step_ms, interval_ms, arrival=None):
    """How many of the request's tokens each message holds. `arrival` is another request, which comes in step 4."""
    rig, clock, outputs = Rig(), SimpleNamespace(steps=0), []
    monkeypatch.setattr(server, "time", SimpleNamespace(monotonic=lambda: clock.steps * step_ms / 1000))

    def send(session, message):
        if isinstance(message, Step) and (own := [each for each in message.outputs if each.id == request.id]):
            assert message.num_steps == len(own)
            outputs.append([token for each in own for token in each.token_ids])
            if own[-1].finish_reason:
                worker.drained.set()

    def step(run=rig.core.step):
        clock.steps += 1
        if arrival and clock.steps == 4:
            engine.on_message(SESSION, arrival, [])
        return run()

    worker = SimpleNamespace(send=send, drained=threading.Event(), ready=lambda: None, note_progress=lambda: None)
    engine, rig.core.step = server.EngineServer(worker), step
    engine.on_session_start(SESSION)
    engine.on_message(SESSION, request, [])
    engine.run(rig.core, EngineInfo("paper", [], CONTEXT, VOCAB_SIZE, 64, 8), interval_ms / 1000)
    assert request.output_ids + [token for tokens in outputs for token in tokens] == expected_answer(request)
    return list(map(len, outputs))


@pytest.mark.parametrize(
    ("step_ms", "interval_ms", "counts"),
    [(7, 40, [1, 5, 5, 4]), (1, 40, [1, 12, 2]), (25, 40, [1] * 15), (1, 0, [1] * 15)],
)
def test_a_message_holds_the_steps_that_fit_the_interval(monkeypatch, step_ms, interval_ms, counts):
    assert token_counts(monkeypatch, ask(0, [1, 2, 3], 15), step_ms, interval_ms) == counts


def test_no_token_waits_while_a_new_prompt_is_read(monkeypatch):
    counts = token_counts(monkeypatch, ask(0, [1, 2, 3], 12), 1, 40, arrival=ask(1, [2] * 100, 20))
    assert counts == [1, 3, 1, 1, 6]


def test_the_tokens_of_a_resumed_sequence_never_wait(monkeypatch):
    begun = expected_answer(ask(0, [1, 2, 3], 2))
    assert token_counts(monkeypatch, ask(0, [1, 2, 3], 8, output_ids=begun), 1, 40) == [1] * 6
