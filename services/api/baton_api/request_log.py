"""The one log line of each request: who sent it, what it used, where its time went, and why it failed."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for a request that its client gave up
STAGES = ("preprocess", "no_engine", "queue", "prefill", "decode")


@dataclass
class RequestRecord:
    """What a request's work adds up to. One request may have several generations, as a transcription does."""

    model: str | None = None
    adapter: str | None = None
    engines: set[str] = field(default_factory=set)
    finish_reasons: set[str] = field(default_factory=set)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    resumes: int = 0

    def add_seconds(self, stage: str, seconds: float) -> None:
        self.seconds[stage] = self.seconds.get(stage, 0.0) + seconds

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        since = time.monotonic()
        try:
            yield
        finally:
            self.add_seconds(stage, time.monotonic() - since)


def log_request(level: int, record: RequestRecord, fields: dict[str, Any]) -> None:
    """`fields` are those of the HTTP exchange. JSON has all fields, and the text leaves out those that say nothing."""
    outcome = "/".join(sorted(record.finish_reasons)) or "done"
    if fields["status"] >= 400:
        outcome = "abort" if fields["status"] == CLIENT_LEFT else f"error {fields['status']}"
    fields = fields | {
        "outcome": outcome,
        "model": record.model,
        "adapter": record.adapter,
        "engine": ",".join(sorted(record.engines)) or None,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "completion_tokens": record.completion_tokens,
        **{f"{stage}_seconds": record.seconds.get(stage, 0.0) for stage in STAGES},
        "resumes": record.resumes,
    }
    words = {"caller": "key", "client": "client", "forwarded_for": "for", "model": "model", "adapter": "adapter"}
    who = [f"{word} {fields[name]}" for name, word in (words | {"engine": "engine"}).items() if fields[name]]
    parts = [", ".join([f"{fields['method']} {fields['route']}", *who])]
    if record.prompt_tokens:
        parts.append(
            f"{record.prompt_tokens} tokens in ({record.cached_tokens} cached), {record.completion_tokens} out"
        )
    spent = {stage: record.seconds.get(stage, 0.0) for stage in STAGES}
    spent["no_engine"] = round(spent["no_engine"], 3)  # Asking for a model that is loaded takes microseconds.
    times = [f"{stage.replace('_', ' ')} {seconds:.3f} s" for stage, seconds in spent.items() if seconds]
    parts.append(", ".join([*times, f"{fields['seconds']:.3f} s in all"]))
    if record.resumes:
        parts.append(f"{record.resumes} resumes")
    if fields["error"]:
        parts.append(fields["error"])
    name = fields["response_id"] or fields["request_id"]
    log.log(level, "Request %s %s: %s", name, outcome, "; ".join(parts), extra={"fields": fields})
