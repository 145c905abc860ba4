"""Chooses the engine on which a prompt costs least. It has no sockets and no clock, so it can be simulated.

Every API replica hears the same loads and digests from the engines, so they agree without talking to each other.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from baton_shared.messages.engine import EngineLoad, Step
from baton_shared.prefix import BLOCK_SIZE, DIGEST_BYTES

# Costs are in prompt tokens that are queued ahead of the request.
SEQUENCE_COST = 64
WAITING_COST = 256  # a sequence that waits shows that the engine has no room
# Queued work is done once wherever this request goes. A miss is extra work that holds up a whole batch.
MISS_COST = 16

# A prefix is hot if many prompts' cache hits end at its last block; a conversation's hits end further on each turn.
# A second copy of a hot prefix soon pays for itself. So the cost of missing one is capped, at the cost of
# HOT_MISS_SEQUENCES sequences plus HOT_MISS_FRACTION of the least loaded engine's load.
HOT_AFTER_USES = 3
HOT_MISS_SEQUENCES = 1.5
HOT_MISS_FRACTION = 0.25
REMEMBERED_PREFIXES = 4096

# What other API replicas have just sent shows only after an engine's next step. In a large fleet they would all pile
# onto the one cheapest engine meanwhile, so this fraction of the engines, from the cheapest up, counts as tied.
TIED_FRACTION = 0.25


@dataclass
class _EngineView:
    load: EngineLoad = field(default_factory=EngineLoad)
    blocks: set[bytes] = field(default_factory=set)
    uncounted: deque[tuple[int, int]] = field(default_factory=deque)  # (id, cost) of what `load` does not show yet
    uncounted_cost: int = 0

    @property
    def cost(self) -> int:
        load = self.load
        return load.queued_tokens + SEQUENCE_COST * load.running + WAITING_COST * load.waiting + self.uncounted_cost

    def cached_blocks(self, digests: Sequence[bytes]) -> int:
        """Up to the last digest that it has announced: with a sliding window, it needs none of the first blocks."""
        return next((count for count in range(len(digests), 0, -1) if digests[count - 1] in self.blocks), 0)


class Router:
    """An engine's name must be the same at every API replica, since it breaks ties."""

    def __init__(self) -> None:
        self._engines: dict[str, _EngineView] = {}
        self._uses: OrderedDict[bytes, int] = OrderedDict()  # by the last cached block of recent prompts

    def add(self, name: str) -> None:
        self._engines[name] = _EngineView()

    def remove(self, name: str) -> None:
        self._engines.pop(name, None)

    def observe(self, name: str, step: Step) -> None:
        engine = self._engines[name]
        engine.load = step.load
        if step.evicted:
            engine.blocks.difference_update(_split(step.evicted))
        if step.stored:
            engine.blocks.update(_split(step.stored))
        while engine.uncounted and engine.uncounted[0][0] <= step.last_id:
            engine.uncounted_cost -= engine.uncounted.popleft()[1]

    def choose(self, names: Sequence[str], digests: Sequence[bytes], num_tokens: int) -> str:
        """Which of `names` should read a prompt that has `num_tokens` tokens and these `PrefixChain` digests."""
        if len(names) == 1:
            return names[0]
        queued = {name: self._engines[name].cost for name in names}
        cached = {name: self._engines[name].cached_blocks(digests) for name in names}
        most_cached = max(cached.values())
        max_miss_cost = float("inf")
        if most_cached and self._count_use(digests[most_cached - 1]) >= HOT_AFTER_USES:
            max_miss_cost = HOT_MISS_SEQUENCES * SEQUENCE_COST + HOT_MISS_FRACTION * min(queued.values())
        costs = {
            name: queued[name] + min(MISS_COST * BLOCK_SIZE * (most_cached - cached[name]), max_miss_cost)
            for name in names
        }
        ranked = sorted(names, key=lambda name: (costs[name], -cached[name]))
        num_tied = max(1, int(TIED_FRACTION * len(names)))
        max_tied_cost = costs[ranked[num_tied - 1]]
        # Hashing the prompt with the name sends equal prompts to one engine, and spreads different ones.
        key = digests[-1] if digests else num_tokens.to_bytes(8, "little")
        tied = (name for name in names if costs[name] <= max_tied_cost and cached[name] >= cached[ranked[0]])
        return min(tied, key=lambda name: blake2b(key + name.encode(), digest_size=8).digest())

    def note_sent(self, name: str, generate_id: int, digests: Sequence[bytes], num_tokens: int) -> None:
        """Count a `Generate` against its engine until `Step.last_id` shows that the engine's own load does."""
        engine = self._engines[name]
        cost = SEQUENCE_COST + num_tokens - BLOCK_SIZE * engine.cached_blocks(digests)
        engine.uncounted.append((generate_id, cost))
        engine.uncounted_cost += cost

    def _count_use(self, digest: bytes) -> int:
        uses = self._uses[digest] = self._uses.pop(digest, 0) + 1
        if len(self._uses) > REMEMBERED_PREFIXES:
            self._uses.popitem(last=False)
        return uses


def _split(digests: bytes) -> Iterator[bytes]:
    return (digests[start : start + DIGEST_BYTES] for start in range(0, len(digests), DIGEST_BYTES))
