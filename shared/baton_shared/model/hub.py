"""Fetches files from the Hugging Face Hub into its usual cache.

Importing huggingface_hub is slow, so it happens only once the cache has been found wanting.
"""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from baton_shared.errors import StartupError
from baton_shared.model.headers import TensorInfo

log = logging.getLogger(__name__)

NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
COMMIT = re.compile(r"[0-9a-f]{40}")
LOOKUP_SECONDS = 10


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository."""

    name: str
    path: Path
    files: tuple[str, ...]  # all that the commit has, downloaded or not

    @property
    def commit(self) -> str:
        return self.path.name

    def fetch(self, files: Sequence[str], progress: bool = False) -> None:
        missing = [file for file in files if not (self.path / file).is_file()]
        if not missing:
            return
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with _explained(self.name), nullcontext() if progress and sys.stderr.isatty() else disable_progress_bars():
            for index, file in enumerate(missing, 1):
                if progress:
                    log.info("Downloading %s of %s (file %d of %d)", file, self.name, index, len(missing))
                hf_hub_download(self.name, file, revision=self.commit, cache_dir=self.path.parents[2])

    def remote_header(self, file: str) -> dict[str, TensorInfo]:
        """What a safetensors file holds, without downloading it."""
        from huggingface_hub import parse_safetensors_file_metadata

        with _explained(self.name):
            header = parse_safetensors_file_metadata(self.name, file, revision=self.commit)
        return {name: TensorInfo(file, info.dtype, tuple(info.shape)) for name, info in header.tensors.items()}


def open_snapshot(name: str, revision: str | None, cache: str | None, patterns: Sequence[str]) -> Snapshot:
    """Resolve the revision and fetch the files that match a pattern. If the Hub does not answer, the cache serves."""
    if not NAME.fullmatch(name):
        raise StartupError(f"{name} is not a folder (looked for {Path(name).absolute()}), nor a Hub name: owner/name.")
    revision = revision or "main"
    if revision.startswith("/") or ".." in revision:
        raise StartupError(f"{revision!r} is not a branch, tag or commit. Check --revision.")
    repository = _cache_root(cache) / f"models--{name.replace('/', '--')}"
    cached = _cached(name, repository, revision)
    try:
        if cached and cached.commit == revision and (_listing(cached.path).is_file() or _read_only(repository)):
            snapshot = cached
        else:
            snapshot = _look_up(name, repository, revision)
        snapshot.fetch([file for file in snapshot.files if _matches(file, patterns)])
    except StartupError as error:
        if cached is None:
            raise
        log.info("Using the cached copy of %s. %s", name, error)
        return cached
    if snapshot is not cached:
        _remember(_listing(snapshot.path), json.dumps(snapshot.files))
        if revision != snapshot.commit:
            _remember(repository / "refs" / revision, snapshot.commit)
    return snapshot


def _matches(file: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(file, pattern) and file.count("/") == pattern.count("/") for pattern in patterns)


def _cache_root(given: str | None) -> Path:
    """The folder that huggingface_hub would choose."""
    variable = os.environ.get
    home = variable("HF_HOME") or f"{variable('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = given or variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(root)).expanduser().absolute()


def _listing(snapshot: Path) -> Path:
    """Where a commit's file names are kept, so that a process with no network chooses the same layout."""
    return snapshot.parents[1] / "baton" / f"{snapshot.name}.json"


def _read_only(repository: Path) -> bool:
    return not os.access(repository, os.W_OK)


def _cached(name: str, repository: Path, revision: str) -> Snapshot | None:
    with suppress(OSError, ValueError):
        commit = revision if COMMIT.fullmatch(revision) else (repository / "refs" / revision).read_text().strip()
        path = repository / "snapshots" / commit
        files = [file.name for file in path.iterdir()]
        with suppress(OSError, ValueError):
            files = json.loads(_listing(path).read_text())
        return Snapshot(name, path, tuple(files))
    return None


def _look_up(name: str, repository: Path, revision: str) -> Snapshot:
    from huggingface_hub import model_info

    with _explained(name, revision):
        info = model_info(name, revision=revision, timeout=LOOKUP_SECONDS)
    files = tuple(sibling.rfilename for sibling in info.siblings or ())
    return Snapshot(name, repository / "snapshots" / str(info.sha), files)


def _remember(path: Path, content: str) -> None:
    """Other processes may be reading, and the cache may be read-only."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")  # Containers have the same process ids.
        draft.write_text(content)
        draft.replace(path)


@contextmanager
def _explained(name: str, revision: str = "main") -> Iterator[None]:
    from huggingface_hub import errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError:
        raise StartupError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, then {log_in}."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no branch, tag or commit {revision!r}. Check --revision.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise StartupError(f"The Hub answered {status} when asked for {name}. Try again later.") from None
        at = "" if revision == "main" else f" at revision {revision!r}"
        raise StartupError(
            f"{name} is not a folder here, and the Hub does not offer it{at} (status {status}). "
            f"Check the spelling; if it is private, {log_in}."
        ) from None
    except errors.HFValidationError:
        raise StartupError(f"{name} is not a folder, nor a Hub name: owner/name.") from None
    except Exception as error:  # The HTTP client's errors have no common base across the library's versions.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise StartupError(f"{name} cannot be saved ({error}). Pass another --download-dir.") from None
        reason = str(error.__cause__ or error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise StartupError(
            f"{name} is not a folder here and cannot be fetched from the Hub ({reason}). "
            "Check the network, HTTPS_PROXY and HF_HUB_OFFLINE."
        ) from None
