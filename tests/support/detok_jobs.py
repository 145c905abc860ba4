"""Feeds ids to a detokenizer in jobs, as the API does."""

from itertools import pairwise

from baton_detok.detokenizer import Detokenizer
from baton_shared.messages.detok import Job
from baton_shared.tokenizer.interface import Vocabulary


def letters(tokens, special=()):
    """A detokenizer whose vocabulary is these texts, and their ids."""
    special_ids = {token: index for index, token in enumerate(tokens) if token in special}
    ids = [special_ids.get(token, index) for index, token in enumerate(tokens)]
    return Detokenizer(Vocabulary([token.encode() for token in tokens], special_ids, False)), ids


def random_cuts(rng, items):
    share = rng.random()
    return [index for index in range(1, len(items)) if rng.random() < share]


def split_at(items, cuts):
    return [items[start:stop] for start, stop in pairwise([0, *cuts, len(items)])]


def detokenize(detok, options, ids, cuts=(), finished=False):
    """All the deltas, and the stop string. In a `finished` answer, the last id is an end token."""
    deltas, state, jobs = [], b"", split_at(ids, cuts)
    for number, job_ids in enumerate(jobs, 1):
        final = number == len(jobs)
        result = detok.run(Job(options, job_ids, state, final=final, ends_on_stop_token=final and finished))
        deltas, state = deltas + result.deltas, result.state
        if result.stop is not None:
            break
    return deltas, result.stop


def parsed(deltas):
    """(reasoning, content, [(name, arguments)])"""
    calls = []
    for call in (call for delta in deltas for call in delta.calls):
        if call.name is not None:
            calls.append((call.name, ""))
        assert call.index == len(calls) - 1
        calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas), calls
