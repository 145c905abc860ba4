"""LoRA adapters."""

from dataclasses import astuple, dataclass

import msgspec

from baton_shared.errors import StartupError
from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class AdapterSettings:
    """LoRA adapters"""

    max_loras: int = setting(8, "The most adapters in one batch; requests for others wait.", minimum=1, maximum=256)
    max_lora_rank: int = setting(128, "The highest rank that an adapter may have.", minimum=1, maximum=1024)
    lora_modules: tuple[str, ...] = setting(
        (), "The adapters to load at the start, each as NAME=PATH; a request picks one by giving NAME as `model`."
    )
    allow_runtime_lora: bool = setting(
        False,
        "Let clients load adapters from any path or Hub name, and unload them.",
        variables=("VLLM_ALLOW_RUNTIME_LORA_UPDATING",),
    )
    lora_registry: str | None = setting(
        None, "A folder, shared by the API replicas, that records the adapters loaded at run time."
    )

    @property
    def are_expected(self) -> bool:
        return bool(self.lora_modules) or self.allow_runtime_lora


@dataclass(frozen=True)
class _Module:
    name: str
    path: str


def parse_module(text: str) -> tuple[str, str]:
    """The name and path in one of --lora-modules: NAME=PATH, or vLLM's other form, a JSON object with the two."""
    try:
        name, path = astuple(msgspec.json.decode(text, type=_Module))
    except msgspec.DecodeError:
        name, _, path = text.partition("=")
    if not (name and path):
        raise StartupError(f"--lora-modules takes NAME=PATH, not {text!r}.")
    return name, path
