"""LoRA adapters."""

from dataclasses import dataclass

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
