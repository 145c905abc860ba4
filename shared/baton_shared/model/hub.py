"""Fetches files from the Hugging Face Hub into its usual cache, through huggingface_hub.

That library takes half a second to import, so each function imports what it needs and a folder on disk costs nothing.
"""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

from baton_shared.errors import StartupError
from baton_shared.model.headers import TensorInfo

log = logging.getLogger(__name__)

NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
COMMIT = re.compile(r"[0-9a-f]{40}")
LOOKUP_SECONDS = 10
LOOKUP_RETRIES = 5
LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, in the cache."""

    name: str
    path: Path
    files: tuple[str, ...]  # all that the commit has, downloaded or not
    pending_ref: str | None = None  # a branch or tag that has reached this commit on the Hub, but not yet in the cache

    @property
    def commit(self) -> str:
        return self.path.name

    @property
    def cache_dir(self) -> Path:
        return self.path.parents[2]

    def fetch_weights(self, files: Sequence[str]) -> None:
        """One file at a time, since Ctrl-C cannot interrupt the threads of `snapshot_download`."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        self._remove_partial_downloads()
        missing = [file for file in files if not (self.path / file).is_file()]
        with _explain_errors(self.name), nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            for index, file in enumerate(missing, 1):
                log.info("Downloading %s of %s (file %d of %d)", file, self.name, index, len(missing))
                hf_hub_download(self.name, file, revision=self.commit, cache_dir=self.cache_dir)
        self.update_ref()

    def update_ref(self) -> None:
        """Make this the commit that a start with no network takes, unless the branch has moved on again."""
        from huggingface_hub import resolve_revision

        with suppress(StartupError), _explain_errors(self.name):
            if self.pending_ref and _look_up_commit(self.name, self.pending_ref, retries=0) == self.commit:
                resolve_revision(self.name, revision=self.pending_ref, cache_dir=self.cache_dir)

    def remote_header(self, file: str) -> dict[str, TensorInfo]:
        """What a safetensors file holds, without downloading it."""
        from huggingface_hub import parse_safetensors_file_metadata

        with _explain_errors(self.name):
            header = parse_safetensors_file_metadata(self.name, file, revision=self.commit)
        return {name: TensorInfo(file, info.dtype, tuple(info.shape)) for name, info in header.tensors.items()}

    def remote_size(self, file: str) -> int:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with _explain_errors(self.name):
            return get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.commit)).size or 0

    def remote_bytes(self, file: str, start: int, stop: int) -> bytes:
        """A part of a file. A mirror that serves only whole files is read no further than `stop`."""
        from huggingface_hub import hf_hub_url, utils

        url = hf_hub_url(self.name, file, revision=self.commit)
        headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}  # type: ignore[attr-defined]
        stream = utils.http_stream_backoff  # type: ignore[attr-defined]
        with _explain_errors(self.name), stream("GET", url, headers=headers, timeout=LOOKUP_SECONDS) as response:
            utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
            data, skipped = bytearray(), 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            for chunk in response.iter_bytes():
                data += chunk[skipped:]
                skipped = max(0, skipped - len(chunk))
                if len(data) >= stop - start:
                    break
        return bytes(data[: stop - start])

    def _remove_partial_downloads(self) -> None:
        """A killed download leaves a file that the library neither resumes nor removes. A live one holds a lock."""
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        repository = self.path.parents[1]
        for partial in repository.glob("blobs/*.incomplete"):
            lock = self.cache_dir / ".locks" / repository.name / f"{partial.name.partition('.')[0]}.lock"
            with suppress(OSError), WeakFileLock(lock, timeout=0.1):
                partial.unlink()


def is_hub_name(name: str) -> bool:
    """A folder or file of the same name comes first."""
    return NAME.fullmatch(name) is not None and not Path(name).exists()


def snapshot_commit(folder: Path) -> str | None:
    """The commit, if the folder is one of the cache's, such as `baton download` prints."""
    folder = folder.absolute()
    return folder.name if folder.match("models--*/snapshots/*") and COMMIT.fullmatch(folder.name) else None


