"""Which models a server offers beside MODEL, each with its own settings, and when they are loaded."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton_shared.errors import StartupError
from baton_shared.settings.adapters import AdapterSettings, parse_module
from baton_shared.settings.api import ApiSettings, WorkerAddresses
from baton_shared.settings.declare import Setting, read, setting, settings_of
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.markup import MarkupSettings
from baton_shared.settings.media import MediaSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from baton_shared.settings.supervisor import ReplicaCounts

MAX_MODELS = 1024


@dataclass(frozen=True)
class CatalogSettings:
    """Several models"""

    models: tuple[str | dict[str, Any], ...] = setting(
        (),
        "More models to offer, after MODEL. In --config or as JSON, each may be a mapping with `model`, `name` and"
        " flags of its own.",
    )


@dataclass(frozen=True)
class LoadingSettings:
    """Loading on demand"""

    max_loaded_models: int | None = setting(
        None, "The most models that are loaded at once; by default, as many as fit in memory.", minimum=1
    )
    keep_alive: str | None = setting(
        None, "Unload a model that has been idle this long, such as 300, 90s or 10m; by default, only to make room."
    )
    allow_pull: bool = setting(False, "Let clients download models from the Hub with POST /api/pull, and use them.")


WHOLE_GROUPS = (
    *(ModelSettings, EngineSettings, DeviceSettings, ParallelSettings, AdapterSettings),
    *(MarkupSettings, MediaSettings, ReplicaCounts, WorkerAddresses),
)
OTHER_NAMES = {"served_model_name", "max_input_tokens", "generation_config", "override_generation_config", "keep_alive"}
# What a model may set for itself. The rest is the server's.
PER_MODEL: dict[str, Setting] = {
    each.name: each
    for group in (*WHOLE_GROUPS, ApiSettings, LoadingSettings)
    for each in settings_of(group)
    if group in WHOLE_GROUPS or each.name in OTHER_NAMES
}
# These say which model it is, so outside the list they are MODEL's alone. Any other is a default for every model.
NOT_INHERITED = (
    *("model", "served_model_name", "revision", "model_folder", "tokenizer", "tokenizer_revision"),
    *(
        "chat_template",
        "hf_overrides",
        "lora_modules",
        "lora_registry",
        "mmproj",
        "speculative_model",
        "speculative_revision",
    ),
)


def model_environments(environment: Mapping[str, str]) -> list[dict[str, str]]:
    """For MODEL and for each of --models, the environment from which its settings are read."""
    first = read(ModelSettings, environment).model
    if not first and (stray := [each for each in NOT_INHERITED if environment.get(PER_MODEL[each].variable)]):
        raise StartupError(f"{PER_MODEL[stray[0]].flag} belongs to one model. Give MODEL, or put it under `models:`.")
    entries = [entry for entry in read(CatalogSettings, environment).models if entry != first]
    if len(entries) > MAX_MODELS:
        raise StartupError(f"--models has {len(entries)} models, and may have at most {MAX_MODELS}.")
    found = [dict(environment)] if first else []
    found += [entry_environment(entry, environment) for entry in entries]
    _check_names(found)
    return found


def _check_names(environments: list[dict[str, str]]) -> None:
    """A request gives one name, so none may stand for two of the models and their adapters."""
    owners: dict[str, str] = {}  # by each name, the first name of its model
    for environment in environments:
        names = names_in(environment)
        if repeated := owners.keys() & names:
            raise StartupError(f"Two models are named {min(repeated)}. Give one of them a `name` under `models:`.")
        owners |= dict.fromkeys(names, names[0])
    for environment in environments:
        model = names_in(environment)[0]
        for name, _ in map(parse_module, read(AdapterSettings, environment).lora_modules):
            if owners.setdefault(name, model) != model:
                raise StartupError(
                    f"An adapter of {model} is named {name}, and so is another model or one of its adapters."
                    " Give it another name in --lora-modules."
                )


def entry_environment(entry: str | Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, str]:
    own = {"model": entry} if isinstance(entry, str) else entry
    if not own.get("model"):
        raise StartupError("Each of --models needs a `model`: a Hub name, a folder or a GGUF file.")
    dropped = {variable for name in NOT_INHERITED for variable in PER_MODEL[name].variables}
    variables = {name: value for name, value in environment.items() if name not in dropped}
    for key, value in own.items():
        name = "served_model_name" if key == "name" else key.replace("-", "_")
        if name not in PER_MODEL:
            raise StartupError(f"{own['model']} cannot have a `{key}` of its own. That is no setting of one model.")
        text = value if isinstance(value, str) else json.dumps(value)
        variables[PER_MODEL[name].variable] = "" if value is None else text
    return variables


def names_in(environment: Mapping[str, str]) -> tuple[str, ...]:
    """What clients call the model. The first name is the one in answers, logs and metrics."""
    return read(ApiSettings, environment).served_model_name or (read(ModelSettings, environment).model,)
