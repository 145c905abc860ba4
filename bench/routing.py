"""Simulates a fleet behind the real router, and compares it with round robin: `python -m bench.routing`.

Each API replica has a `Router` of its own, which knows only what the engines announce, a little late. An engine is the
real block pool and a clock. The times below are assumptions, of the order of a mid-sized model on a GPU.
"""

import argparse
import heapq
import random
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile

from baton_api.replicas.router import Router
from baton_engine.scheduling.block_pool import BlockPool
from baton_shared.messages.engine import EngineLoad, Step
from baton_shared.prefix import BLOCK_SIZE, DIGEST_BYTES

STEP_SECONDS, SEQUENCE_SECONDS, PROMPT_TOKEN_SECONDS = 0.020, 0.0003, 0.00005
LINK_SECONDS = 0.002
STEP_PROMPT_TOKENS, POOL_BLOCKS, MAX_SEQUENCES = 2048, 16384, 64
USERS_PER_ENGINE, PAUSE_SECONDS = 16, 1.0


@dataclass(frozen=True)
class Workload:
    """Each user starts from one of the shared prefixes, takes some turns, and starts again. Sizes are in blocks."""

    prefixes: int
    prefix_blocks: int
    turns: int
    question_blocks: tuple[int, int]


WORKLOADS = {
    "conversations": Workload(prefixes=8, prefix_blocks=24, turns=8, question_blocks=(4, 32)),
    "one hot prefix": Workload(prefixes=1, prefix_blocks=128, turns=1, question_blocks=(1, 8)),
    "many documents": Workload(prefixes=1024, prefix_blocks=192, turns=1, question_blocks=(1, 8)),
    "nothing shared": Workload(prefixes=1, prefix_blocks=0, turns=1, question_blocks=(4, 128)),
}


@dataclass
class Request:
    api: int
    id: int
    prompt: list[bytes]  # the digests of its blocks
    answer: list[bytes]
    sent_at: float
    on_end: Callable[[], None]
    blocks: list[int] = field(default_factory=list)
    unread: int = 0
    generated: int = 0


