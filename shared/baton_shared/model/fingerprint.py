"""Tells checkpoints apart by a sample of their weights, since reading all of them would take minutes."""

from collections.abc import Iterator
from pathlib import Path

from baton_shared.errors import StartupError
from baton_shared.model.headers import read_header

SAMPLE_BYTES = 4096
EVEN_SAMPLES = 256
TAIL_BYTES = 1 << 18


def weight_samples(path: Path) -> Iterator[bytes]:
    """A piece of every tensor, since a merged adapter may have changed only a few of them."""
    size = path.stat().st_size
    try:
        middles = sorted(
            max(info.start, (info.start + info.stop - SAMPLE_BYTES) // 2) for info in read_header(path).values()
        )
        pieces = [(at, SAMPLE_BYTES) for at in middles]
    except StartupError:
        # What torch saves is a zip file, whose tail lists a checksum of every tensor.
        pieces = [(size * index // EVEN_SAMPLES, SAMPLE_BYTES) for index in range(EVEN_SAMPLES)]
        pieces.append((max(0, size - TAIL_BYTES), TAIL_BYTES))
    with path.open("rb", buffering=0) as file:
        for at, count in pieces:
            file.seek(at)
            yield file.read(count)
