"""What all the ranks of a group must have in common."""

from importlib.metadata import version

from baton_shared.model.folder import ModelFolder
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read, settings_of
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.parallel import ParallelSettings

# These describe one host, or concern only the API.
MAY_DIFFER = {
    *("node_rank", "master_addr", "threads", "local_engines", "local_rank"),
    *("device", "gpu_memory_utilization", "gpu_claims", "lora_modules", "allow_runtime_lora", "lora_registry"),
}


def shared_config(folder: ModelFolder) -> dict[str, str]:
    shared_config = {"the version of Baton": version("baton-llm"), "the model fingerprint": folder.fingerprint}
    groups: tuple[type, ...] = ParallelSettings, EngineSettings, DeviceSettings, AdapterSettings
    for group in groups:
        values = vars(read(group))
        for setting in settings_of(group):
            if setting.name not in MAY_DIFFER:
                shared_config[setting.flag] = "unset" if values[setting.name] is None else str(values[setting.name])
    return shared_config
