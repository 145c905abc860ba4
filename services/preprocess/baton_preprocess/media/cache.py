"""An LRU cache of processed media, keyed by the file's content, since each turn of a chat sends its pictures again."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from hashlib import sha256

from baton_preprocess.media.processors.interface import Cut

MAX_BYTES = 128 << 20
MAX_CUTS = 1024


class CutCache:
    def __init__(self) -> None:
        self._cuts: OrderedDict[tuple[bytes, bool], Cut] = OrderedDict()  # least recently used first
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, content: bytes, low_detail: bool, make: Callable[[], Cut]) -> Cut:
        key = sha256(content).digest(), low_detail
        with self._lock:
            if key in self._cuts:
                self._cuts.move_to_end(key)
                return self._cuts[key]
        cut = make()
        with self._lock:
            if key not in self._cuts and cut.nbytes <= MAX_BYTES:  # A larger one would only push out all the others.
                self._cuts[key] = cut
                self._bytes += cut.nbytes
            while self._bytes > MAX_BYTES or len(self._cuts) > MAX_CUTS:
                self._bytes -= self._cuts.popitem(last=False)[1].nbytes
        return cut
