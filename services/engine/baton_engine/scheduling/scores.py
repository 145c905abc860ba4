"""Keeps prompt logprobs under the digests of the prefix cache, so that a shared prefix is scored only once."""

from collections import OrderedDict

import msgspec

from baton_engine.scheduling.sequence import Sequence
from baton_shared.messages.engine import Logprobs
from baton_shared.prefix import BLOCK_SIZE

MAX_BYTES = 64 << 20  # over a million tokens with one top logprob each
ENTRY_BYTES = 256  # for a key and its place in the dictionary


class ScoreCache:
    """An entry holds the logprobs of one block's own tokens, which depend on nothing that its digest does not cover.

    The next block's first token needs this block's last row, so a sequence computes its last scored block again.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        # By digest and number of top logprobs, least recently used first. Encoded, they take a tenth of the memory.
        self._entries: OrderedDict[tuple[bytes, int | None], bytes] = OrderedDict()
        self._bytes_left = max_bytes
        self._scoring: set[Sequence] = set()  # running, with blocks still to score

    def fill(self, sequence: Sequence) -> None:
        """Give a waiting sequence the cached logprobs that follow those it has, which lets its prefix hit be longer."""
        if sequence.prompt_logprobs is None:
            return
        for block in _unscored_blocks(sequence):
            if (entry := self._entries.get(key := _key(sequence, block))) is None:
                return
            self._entries.move_to_end(key)
            sequence.prompt_logprobs[_first_index(block) :] = msgspec.msgpack.decode(entry, type=list[Logprobs])

    def is_about_to_hit(self, sequence: Sequence) -> bool:
        """Whether a running sequence is scoring this one's next block. Block 0 alone would save nothing."""
        blocks = _unscored_blocks(sequence)
        if (block := max(1, blocks.start)) not in blocks:
            return False
        key = _key(sequence, block)
        return any(block in _unscored_blocks(other) and _key(other, block) == key for other in self._scoring)

    def admit(self, sequence: Sequence) -> None:
        if _unscored_blocks(sequence):
            self._scoring.add(sequence)

    def free(self, sequence: Sequence) -> None:
        self._scoring.discard(sequence)

    def store(self, sequence: Sequence, start: int, stop: int) -> None:
        """Keep the blocks that are complete now that the rows from `start` to `stop` have been scored."""
        assert sequence.prompt_logprobs is not None
        for block in range((start + 1) // BLOCK_SIZE, (stop + 1) // BLOCK_SIZE):
            if (key := _key(sequence, block)) not in self._entries:
                logprobs = sequence.prompt_logprobs[_first_index(block) : _first_index(block + 1)]
                self._entries[key] = entry = msgspec.msgpack.encode(logprobs)
                self._bytes_left -= ENTRY_BYTES + len(entry)
        if not _unscored_blocks(sequence):
            self._scoring.discard(sequence)
        while self._bytes_left < 0:
            self._bytes_left += ENTRY_BYTES + len(self._entries.popitem(last=False)[1])


def _unscored_blocks(sequence: Sequence) -> range:
    """The prompt's full blocks for which the sequence still needs logprobs."""
    if sequence.prompt_logprobs is None:
        return range(0)
    return range((len(sequence.prompt_logprobs) + 1) // BLOCK_SIZE, sequence.prompt_length // BLOCK_SIZE)


def _key(sequence: Sequence, block: int) -> tuple[bytes, int | None]:
    return sequence.prefix_chain.extend(sequence.token_ids)[block], sequence.request.sampling.prompt_logprobs


def _first_index(block: int) -> int:
    """Of the block's logprobs among the prompt's, in which the first token has none."""
    return max(0, block * BLOCK_SIZE - 1)
