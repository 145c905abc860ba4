"""LoRA adapters."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class AdapterSettings:
    """LoRA adapters"""

    max_loras: int = setting(8, "The most adapters in one batch; requests for others wait.", minimum=1, maximum=256)
    max_lora_rank: int = setting(128, "The highest rank that an adapter may have.", minimum=1, maximum=1024)
