"""Sets up logging: one line for each record, as text or as JSON, whatever characters a message holds."""

import json
import logging
import re
from datetime import UTC, datetime

from baton_shared.settings.logs import LogSettings

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class TextFormatter(logging.Formatter):
    def __init__(self, service: str, model: str | None = None) -> None:
        super().__init__()
        self._source = f"{service} of {model}" if model else service

    def format(self, record: logging.LogRecord) -> str:
        message = CONTROL.sub(lambda found: repr(found[0])[1:-1], f"{self._source}: {record.getMessage()}")
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {message}"
        if record.exc_info:
            line += "".join(f"\n    {part}" for part in self.formatException(record.exc_info).splitlines())
        return line


class JsonFormatter(logging.Formatter):
    """A record logged with `extra={"fields": {...}}` gets those as keys of its own."""

    def __init__(self, service: str, model: str | None = None) -> None:
        super().__init__()
        self._source = {"service": service, "model": model} if model else {"service": service}

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **self._source,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def set_up_logs(service: str, settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    formatter = JsonFormatter if settings.log_format == "json" else TextFormatter
    handler.setFormatter(formatter(service, settings.log_model_name))
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Libraries stay at warnings: their info lines hold URLs and other text that users sent.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("shared", "api", "preprocess", "engine", "detok", "cli"):
        logging.getLogger(f"baton_{package}").setLevel(level)
