"""Refuses a Hub model that cannot load before its weights are downloaded, which may take an hour."""

import subprocess
import sys

from baton_shared.errors import STARTUP_EXIT_CODE, StartupError
from baton_shared.model.folder import ModelFolder, open_model
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings


def refuse_before_download(folder: ModelFolder) -> None:
    """The work is done in a process of its own, so that the supervisor never holds torch."""
    if folder.snapshot and not all((folder.path / file).is_file() for file in folder.weight_files):
        result = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, text=True)
        if result.returncode == STARTUP_EXIT_CODE:
            raise StartupError(result.stdout.strip())


def _inspect() -> None:
    from baton_engine.inspection import EngineConfig, inspect

    inspect(open_model(read(ModelSettings)), EngineConfig())


if __name__ == "__main__":
    try:
        _inspect()
    except StartupError as error:
        print(error)
        sys.exit(STARTUP_EXIT_CODE)