@dataclass
class Outcome:
    """Of the second half of a run, when caches are warm."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    waits: list[float] = field(default_factory=list)  # for each first token
    spreads: list[float] = field(default_factory=list)  # the busiest engine's sequences over the mean, moment by moment

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @property
    def spread(self) -> float:
        return statistics.fmean(self.spreads)


class Engine:
    def __init__(self, name: str, fleet: "Fleet") -> None:
        self.name, self.fleet = name, fleet
        self.pool = BlockPool(POOL_BLOCKS)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.last_ids = [-1] * len(fleet.routers)
        self.idle = True

    def receive(self, request: Request) -> None:
        self.waiting.append(request)
        if self.idle:
            self._start_step()

    def _start_step(self) -> None:
        # Like the real engine, it counts a request only from the first step that begins after it has arrived.
        for request in self.waiting:
            self.last_ids[request.api] = request.id
        counted = len(self.waiting)
        budget = STEP_PROMPT_TOKENS - sum(request.unread for request in self.running)
        while self.waiting and budget > 0 and len(self.running) < MAX_SEQUENCES and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
            budget, counted = budget - self.running[-1].unread, counted - 1
        self.idle = not self.running
        if self.running:
            read = STEP_PROMPT_TOKENS - max(0, budget)
            seconds = STEP_SECONDS + SEQUENCE_SECONDS * len(self.running) + PROMPT_TOKEN_SECONDS * read
            self.fleet.after(seconds, partial(self._end_step, counted))

    def _admit(self, request: Request) -> bool:
        cached = self.pool.cached[0]
        found = [cached[digest] for digest in takewhile(cached.__contains__, request.prompt[:-1])]
        needed = len(request.prompt) + len(request.answer) - len(found)
        if needed + len(found) - self.pool.count_used(found) > self.pool.num_free:
            return False
        self.pool.share(found)
        request.blocks = found + self.pool.allocate(needed)
        request.unread = BLOCK_SIZE * (len(request.prompt) - len(found))
        self.fleet.outcome.prompt_tokens += BLOCK_SIZE * len(request.prompt)
        self.fleet.outcome.cached_tokens += BLOCK_SIZE * len(found)
        return True

    def _end_step(self, counted: int) -> None:
        budget = STEP_PROMPT_TOKENS
        for request in list(self.running):
            if request.unread:
                read = min(budget, request.unread)
                request.unread, budget = request.unread - read, budget - read
                if not request.unread:
                    self._publish(request, request.prompt)
                    self.fleet.outcome.waits.append(self.fleet.now - request.sent_at)
                continue
            request.generated += 1
            if request.generated == BLOCK_SIZE * len(request.answer):
                self._publish(request, request.prompt + request.answer)
                self.pool.free(request.blocks)
                self.running.remove(request)
                request.on_end()
        queued = sum(BLOCK_SIZE * len(self.waiting[index].prompt) for index in range(counted))
        load = EngineLoad(len(self.running), counted, queued + sum(request.unread for request in self.running))
        changes = self.pool.digests.take_changes()
        steps = [Step(load, [], *changes, last_id) for last_id in self.last_ids]
        self.fleet.after(LINK_SECONDS, partial(self.fleet.announce, self.name, steps))
        self._start_step()

    def _publish(self, request: Request, digests: list[bytes]) -> None:
        for block, digest in zip(request.blocks, digests, strict=False):
            self.pool.cache(block, digest)


class Fleet:
    def __init__(self, workload: Workload, engines: int, apis: int, round_robin: bool) -> None:
        self.now = 0.0
        self.outcome = Outcome()
        self.routers = [Router() for _ in range(apis)]
        self._engines = {name: Engine(name, self) for name in map(str, range(engines))}
        self._names = list(self._engines)
        self._workload, self._round_robin = workload, round_robin
        self._random = random.Random(0)
        self._prefixes = [self._digests(workload.prefix_blocks) for _ in range(workload.prefixes)]
        self._ids = [count(api * engines // apis) for api in range(apis)]
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        for router in self.routers:
            for name in self._names:
                router.add(name)

    def run(self, seconds: float) -> Outcome:
        for _ in range(USERS_PER_ENGINE * len(self._engines)):
            self.after(self._random.uniform(0, seconds / 4), partial(self._ask, self._user()))
        self._sample()
        for end in (seconds / 2, seconds):
            self.outcome = Outcome()
            while self.now < end:
                self.now, _, action = heapq.heappop(self._events)
                action()
        return self.outcome

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def announce(self, name: str, steps: list[Step]) -> None:
        if not self._round_robin:
            for router, step in zip(self.routers, steps, strict=True):
                router.observe(name, step)

    def _user(self) -> Iterator[tuple[list[bytes], list[bytes]]]:
        """One (prompt, answer) after another."""
        while True:
            history = self._random.choice(self._prefixes)
            for _ in range(self._random.randint(1 + self._workload.turns // 2, self._workload.turns)):
                prompt = history + self._digests(self._random.randint(*self._workload.question_blocks))
                answer = self._digests(self._random.randint(1, 10))
                yield prompt, answer
                history = prompt + answer

    def _ask(self, user: Iterator[tuple[list[bytes], list[bytes]]]) -> None:
        api = self._random.randrange(len(self.routers))
        (prompt, answer), number = next(user), next(self._ids[api])
        if self._round_robin:
            name = self._names[number % len(self._names)]
        else:
            name = self.routers[api].choose(self._names, prompt, BLOCK_SIZE * len(prompt))
            self.routers[api].note_sent(name, number, prompt, BLOCK_SIZE * len(prompt))
        ask_again = partial(self.after, self._random.expovariate(1 / PAUSE_SECONDS), partial(self._ask, user))
        request = Request(api, number, prompt, answer, self.now, ask_again)
        self.after(LINK_SECONDS, partial(self._engines[name].receive, request))

    def _sample(self) -> None:
        held = [len(engine.running) + len(engine.waiting) for engine in self._engines.values()]
        if any(held):
            self.outcome.spreads.append(max(held) / statistics.fmean(held))
        self.after(0.1, self._sample)

    def _digests(self, blocks: int) -> list[bytes]:
        return [self._random.randbytes(DIGEST_BYTES) for _ in range(blocks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, default=64)
    parser.add_argument("--apis", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=20, help="of simulated time")
    flags = parser.parse_args()
    print("| Workload | Routing | Hit rate | Load spread | First token, median | 99% | Requests a second |")
    print("|---|---|---|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        for routing in ("Baton", "round robin"):
            outcome = Fleet(workload, flags.engines, flags.apis, routing != "Baton").run(flags.seconds)
            waits = statistics.quantiles(outcome.waits, n=100)
            print(
                f"| {name} | {routing} | {outcome.hit_rate:.0%} | {outcome.spread:.2f} | {1000 * waits[49]:.0f} ms"
                f" | {1000 * waits[98]:.0f} ms | {2 * len(outcome.waits) / flags.seconds:.0f} |"
            )


if __name__ == "__main__":
    main()