def open_snapshot(name: str, revision: str | None, cache_dir: str | None, patterns: Sequence[str]) -> Snapshot:
    """Resolve the revision and fetch the small files that match a pattern. If the Hub fails, the cache serves."""
    if not NAME.fullmatch(name):
        raise StartupError(f"{name} is not a folder (looked for {Path(name).absolute()}), nor a Hub name: owner/name.")
    revision = revision or "main"
    if revision.startswith("/") or ".." in revision:
        raise StartupError(f"{revision!r} is not a branch, tag or commit. Check --revision.")
    # With telemetry on, the library asks the Hub for a list even when it serves a cached commit.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    cached = _find_in_cache(name, revision, cache_dir)
    try:
        with _explain_errors(name, revision):
            commit = _look_up_commit(name, revision, retries=0 if cached else LOOKUP_RETRIES)
            path = _download(name, commit, cache_dir, patterns)
    except StartupError as error:
        if cached is None:
            raise
        log.info("Using the cached copy of %s. %s", name, error)
        path = cached
    pending_ref = None if path == cached or revision == path.name else revision
    snapshot = Snapshot(name, path, _list_files(name, path), pending_ref)
    # An older commit with weights stays the one for offline starts until `fetch_weights` has completed this one.
    if cached is None or all(any(fnmatchcase(file.name, each) for each in patterns) for file in cached.iterdir()):
        snapshot.update_ref()
    return snapshot


def _look_up_commit(name: str, revision: str, retries: int) -> str:
    """`model_info` asks the same, but does not retry a 429 or a 503. The waits obey Retry-After."""
    from huggingface_hub import constants, utils

    if COMMIT.fullmatch(revision):
        return revision
    response = utils.http_backoff(  # type: ignore[attr-defined]
        "GET",
        f"{constants.ENDPOINT}/api/models/{name}/revision/{quote(revision, safe='')}",
        headers=utils.build_hf_headers(),  # type: ignore[attr-defined]
        timeout=LOOKUP_SECONDS,
        max_retries=retries,
        retry_on_exceptions=(),
    )
    utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
    return str(response.json()["sha"])


def _download(name: str, revision: str, cache_dir: str | None, patterns: Sequence[str], offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars():
        path = snapshot_download(
            name, revision=revision, cache_dir=cache_dir, allow_patterns=list(patterns), local_files_only=offline
        )
    return Path(path)


def _find_in_cache(name: str, revision: str, cache_dir: str | None) -> Path | None:
    try:
        return _download(name, revision, cache_dir, patterns=[], offline=True)
    except (OSError, ValueError):
        return None


def _list_files(name: str, path: Path) -> tuple[str, ...]:
    """From the library's record of the commit, so that hosts with and without the weights choose the same layout."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return tuple(file.path for file in get_cached_repo_tree(name, revision=path.name, cache_dir=path.parents[2]))
    except errors.CachedRepoTreeNotFoundError:
        return tuple(file.relative_to(path).as_posix() for file in path.rglob("*"))


@contextmanager
def _explain_errors(name: str, revision: str = "main") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # The HTTP client's errors have no common base across the library's versions.
        cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        raise StartupError(_explanation(cause, name, revision)) from None


def _explanation(error: BaseException, name: str, revision: str) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no branch, tag or commit {revision!r}. Check --revision."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        quoted = f' The Hub says: "{" ".join(error.server_message.split())[:500]}"' if error.server_message else ""
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated: accept its terms at https://huggingface.co/{name}, then {LOG_IN}.{quoted}"
        if status not in (401, 403, 404):
            return f"The Hub answered {status} when asked for {name}. Try again later.{quoted}"
        if status == 403 and quoted:
            return f"The Hub refused access to {name} (status 403).{quoted}"
        at = "" if revision == "main" else f" at revision {revision!r}"
        return (
            f"{name} is not a folder here, and the Hub does not offer it{at} (status {status}). "
            f"Check the spelling; if it is private, {LOG_IN}.{quoted}"
        )
    if isinstance(error, errors.HFValidationError):
        return f"{name} is not a folder, nor a Hub name: owner/name."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"{name} cannot be saved ({error}). Pass another --download-dir."
    reason = str(error.__cause__ or error).partition("\n")[0].rstrip(".") or type(error).__name__
    return (
        f"{name} is not a folder here and cannot be fetched from the Hub ({reason}). "
        "Check the network, HTTPS_PROXY and HF_HUB_OFFLINE."
    )
