"""What is logged, and how."""

from dataclasses import dataclass
from typing import Literal

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class LogSettings:
    """Logs"""

    log_level: Literal["debug", "info", "warning", "error"] = setting("info", "The lowest level of log lines to write.")
    log_format: Literal["text", "json"] = setting("text", "The format of log lines; json writes one object on each.")
    log_model_name: str | None = setting(None, "The model that each log line names; set for each of several models.")
