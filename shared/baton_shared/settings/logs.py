"""What is logged, and how."""

from dataclasses import dataclass
from typing import Literal

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class LogSettings:
    """Logs"""

    log_level: Literal["debug", "info", "warning", "error"] = setting("info", "The least severe lines to write.")
    log_format: Literal["text", "json"] = setting("text", "json writes one object a line.")
