"""Hands out the blocks of the paged KV pool, and keeps full ones findable by their prefix digest."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is in use, or free and cached, or free and blank. Cached ones are taken last, oldest first."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._users: dict[int, int] = {}  # block -> how many sequences hold it
        self._cached_free: OrderedDict[int, None] = OrderedDict()
        self._blank: list[int] = []  # these go before untouched ones, so that memory is touched only as it is needed
        self._num_touched = 0
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._stored: set[bytes] = set()
        self._evicted: set[bytes] = set()

    @property
    def num_used(self) -> int:
        return len(self._users)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._users)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The cached blocks for the longest start of `digests`."""
        blocks = []
        for digest in digests:
            if (block := self._block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def count_free(self, blocks: Iterable[int]) -> int:
        return sum(block not in self._users for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Take a hold on blocks that `find` gave."""
        for block in blocks:
            self._cached_free.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        assert count <= self.num_free
        blocks = [self._take() for _ in range(count)]
        self._users.update(dict.fromkeys(blocks, 1))
        return blocks

    def _take(self) -> int:
        if not self._blank and self._num_touched < self.num_blocks:
            self._num_touched += 1
            return self._num_touched - 1
        if not self._blank:
            self.forget([next(iter(self._cached_free))])
        return self._blank.pop()

    def release(self, blocks: list[int]) -> None:
        # A prefix's end is evicted before its start, without which it could not be found.
        for block in reversed(blocks):
            if self._users[block] > 1:
                self._users[block] -= 1
                continue
            del self._users[block]
            if block in self._digest_of:
                self._cached_free[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Make a full block findable, unless another already holds the same."""
        if digest not in self._block_of and block not in self._digest_of:
            self._block_of[digest], self._digest_of[block] = block, digest
            self._stored.add(digest)

    def forget(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if (digest := self._digest_of.pop(block, None)) is None:
                continue
            del self._block_of[digest]
            self._stored.discard(digest)
            self._evicted.add(digest)
            if block in self._cached_free:
                del self._cached_free[block]
                self._blank.append(block)

    def digests(self) -> bytes:
        return b"".join(self._block_of)

    def take_changes(self) -> tuple[bytes, bytes]:
        """The digests (stored, evicted) since the last call. One that is in both is there now."""
        changes = b"".join(self._stored), b"".join(self._evicted)
        self._stored, self._evicted = set(), set()
        return changes
