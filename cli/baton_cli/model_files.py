"""Notices that a model's files have been replaced under a running server."""

from pathlib import Path

from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings


class ModelFiles:
    """Those of a model that is on disk. It reads them, so an event loop uses it in a thread."""

    def __init__(self, model: ModelSettings) -> None:
        self._model = model
        self._times = self._read_times()
        self._fingerprint = self._read_fingerprint()

    def new_fingerprint(self) -> str | None:
        """None if they are the same, or cannot be read, as in the middle of a copy."""
        if self._read_times() == self._times:
            return None
        fingerprint = self._read_fingerprint()
        return None if fingerprint == self._fingerprint else fingerprint

    def _read_times(self) -> dict[Path, int]:
        """A copy may keep a file's time of modification, but not the time at which its inode changed."""
        places = [Path(place) for place in (self._model.model_folder, self._model.tokenizer) if place]
        try:
            files = [file for place in places for file in (place.iterdir() if place.is_dir() else [place])]
            return {file: file.stat().st_ctime_ns for file in files if file.exists()}
        except OSError:
            return {}

    def _read_fingerprint(self) -> str | None:
        try:
            return open_model(self._model).fingerprint
        except (StartupError, OSError):
            return None
