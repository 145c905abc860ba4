"""Names each block of a prompt by a digest of all that its KV depends on: engines cache and the API routes by it."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from baton_shared.messages.prompt import MediaUnit

BLOCK_SIZE = 16  # tokens
DIGEST_BYTES = 16


def _digest(parts: Iterable[bytes]) -> bytes:
    state = blake2b(digest_size=DIGEST_BYTES)
    for part in parts:
        state.update(len(part).to_bytes(8, "little") + part)
    return state.digest()


class PrefixChain:
    """The digests of a growing sequence's full blocks; each covers every token before it too."""

    def __init__(self, media: Sequence[MediaUnit] = (), adapter_digest: str = "", cache_salt: str = "") -> None:
        self.digests: list[bytes] = []
        self._root = _digest([adapter_digest.encode(), cache_salt.encode()])
        # Media joins the chain at the block of the first token that sees it, which with cross-attention is the first.
        self._media_by_block: dict[int, list[bytes]] = {}
        for unit in media:
            mark = unit.digest + repr((unit.spans, unit.cross_keys)).encode()
            first = 0 if unit.cross_keys else unit.spans[0][0]
            self._media_by_block.setdefault(first // BLOCK_SIZE, []).append(mark)

    def extend(self, token_ids: Sequence[int]) -> list[bytes]:
        """Cover every full block of `token_ids`, which starts with the tokens given before."""
        digests = self.digests
        for block in range(len(digests), len(token_ids) // BLOCK_SIZE):
            ids = array("I", token_ids[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]).tobytes()
            parent = digests[-1] if digests else self._root
            digests.append(_digest([parent + ids, *self._media_by_block.get(block, ())]))
        return digests
