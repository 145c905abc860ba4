"""Tells checkpoints apart by a sample of their weights, since reading all of them would take minutes.

Fingerprints are stored in the output of `baton batch`, so what goes into one must never change.
"""

import json
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

from baton_shared.errors import StartupError
from baton_shared.model.gguf.header import is_gguf, local_source, read_gguf_header
from baton_shared.model.headers import read_header

VOCABULARY_FILES = ["tokenizer.json", "tekken.json", "tokenizer.model*", "vocab.json", "merges.txt"]
TIKTOKEN_FILE = "tiktoken.model"  # It counts only where there is no other, so that earlier fingerprints hold.
SAMPLE_BYTES = 4096
EVEN_SAMPLES = 256
TAIL_BYTES = 1 << 18


def compute_fingerprint(
    config: dict[str, Any], *, commit: str | None = None, tokenizer: Path | None = None, weights: Sequence[Path] = ()
) -> str:
    digest = blake2b(json.dumps([commit, config], sort_keys=True).encode(), digest_size=8)
    try:
        if tokenizer:
            paths = [path for pattern in VOCABULARY_FILES for path in sorted(tokenizer.glob(pattern))]
            for path in paths or tokenizer.glob(TIKTOKEN_FILE):
                digest.update(path.read_bytes())
        for path in weights:
            for sample in _weight_samples(path):
                digest.update(sample)
    except OSError as error:
        raise StartupError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return digest.hexdigest()


def _weight_samples(path: Path) -> Iterator[bytes]:
    """A piece of every tensor, since a merged adapter may have changed only a few of them."""
    size = path.stat().st_size
    try:
        tensors = read_gguf_header(local_source(path)).tensors if is_gguf(path) else read_header(path)
        middles = sorted(max(info.start, (info.start + info.stop - SAMPLE_BYTES) // 2) for info in tensors.values())
        pieces = [(at, SAMPLE_BYTES) for at in middles]
    except StartupError:
        # What torch saves is a zip file, whose tail lists a checksum of every tensor.
        pieces = [(size * index // EVEN_SAMPLES, SAMPLE_BYTES) for index in range(EVEN_SAMPLES)]
        pieces.append((max(0, size - TAIL_BYTES), TAIL_BYTES))
    with path.open("rb", buffering=0) as file:
        for at, count in pieces:
            file.seek(at)
            yield file.read(count)
