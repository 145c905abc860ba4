"""The settings of the commands that talk to a running server."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting

DEFAULT_URL = "http://127.0.0.1:8000"


@dataclass(frozen=True)
class ClientSettings:
    """A running server"""

    url: str | None = setting(None, f"The server's address; by default {DEFAULT_URL}, or for a batch, one of its own.")
    api_key: tuple[str, ...] = setting((), "The key that the server asks for.", secret=True)


@dataclass(frozen=True)
class ChatSettings:
    """Chat"""

    model_name: str | None = setting(
        None, "The model or adapter to talk to; by default, the first that is listed.", flags=("--model",)
    )
    system_prompt: str | None = setting(None, "The system message.")
    quick: str | None = setting(None, "Send this one message, print the answer and leave.", flags=("-q",))
    temperature: float | None = setting(
        None, "The sampling temperature, where 0 is greedy; by default, the model's own.", minimum=0, maximum=1000
    )
    top_p: float | None = setting(
        None, "Sample only from the likeliest tokens that together have this probability.", minimum=0, maximum=1
    )
    max_tokens: int | None = setting(
        None, "The most tokens in an answer; by default, what the context holds.", minimum=1
    )
    seed: int | None = setting(None, "The sampling seed, which makes the answers the same each time.")


@dataclass(frozen=True)
class StatusSettings:
    """Status"""

    json: bool = setting(False, "Print all of /status as JSON, and no table.")


@dataclass(frozen=True)
class BatchSettings:
    """Batch"""

    input_file: str | None = setting(
        None, "The requests, one a line, in OpenAI's batch format; - is standard input.", flags=("-i",)
    )
    output_file: str | None = setting(
        None,
        "The file for the results; - is standard output. If it exists, the batch goes on from there.",
        flags=("-o",),
    )
    concurrency: int = setting(200, "How many requests are in flight at once.", minimum=1, maximum=100_000)
    retry_failed: bool = setting(False, "Send the lines that failed in an earlier run again.")
    retry_timeout: float = setting(
        300.0, "Seconds that the server may be down or frozen before the batch stops.", minimum=0
    )


@dataclass(frozen=True)
class BenchSettings:
    """Load"""

    urls: tuple[str, ...] = setting(
        (DEFAULT_URL,), "The servers to measure, one after another. Ratios are to the last one."
    )
    api_key: tuple[str, ...] = setting((), "The key that the servers ask for.", secret=True)
    workloads: tuple[str, ...] = setting(
        (), "The workloads to run: any of solo, chat, long and prefix; by default all four."
    )
    short: bool = setting(False, "Run shorter forms of them, which suit a model of a billion parameters on a CPU.")
    clients: int | None = setting(None, "How many requests are in flight at once.", minimum=1, maximum=100_000)
    request_rate: float | None = setting(None, "Requests a second, arriving at random times.", minimum=0.001)
    requests: int | None = setting(None, "How many requests to send.", minimum=1, maximum=10_000_000)
    input_tokens: int | None = setting(
        None, "Tokens in each prompt, after the prefix that all share.", minimum=1, maximum=10_000_000
    )
    prefix_tokens: int | None = setting(None, "Tokens that all prompts start with.", minimum=0, maximum=10_000_000)
    output_tokens: int | None = setting(None, "Tokens in each answer.", minimum=1)
    max_token_id: int = setting(30_000, "Prompts are made of random token ids below this one.", minimum=2)
    runs: int = setting(1, "Repeat everything this often, and show the medians.", minimum=1, maximum=1000)
    json: str | None = setting(None, "Also write every run's figures to this file.")


@dataclass(frozen=True)
class ListSettings:
    """The models on disk"""

    download_dir: str | None = setting(None, "Where downloads are kept; by default, the Hugging Face cache.")
