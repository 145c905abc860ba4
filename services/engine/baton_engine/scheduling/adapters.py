"""Decides which LoRA adapter sits in which of the model's slots."""

from collections import Counter, OrderedDict


class AdapterCache:
    """Adapters are known by their digest. One that no sequence uses stays loaded until its slot is needed."""

    def __init__(self, num_slots: int) -> None:
        self._empty = list(reversed(range(num_slots)))
        self._slot_of: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._users: Counter[str] = Counter()

    def has_room_for(self, digest: str) -> bool:
        return digest in self._slot_of or bool(self._empty) or len(self._users) < len(self._slot_of)

    def acquire(self, digest: str) -> tuple[int, bool]:
        """(the slot, whether the adapter must be loaded into it)."""
        is_new = digest not in self._slot_of
        if is_new:
            if not self._empty:
                self._evict(next(loaded for loaded in self._slot_of if loaded not in self._users))
            self._slot_of[digest] = self._empty.pop()
        self._slot_of.move_to_end(digest)
        self._users[digest] += 1
        return self._slot_of[digest], is_new

    def release(self, digest: str) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest]

    def forget(self, slot: int) -> None:
        """The load into this slot may not have happened. No sequence uses it."""
        for digest in [digest for digest, taken in self._slot_of.items() if taken == slot]:
            self._evict(digest)

    def _evict(self, digest: str) -> None:
        self._empty.append(self._slot_of.pop(digest))
