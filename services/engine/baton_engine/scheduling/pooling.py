"""The inputs of calls that embed or classify, and the order in which the scheduler gets them."""

import heapq
import time
from collections import Counter, abc
from itertools import count

import numpy as np

from baton_engine.scheduling.plan import SchedulerConfig
from baton_engine.scheduling.sequence import Sequence
from baton_shared.messages.engine import Embed, Generate, Sampling
from baton_shared.messages.prompt import Prompt

NO_SAMPLING = Sampling(seed=0, max_tokens=0)
SMALLEST_NORM = 1e-12  # as in torch's `normalize`


class EmbedCall:
    def __init__(self, request: Embed, session: bytes = b"") -> None:
        self.request = request
        self.session = session  # of the API that sent it
        self.sequences: list[PoolingSequence] = []  # for the inputs that the scheduler has been given so far
        self.outputs = [b""] * len(request.inputs)
        self.num_missing = len(request.inputs)
        self.queue_seconds = 0.0
        self._arrived_at = time.monotonic()

    @property
    def queued_lengths(self) -> list[int]:
        return [len(each.token_ids) for each in self.request.inputs[len(self.sequences) :]]

    @property
    def next_length(self) -> int:
        return len(self.request.inputs[len(self.sequences)].token_ids)

    def next_sequence(self) -> "PoolingSequence":
        if not self.sequences:
            self.queue_seconds = time.monotonic() - self._arrived_at
        self.sequences.append(PoolingSequence(self, len(self.sequences)))
        return self.sequences[-1]


class PoolingSequence(Sequence):
    """One input: a prompt that asks for no tokens."""

    def __init__(self, call: EmbedCall, index: int) -> None:
        embed, encoded = call.request, call.request.inputs[index]
        prompt = Prompt(encoded.token_ids)
        request = Generate(
            embed.id,
            prompt,
            NO_SAMPLING,
            adapter=embed.adapter,
            cache_salt=embed.cache_salt,
            tenant=embed.tenant,
            isolate=embed.isolate,
        )
        super().__init__(request, len(encoded.token_ids), session=call.session)
        self.call, self._index, self.pooled_input = call, index, encoded

    def store_output(self, pooled: bytes) -> bool:
        """Cut the model's float32 output, and apply the call's activation. False if it is not finite."""
        request = self.call.request
        values = np.frombuffer(pooled, np.float32)[: request.dimensions].astype(np.float64)
        if not np.isfinite(values).all():
            return False
        if request.activation == "normalize":
            values /= max(np.sqrt(np.square(values).sum()), SMALLEST_NORM)
        elif request.activation == "sigmoid":
            values = np.exp(-np.logaddexp(0, -values))
        elif request.activation == "softmax":
            values = np.exp(values - np.logaddexp.reduce(values))
        self.call.outputs[self._index] = values.astype("<f4").tobytes()
        self.call.num_missing -= 1
        return True


class EmbedQueue:
    """Shares the steps between calls by their tokens, so that a short query passes another client's bulk.

    This is self-clocked fair queueing. A call's next input is due when the clock has advanced by that input's length,
    counted from the call's last input or from its arrival. The clock is the due time of the last input that was taken.
    The calls of one named key divide its weight between them, and those of one other request count as one.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._heap: list[tuple[float, int, EmbedCall]] = []  # (due time, order of arrival, call)
        self._arrivals = count()
        self._clock = 0.0
        self._num_calls: Counter[abc.Hashable] = Counter()  # in the heap, by `_owner`
        self.num_inputs = self.num_tokens = 0

    def add(self, call: EmbedCall) -> None:
        self._push(call)
        self._count(call.queued_lengths, 1)

    def remove(self, call: EmbedCall) -> None:
        if lengths := call.queued_lengths:
            self._heap = sorted(entry for entry in self._heap if entry[2] is not call)
            self._count(lengths, -1)
            self._num_calls -= Counter([_owner(call)])

    def take(self, max_tokens: int) -> list[PoolingSequence]:
        """The inputs of one step, and at least one. A step that ends a call takes few inputs of unfinished ones."""
        outranked = self._pop_outranked()
        taken: list[PoolingSequence] = []
        tokens, bulk_tokens = 0, max_tokens
        while self._heap and len(taken) < self._config.max_num_seqs:
            due, arrival, call = self._heap[0]
            length, is_last = call.next_length, len(call.sequences) + 1 == len(call.request.inputs)
            if taken and tokens + length > (max_tokens if is_last else bulk_tokens):
                break
            self._clock, tokens = due, tokens + length
            self._count([length], -1)
            taken.append(call.next_sequence())
            if is_last:
                heapq.heappop(self._heap)
                self._num_calls -= Counter([_owner(call)])
                bulk_tokens = min(max_tokens, self._config.interleaved_prefill_tokens)
            else:
                heapq.heapreplace(self._heap, (due + self._cost(call), arrival, call))
        for call in outranked:
            self._push(call)
        return taken

    def _push(self, call: EmbedCall) -> None:
        self._num_calls[_owner(call)] += 1
        heapq.heappush(self._heap, (self._clock + self._cost(call), next(self._arrivals), call))

    def _pop_outranked(self) -> list[EmbedCall]:
        """The calls that sit out this step, because their key has one with a lower `priority` number."""
        tenants = [call.request.tenant for _, _, call in self._heap]
        lowest = {each.key: each.priority for each in sorted(tenants, key=lambda each: -each.priority)}
        if all(each.priority == lowest[each.key] for each in tenants):
            return []
        entries, self._heap = sorted(self._heap), []
        outranked = []
        for due, arrival, call in entries:
            if call.request.tenant.priority == lowest[call.request.tenant.key]:
                self._heap.append((due, arrival, call))
            else:
                outranked.append(call)
        self._num_calls -= Counter(map(_owner, outranked))
        return outranked

    def _cost(self, call: EmbedCall) -> float:
        return call.next_length * self._num_calls[_owner(call)] / call.request.tenant.weight

    def _count(self, lengths: abc.Sequence[int], sign: int) -> None:
        self.num_inputs += sign * len(lengths)
        self.num_tokens += sign * sum(lengths)


def _owner(call: EmbedCall) -> abc.Hashable:
    return call.request.tenant.key or call.request.tenant.request or call
