"""What `LLM` and `AsyncLLM` share: a private server's start and end, and its tokenizer."""

import os
from typing import Any, Self

GENERATE_PATH = "/baton/generate"


class ModelHandle:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Start a private server, and wait until it is ready.

        Each option is a flag of `baton serve`, such as `max_model_len=4096`. `seed` makes a whole run repeatable, and
        `enable_lora` allows adapters. Raises `ValueError` if the model or an option is refused.
        """
        from baton.client import Client  # Its imports would make `import baton` slow.

        self._client = Client(os.fspath(model), options)
        self._tokenizer: Any = None

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        if self._tokenizer is None:
            self._tokenizer = self._client.load_tokenizer()
        return self._tokenizer

    def shutdown(self) -> None:
        """End the server's processes. That also happens when this object is collected, or when the program ends."""
        self._client.server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
