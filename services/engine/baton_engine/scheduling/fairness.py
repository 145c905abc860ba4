"""Decides whose turn it is: for a running place, for the step's prompt tokens, and for giving a place up.

Keys take turns by the tokens that were computed for them, divided by their weights. Within a key, each request is due
once the key has been given `AGEING` times the request's own tokens since it arrived. So a short request overtakes a
long one, requests of one size keep their order, and only finitely many can ever overtake.
"""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict, abc
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

from baton_engine.scheduling.sequence import Sequence

AGEING = 2
# A running place counts as so many tokens already, or the key that is behind would get every place that is free.
PLACE_TOKENS = 64
MAX_LEAD_TOKENS = 256  # the most that counts against a key of what it was given while it waited for nothing
# A long prompt is read in small chunks while a request of at most this part of its size draws its first tokens.
SHORT_PART, FIRST_TOKENS = 1 / 8, 32

Rank: TypeAlias = tuple[int, int, int]  # (priority, when it is due, order of arrival); the lowest goes first


@dataclass(eq=False, slots=True)
class RequestShare:
    key: "KeyShare"
    id: abc.Hashable
    priority: int
    arrived_at: int  # the key's `tokens` at that time
    order: int
    tokens: int = 0
    running: list[Sequence] = field(default_factory=list)  # oldest first
    waiting: OrderedDict[Sequence, int] = field(default_factory=OrderedDict)  # each with its tokens to compute
    queued_as: Rank | None = None  # its entry in the key's queue, which is renewed only when its turn has come

    def rank(self, tokens_to_compute: int) -> Rank:
        return self.priority, self.arrived_at + AGEING * (self.tokens + tokens_to_compute), self.order

    def waiting_rank(self) -> Rank:
        return self.rank(next(iter(self.waiting.values())))


@dataclass(eq=False, slots=True)
class KeyShare:
    name: str
    weight: float
    tokens: int = 0
    usage: float = 0.0  # Tokens by weight. Only its difference to another key's means anything.
    places: int = 0
    requests: dict[abc.Hashable, RequestShare] = field(default_factory=dict)
    running: dict[RequestShare, None] = field(default_factory=dict)  # the requests that have a place
    queue: list[tuple[Rank, RequestShare]] = field(default_factory=list)  # those that wait for one, sorted

    @property
    def score(self) -> float:
        return self.usage + PLACE_TOKENS * self.places / self.weight

    def requeue(self, request: RequestShare) -> None:
        """Bring the request's entry in the queue up to date."""
        if request.queued_as:
            del self.queue[bisect_left(self.queue, (request.queued_as,))]
        request.queued_as = request.waiting_rank() if request.waiting else None
        if request.queued_as:
            insort(self.queue, (request.queued_as, request))

    def waiting_at(self, index: int) -> tuple[Rank, RequestShare] | None:
        while index < len(self.queue):
            rank, request = self.queue[index]
            if rank == request.waiting_rank():
                return rank, request
            self.requeue(request)
        return None

    def largest_request(self) -> RequestShare:
        """The one that is first to give up a place."""
        return max(self.running, key=lambda request: (request.priority, len(request.running), request.order))


