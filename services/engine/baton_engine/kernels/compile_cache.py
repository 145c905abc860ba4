"""Where compiled kernels are kept between starts."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def cache_roots() -> list[Path]:
    """The user's cache, and for when that is read-only, a temporary folder that nobody else can write to."""
    folders = []
    with suppress(RuntimeError):  # a container's user may have no home
        folders.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton" / "kernels")
    with suppress(OSError):
        private = Path(tempfile.gettempdir()) / f"baton-kernels-{os.getuid()}"
        private.mkdir(mode=0o700, exist_ok=True)
        status = private.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            folders.append(private)
    return folders


def place_triton_cache() -> None:
    """Unless it is told otherwise, Triton writes under the home, and can compile nothing if that is read-only."""
    if os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME"):
        return
    for folder in (root / "triton" for root in cache_roots()):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            os.environ["TRITON_CACHE_DIR"] = str(folder)
            return
