"""A grammar's work never holds up the step loop, and its answer is the same however late its masks come."""

import re
import threading
from collections import Counter

import pytest

from baton_engine.intake import accept
from baton_engine.running import grammars
from baton_shared.messages.tenant import Tenant
from tests.support.engines import Engine, ask

WORDS = "start: /[a-z]{3}( [a-z]{3}){30}/"


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine(tiny_model)


def add(engine, request):
    sequence = accept(request, engine.info, engine.core.scheduler.config, [], b"")
    engine.core.scheduler.add(sequence)
    return sequence


def step_until(engine, condition):
    while not condition():
        engine.core.step()


@pytest.mark.parametrize("loop", [{}, {"in_flight": 2, "async_scheduling": True}], ids=["plain", "async"])
@pytest.mark.parametrize("held_from", [0, 5])
def test_others_go_on_while_a_mask_is_late_and_its_answer_is_the_same(engine, monkeypatch, loop, held_from):
    slow, plain = ask([5, 6], max_tokens=12, grammar=WORDS), ask([7], max_tokens=40)
    alone = [answer.token_ids for answer in engine.restart().run(slow, plain)]
    is_held, released, advance, consumed = threading.Event(), threading.Event(), grammars.Matcher._advance, Counter()

    def held(matcher):
        consumed[matcher] += len(matcher._tokens)  # On a busy machine an earlier mask is late too, and begins anew.
        if consumed[matcher] >= held_from:
            is_held.set()
            released.wait()
        advance(matcher)

    monkeypatch.setattr(grammars.Matcher, "_advance", held)
    try:
        sequences = [add(engine.restart(**loop), slow)]
        step_until(engine, is_held.is_set)
        sequences.append(add(engine, plain))
        step_until(engine, lambda: len(sequences[1].token_ids) == 41)
        assert len(sequences[0].token_ids) == 2 + held_from
    finally:
        released.set()
    step_until(engine, lambda: not engine.core.has_work)
    assert [sequence.token_ids[sequence.prompt_length :] for sequence in sequences] == alone


def test_choices_that_are_preempted_and_resumed_keep_to_their_grammar(engine):
    requests = [ask([5, 6], max_tokens=60, choice=choice, grammar=WORDS) for choice in range(4)]
    for request in requests:
        request.tenant = Tenant(1)
    roomy = engine.restart().run(*requests)
    assert engine.restart(num_blocks=9).run(*requests) == roomy and engine.load.preemptions
    requests[0].output_ids = roomy[0].token_ids[:30]
    assert engine.restart().run(requests[0]) == roomy[:1]


def test_grammars_of_requests_that_have_left_are_not_compiled(engine, monkeypatch):
    workers, released, compiled = engine.restart().core.executor._grammars, threading.Event(), []
    compile = workers.compile
    monkeypatch.setattr(workers, "compile", lambda text: compiled.append(text) or (released.wait() and compile(text)))
    try:
        sequences = [add(engine, ask([5], grammar=f'start: "{number}"')) for number in range(300)]
        assert len(engine.core.step()) == 0
        for sequence in sequences[:-1]:
            engine.core.scheduler.remove(sequence)
    finally:
        released.set()
    step_until(engine, lambda: not engine.core.has_work)
    assert len(compiled) <= 3 and compiled[-1] == 'start: "299"'
    assert not workers.requests and not workers.matchers


@pytest.mark.parametrize(("seconds", "num_tokens"), [(0.04, 60), (1.1, 19), (30, 0)])
def test_only_masks_that_stay_slow_end_their_request(engine, monkeypatch, seconds, num_tokens):
    note_mask = grammars.RequestGrammar.note_mask
    monkeypatch.setattr(grammars.RequestGrammar, "note_mask", lambda request, _: note_mask(request, seconds))
    sequence = add(engine.restart(), ask([5], max_tokens=60, grammar=WORDS))
    step_until(engine, lambda: not engine.core.has_work)
    assert len(sequence.token_ids) == 1 + num_tokens


@pytest.mark.parametrize(("grammar", "limit", "words"), [("start: (", 9, ""), (WORDS, -1, "for each token")])
def test_a_grammar_that_is_broken_or_too_slow_fails_alone_and_is_named(engine, monkeypatch, grammar, limit, words):
    monkeypatch.setattr(grammars, "MAX_OVERDUE_SECONDS", limit)
    failed, plain = engine.restart().run(ask([5], grammar=grammar), ask([5]))
    assert re.search(f"grammar .* could not be followed.*{words}", failed.error) and len(plain.token_ids) == 8
