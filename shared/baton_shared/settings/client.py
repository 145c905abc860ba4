"""The settings of the commands that talk to a running server."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting

DEFAULT_URL = "http://127.0.0.1:8000"


@dataclass(frozen=True)
class BenchSettings:
    """Load"""

    urls: tuple[str, ...] = setting((DEFAULT_URL,), "The servers, which take turns. Ratios are to the last one.")
    api_key: tuple[str, ...] = setting((), "The key that the servers ask for.", secret=True)
    workloads: tuple[str, ...] = setting((), "Any of solo, chat, long and prefix; by default all four.")
    clients: int | None = setting(None, "How many requests are in flight at once.", minimum=1, maximum=100_000)
    request_rate: float | None = setting(None, "Requests a second, arriving at random times.", minimum=0.001)
    requests: int | None = setting(None, "How many requests to send.", minimum=1, maximum=10_000_000)
    input_tokens: int | None = setting(None, "Each prompt's own tokens.", minimum=1, maximum=10_000_000)
    prefix_tokens: int | None = setting(None, "Tokens that all prompts start with.", minimum=0, maximum=10_000_000)
    output_tokens: int | None = setting(None, "Tokens in each answer.", minimum=1)
    max_token_id: int = setting(30_000, "Prompts are random ids below this.", minimum=2)
    runs: int = setting(1, "Repeat everything this often, and show the medians.", minimum=1, maximum=1000)
    json: str | None = setting(None, "Also write every run's figures to this file.")