class FairQueue:
    """Knows every sequence of the scheduler, running or waiting."""

    def __init__(self) -> None:
        self.num_waiting = self.waiting_tokens = 0
        self._keys: dict[str, KeyShare] = {}
        self._backlogged: dict[KeyShare, None] = {}  # the keys that wait for a place or for prompt tokens
        self._shares: dict[Sequence, RequestShare] = {}
        self._arrivals = count()

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._shares

    def add(self, sequence: Sequence, tokens_to_compute: int) -> None:
        tenant = sequence.request.tenant
        if (key := self._keys.get(tenant.key)) is None:
            key = self._keys[tenant.key] = KeyShare(tenant.key, tenant.weight, usage=float("-inf"))
        key.weight, request_id = tenant.weight, tenant.request or sequence
        if request_id not in key.requests:
            key.requests[request_id] = RequestShare(key, request_id, tenant.priority, key.tokens, next(self._arrivals))
        request = self._shares[sequence] = key.requests[request_id]
        self._wait(request, sequence, tokens_to_compute, first=False)

    def start(self, sequence: Sequence) -> None:
        request = self._shares[sequence]
        self._stop_waiting(request, sequence)
        request.running.append(sequence)
        request.key.running[request] = None
        request.key.places += 1

    def put_back(self, sequence: Sequence, tokens_to_compute: int) -> None:
        """A running sequence waits again, ahead of its request's others."""
        request = self._shares[sequence]
        self._stop_running(request, sequence)
        self._wait(request, sequence, tokens_to_compute, first=True)

    def remove(self, sequence: Sequence) -> None:
        request = self._shares.pop(sequence)
        (self._stop_waiting if sequence in request.waiting else self._stop_running)(request, sequence)
        key = request.key
        if not request.waiting and not request.running:
            del key.requests[request.id]
        if not key.requests:
            del self._keys[key.name]
            self._backlogged.pop(key, None)

    def charge(self, sequences: abc.Iterable[Sequence], counts: abc.Iterable[int]) -> None:
        for sequence, tokens in zip(sequences, counts, strict=True):
            request = self._shares[sequence]
            key = request.key
            request.tokens += tokens
            key.tokens += tokens
            key.usage += tokens / key.weight

    def first_waiting(self) -> Sequence | None:
        key = min((key for key in self._backlogged if key.queue), key=lambda each: each.score, default=None)
        entry = key.waiting_at(0) if key else None
        return next(iter(entry[1].waiting)) if entry else None

    def turns(self, prefilling: abc.Iterable[Sequence]) -> abc.Iterator[Sequence]:
        """These running sequences and all that wait, each once it is its turn. `charge` each before asking for more.

        If a waiting one is not started, the others of its request are passed over too.
        """
        by_key: dict[KeyShare, list[Sequence]] = {key: [] for key in self._backlogged if key.queue}
        for sequence in prefilling:
            by_key.setdefault(self._shares[sequence].key, []).append(sequence)
        self._backlogged = dict.fromkeys(by_key)
        heap = [(key.score, at, key, self._turns_of(key, own)) for at, (key, own) in enumerate(by_key.items())]
        heapq.heapify(heap)
        while heap:
            _, at, key, turns = heap[0]
            if (next_up := next(turns, None)) is None:
                heapq.heappop(heap)
            else:
                yield next_up
                heapq.heapreplace(heap, (key.score, at, key, turns))

    def rank(self, sequence: Sequence) -> tuple[float, Rank]:
        """Of a running sequence."""
        request = self._shares[sequence]
        return request.key.score, request.rank(len(sequence.token_ids) - sequence.num_computed_tokens)

    def is_overtaken(self, prompt: Sequence, chunk_tokens: int, others: abc.Iterable[Sequence]) -> bool:
        """Whether such a chunk would slow the first tokens of a far shorter request that came later and goes first."""
        own, (score, rank) = self._shares[prompt], self.rank(prompt)
        score_after = score + chunk_tokens / own.key.weight
        max_tokens = SHORT_PART * (own.tokens + len(prompt.token_ids) - prompt.num_computed_tokens)
        return any(
            (share := self._shares[other]).order > own.order
            and share.tokens <= max_tokens
            and other.num_pending_tokens
            and len(other.token_ids) - other.prompt_length < FIRST_TOKENS
            and (share.rank(0) < rank if share.key is own.key else share.key.score < score_after)
            for other in others
        )

    def first_to_preempt(self, candidates: abc.Sequence[Sequence]) -> Sequence:
        """When the KV pool is full: the youngest of whoever has the most places. `candidates` are oldest first."""

        def excess(sequence: Sequence) -> tuple[float, int, int]:
            request = self._shares[sequence]
            return request.key.places / request.key.weight, request.priority, len(request.running)

        return max(reversed(candidates), key=excess)

    def victim_for(self, waiting: Sequence, lacks_blocks: bool) -> Sequence | None:
        """A running sequence that should make way for one whose turn it is, and which lacks a place or KV blocks.

        Its key or request must be ahead in tokens, and must still hold more afterwards. Otherwise the two would take
        from each other in turns. Only a higher priority takes anyone's last place.
        """

        def held(sequences: abc.Iterable[Sequence]) -> int:
            return sum(len(each.token_ids) if lacks_blocks else 1 for each in sequences)

        def held_by(key: KeyShare) -> int:
            return held(each for request in key.running for each in request.running) if lacks_blocks else key.places

        own, needed = self._shares[waiting], held([waiting]) - 1
        key = own.key
        ahead = (each for each in self._keys.values() if each.score - PLACE_TOKENS / each.weight > key.score)
        for other in sorted((each for each in ahead if each.places > 1), key=lambda each: -each.score):
            victim = other.largest_request().running[-1]
            if (held_by(key) + needed) / key.weight < (held_by(other) - held([victim])) / other.weight:
                return victim
        if not key.running:
            return None
        rival = key.largest_request()
        if rival.priority != own.priority:
            return rival.running[-1] if rival.priority > own.priority else None
        is_fair = rival.rank(0) > own.waiting_rank() and held(own.running) + needed < held(rival.running[:-1])
        return rival.running[-1] if is_fair else None

    def _turns_of(self, key: KeyShare, prefilling: list[Sequence]) -> abc.Iterator[Sequence]:
        prefilling.sort(key=self.rank)
        num_passed_over = 0
        while entry := key.waiting_at(num_passed_over):
            if prefilling and self.rank(prefilling[0])[1] <= entry[0]:
                yield prefilling.pop(0)
                continue
            sequence = next(iter(entry[1].waiting))
            yield sequence
            if not sequence.is_running:
                num_passed_over += 1
        yield from prefilling

    def _wait(self, request: RequestShare, sequence: Sequence, tokens_to_compute: int, first: bool) -> None:
        key = request.key
        request.waiting[sequence] = tokens_to_compute
        request.waiting.move_to_end(sequence, last=not first)
        key.requeue(request)
        self.num_waiting += 1
        self.waiting_tokens += len(sequence.token_ids)
        if key not in self._backlogged:
            # It joins the others where they stand, so it has neither saved up nor run up a debt in the meantime.
            others = self._backlogged or [each for each in self._keys.values() if each is not key]
            least = min((each.usage for each in others), default=0.0)
            key.usage = min(max(key.usage, least), least + MAX_LEAD_TOKENS / key.weight)
            self._backlogged[key] = None

    def _stop_waiting(self, request: RequestShare, sequence: Sequence) -> None:
        del request.waiting[sequence]
        request.key.requeue(request)
        self.num_waiting -= 1
        self.waiting_tokens -= len(sequence.token_ids)

    def _stop_running(self, request: RequestShare, sequence: Sequence) -> None:
        request.running.remove(sequence)
        request.key.places -= 1
        if not request.running:
            del request.key.running[request]
