"""Hands out the blocks of the paged KV pool, and keeps the prefix cache: full blocks, by group and digest."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable


class PrefixDigests:
    """The digests that the APIs hear of: those that are held by all `num_groups` cache groups that have digests."""

    def __init__(self, num_groups: int = 1) -> None:
        self._num_groups = num_groups
        self._groups_holding: dict[bytes, int] = {}  # digest -> how many groups have a block for it
        self._stored: set[bytes] = set()
        self._evicted: set[bytes] = set()

    def add(self, digest: bytes) -> None:
        self._groups_holding[digest] = count = self._groups_holding.get(digest, 0) + 1
        if count == self._num_groups:
            self._stored.add(digest)

    def remove(self, digest: bytes) -> None:
        count = self._groups_holding.pop(digest)
        if count > 1:
            self._groups_holding[digest] = count - 1
        if count == self._num_groups:
            self._stored.discard(digest)
            self._evicted.add(digest)

    def joined(self) -> bytes:
        return b"".join(digest for digest, count in self._groups_holding.items() if count == self._num_groups)

    def take_changes(self) -> tuple[bytes, bytes]:
        """The digests (stored, evicted) since the last call. A digest in both was evicted and then stored again."""
        changes = b"".join(self._stored), b"".join(self._evicted)
        self._stored, self._evicted = set(), set()
        return changes


class BlockPool:
    """A block is in use, or free and cached, or free and empty. Cached ones are taken last, oldest first.

    The state pages of a hybrid model are the blocks of a second pool, which shares `digests` with the first.
    """

    def __init__(self, num_blocks: int, digests: PrefixDigests | None = None) -> None:
        self.num_blocks = num_blocks
        self.cached: defaultdict[int, dict[bytes, int]] = defaultdict(dict)  # group -> digest -> block
        self.digests = digests or PrefixDigests()
        self._ref_counts: dict[int, int] = {}  # block -> how many sequences hold it
        self._cached_free: OrderedDict[int, None] = OrderedDict()
        # Blocks that were used before are taken ahead of new ones, so that host memory is touched only as needed.
        self._empty: list[int] = []
        self._num_ever_used = 0
        self._key_of: dict[int, tuple[int, bytes]] = {}  # block -> (group, digest)

    @property
    def num_used(self) -> int:
        return len(self._ref_counts)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._ref_counts)

    def count_used(self, blocks: Iterable[int]) -> int:
        return sum(block in self._ref_counts for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Take a reference to each of these cached blocks."""
        for block in blocks:
            self._cached_free.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        assert count <= self.num_free
        return [self._take() for _ in range(count)]

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._num_ever_used < self.num_blocks:
            block = self._num_ever_used
            self._num_ever_used += 1
        else:
            self.evict([next(iter(self._cached_free))])
            block = self._empty.pop()
        self._ref_counts[block] = 1
        return block

    def free(self, blocks: list[int]) -> None:
        """Drop a reference to each. The last are evicted first, since a prefix's end is of no use without its start."""
        for block in reversed(blocks):
            if self._ref_counts[block] > 1:
                self._ref_counts[block] -= 1
                continue
            del self._ref_counts[block]
            if block in self._key_of:
                self._cached_free[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, digest: bytes, group: int = 0) -> None:
        """Enter a full block into the prefix cache, unless another block already holds the same."""
        if digest in self.cached[group] or block in self._key_of:
            return
        self.cached[group][digest] = block
        self._key_of[block] = group, digest
        self.digests.add(digest)

    def evict(self, blocks: Iterable[int]) -> None:
        """Take these blocks out of the prefix cache, if they are in it. Sequences that hold them keep them."""
        for block in blocks:
            if block not in self._key_of:
                continue
            group, digest = self._key_of.pop(block)
            del self.cached[group][digest]
            self.digests.remove(digest)
            if block in self._cached_free:
                del self._cached_free[block]
                self._empty.append(block)
