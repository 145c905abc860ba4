"""Refuses a Hub model that cannot load before its weights are downloaded, which may take an hour."""

import subprocess
import sys
from contextlib import suppress

from baton_shared.errors import STARTUP_EXIT_CODE, StartupError
from baton_shared.model.folder import ModelFolder, open_model
from baton_shared.settings.declare import read
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings


def refuse_before_download(folder: ModelFolder) -> None:
    """The work is done in a process of its own, so that the supervisor never holds torch."""
    if folder.snapshot and not all((folder.path / file).is_file() for file in folder.weight_files):
        result = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, text=True)
        if result.returncode == STARTUP_EXIT_CODE:
            raise StartupError(result.stdout.strip())


def _inspect() -> None:
    from baton_engine.loading.architecture import match_tensors, read_architecture
    from baton_engine.loading.estimate import read_tensor_headers
    from baton_engine.models.sharding import Shard

    folder, tensors = open_model(read(ModelSettings)), None
    architecture = read_architecture(folder)
    architecture.context(read(EngineSettings).max_model_len)
    parallel = read(ParallelSettings)
    Shard(tp_size=parallel.tensor_parallel_size, pp_size=parallel.pipeline_parallel_size).check(architecture.spec)
    with suppress(StartupError):  # A mirror may serve whole files and not their headers.
        tensors = read_tensor_headers(folder)
    if tensors:
        match_tensors(folder, architecture, tensors)


if __name__ == "__main__":
    try:
        _inspect()
    except StartupError as error:
        print(error)
        sys.exit(STARTUP_EXIT_CODE)
