"""Where the Responses API keeps its responses, and for how long."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting

OFF = "off"


@dataclass(frozen=True)
class StoreSettings:
    """Stored responses"""

    response_store: str | None = setting(
        None,
        "Where /v1/responses keeps responses: an SQLite file, the redis://, rediss:// or unix:// URL of Valkey or"
        " Redis, or off. By default, `baton serve` uses ~/.local/state/baton/responses.sqlite, and `baton api` none.",
        secret=True,
    )
    response_store_days: float = setting(
        7.0, "Days for which a response is kept after it was created.", minimum=0.00001, maximum=36500
    )
    response_store_bytes: int | None = setting(
        None, "The size at which an SQLite file takes no more responses; by default, 4 GiB.", minimum=1 << 16
    )
