"""Shares each device's memory among the models that a server offers.

The models are inspected in a process of its own, so that the supervisor never holds torch.
"""

import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec
from msgspec import Struct

from baton_cli.replica import spawn
from baton_shared import lifeline, lossy_output
from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.catalog import PER_MODEL
from baton_shared.settings.declare import read, write
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings

HOST_SHARE = 0.5  # of the memory that the models leave, as with one model; the rest is for other programs


class ModelNeeds(Struct):
    problem: str | None = None  # why it cannot be loaded; the rest is then unknown
    family: str = ""
    context: int | None = None
    device: str = ""
    device_bytes: int = 0
    num_bytes: int = 0  # the least that it needs on the device, `pool_bytes` included
    pool_bytes: int = 0  # of each KV pool
    num_pools: int = 1  # on the device
    can_chat: bool = False
    lacks_memory: bool = False  # That is its `problem`.


async def measure(environments: Sequence[Mapping[str, str]], folder: Path) -> list[ModelNeeds]:
    """`folder` is the supervisor's private one."""
    variables = [setting.variable for setting in PER_MODEL.values()]  # None of them is a secret.
    settings = [{name: each[name] for name in variables if name in each} for each in environments]
    with NamedTemporaryFile(dir=folder) as file:
        file.write(msgspec.json.encode(settings))
        file.flush()
        async with spawn([__name__, file.name], os.environ | {lifeline.FOLDER: str(folder)}, subprocess.PIPE) as child:
            printed, _ = await child.process.communicate()
            if code := child.process.returncode:
                raise StartupError(f"Inspecting the models ended with status {code}. Its own error is above.")
    return msgspec.json.decode(printed.splitlines()[-1], type=list[ModelNeeds])


def spare_bytes(model: ModelNeeds, models: Sequence[ModelNeeds], max_loaded: int | None) -> int:
    """What a model gets beyond its needs: an equal part of what is left when the largest are loaded together."""
    largest = sorted((each.num_bytes for each in models if each.device == model.device), reverse=True)[:max_loaded]
    left = max(0, model.device_bytes - sum(largest))
    return int(left * (HOST_SHARE if model.device == "cpu" else 1)) // len(largest)


def fit_twice(models: Sequence[ModelNeeds]) -> bool:
    """Whether they can load beside the engines that run now, and still get pools of about the usual size.

    An engine on a GPU takes its whole share of the memory, so there they never do.
    """
    if any(model.problem or model.device != "cpu" for model in models):
        return False
    return sum(model.num_bytes for model in models) <= HOST_SHARE * min(model.device_bytes for model in models)


def inspect_model(environment: Mapping[str, str]) -> ModelNeeds:
    """Replaces this process's settings, which the engine's code reads."""
    from baton_engine.footprint import least_footprint
    from baton_engine.inspection import EngineConfig, inspect
    from baton_engine.loading.architecture import read_architecture

    for name in [name for name in os.environ if name.startswith("BATON_") and name not in environment]:
        del os.environ[name]
    os.environ.update(environment)
    try:
        folder = open_model(read(ModelSettings))
        if wanted := read(EngineSettings).max_model_len:  # One value may be meant for models of every length.
            longest = read_architecture(folder).spec.max_positions
            write(replace(read(EngineSettings), max_model_len=min(wanted, longest)), os.environ)
        inspection = inspect(folder, EngineConfig())
        can_chat = not folder.pooling and folder.chat_templates() is not None
        try:
            footprint = least_footprint(inspection)
        except StartupError as error:
            return ModelNeeds(str(error), lacks_memory=True)
    except StartupError as error:
        return ModelNeeds(str(error))
    except Exception as error:  # The cache holds other programs' files too, and one must not hide the rest.
        return ModelNeeds(f"Its files cannot be read ({type(error).__name__}: {error}).")
    return ModelNeeds(None, inspection.architecture.family.title, inspection.context, *footprint, can_chat)


if __name__ == "__main__":
    lifeline.hold()
    lossy_output.protect("stderr")
    logging.disable()  # Each engine gives its own warnings when it starts.
    given = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=list[dict[str, str]])
    print(msgspec.json.encode(list(map(inspect_model, given))).decode())
