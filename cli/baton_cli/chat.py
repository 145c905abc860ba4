"""`baton chat`: a conversation with a running server, in the terminal."""

import asyncio
import base64
import io
import mimetypes
import secrets
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from rich.console import Console

from baton_cli.client import base_url, first_model, http_error, open_session, printable, read_events
from baton_shared.errors import RequestError
from baton_shared.settings.client import DEFAULT_URL, ChatSettings, ClientSettings
from baton_shared.settings.declare import read

HELP = "/attach FILE adds a picture or a recording, /clear starts again, /exit leaves. Ctrl-C stops an answer."
RECONNECT_SECONDS = 60.0
RETRY_SECONDS = 0.5


class ConnectionLost(Exception):
    """The answer was cut off by the API's death or shutdown."""


def run() -> None:
    settings = read(ChatSettings)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal that is not UTF-8 cannot show every answer.
    chat = Conversation(read(ClientSettings), settings)
    is_interactive = sys.stdin.isatty() and not settings.quick
    if is_interactive:
        chat.note(f"{chat.model}\n{HELP}")
    for line in [settings.quick] if settings.quick else _typed_lines(is_interactive):
        command, _, argument = line.partition(" ")
        if command in ("/exit", "/quit", "/bye"):
            return
        try:
            if command in ("/help", "/?"):
                chat.note(HELP)
            elif command == "/clear":
                chat.clear()
            elif command == "/attach":
                chat.attach(argument)
            else:
                asyncio.run(chat.ask(line))
        except RequestError as error:
            chat.note(error.message, "red")
            if not is_interactive:
                sys.exit(1)
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            chat.note("Stopped.")


def _typed_lines(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        with suppress(ImportError):
            import_module("readline")  # gives `input` its editing keys and history
    with suppress(EOFError):
        while True:
            if line := input("\n> " if is_interactive else "").strip():
                yield line


class Conversation:
    """Answers go to standard output and all else to standard error, so that a pipe gets the answers alone."""

    def __init__(self, client: ClientSettings, settings: ChatSettings) -> None:
        self._url = base_url(client.url or DEFAULT_URL)
        self._keys = client.api_key
        self._settings = settings
        self._notes = Console(stderr=True)
        served = asyncio.run(self._first_model())  # A wrong address or key shows before anything is typed.
        self.model = settings.model_name or served
        self.clear()

    def clear(self) -> None:
        system = self._settings.system_prompt
        self._messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        self._attached: list[dict[str, Any]] = []

    def attach(self, typed: str) -> None:
        path = Path(typed.strip().strip("'\"").replace("\\ ", " ")).expanduser()  # as a terminal pastes a dropped file
        media_type = mimetypes.guess_type(path)[0] or ""
        if not media_type.startswith(("image/", "audio/", "video/")):
            raise RequestError("/attach takes a picture or a recording, such as photo.jpg or speech.wav.")
        try:
            url = f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"
        except OSError as error:
            raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
        kind = "image_url" if media_type.startswith("image/") else "audio_url"
        self._attached.append({"type": kind, kind: {"url": url}})
        self.note(f"{path.name} goes with your next message.")

    def note(self, text: str, style: str = "dim", end: str = "\n") -> None:
        self._notes.out(printable(text), style=style, end=end, highlight=False)

    async def ask(self, text: str) -> None:
        """A stopped answer is kept as far as it came. A question that got none is forgotten."""
        attached, self._attached = self._attached, []
        question = {"role": "user", "content": [*attached, {"type": "text", "text": text}] if attached else text}
        answer, times, finish_reason, has_reasoned = "", [time.monotonic()], None, False
        try:
            async for choice in self._stream([*self._messages, question]):
                if choice is None:
                    print(flush=True)
                    self.note("The server was restarted and now answers differently, so here is the answer again.")
                    answer, times, has_reasoned = "", times[:1], False
                    continue
                delta = choice["delta"]
                finish_reason = choice["finish_reason"]
                if "role" not in delta:  # Each of the others is one token.
                    times.append(time.monotonic())
                if reasoning := delta.get("reasoning"):
                    self.note(reasoning, end="")
                    has_reasoned = True
                if content := delta.get("content"):
                    if has_reasoned and not answer:
                        self.note("\n")  # The server drops the white space between the two.
                    answer += content
                    print(printable(content), end="", flush=True)
        finally:
            if answer:
                print(flush=True)
                self._messages += [question, {"role": "assistant", "content": answer}]
        if self._notes.is_terminal and len(times) > 2:
            self.note(_speed(times) + (" · reached the token limit" if finish_reason == "length" else ""))

    async def _first_model(self) -> str:
        async with open_session(self._keys) as http:
            return await first_model(http, self._url)

    async def _stream(self, messages: list[dict[str, Any]]) -> AsyncIterator[dict[str, Any] | None]:
        """If the API dies, the request is sent again with the same seed, and what has been shown is passed over.

        An answer that comes out differently, as it may on a GPU, starts again after a None.
        """
        sampling = {name: getattr(self._settings, name) for name in ("temperature", "top_p", "max_tokens")}
        seed = secrets.randbits(63) if self._settings.seed in (None, -1) else self._settings.seed
        body = {"model": self.model, "messages": messages, "stream": True, "seed": seed} | sampling
        shown: list[dict[str, Any]] = []
        lost_at = None
        while True:
            received = []
            with suppress(ConnectionLost):
                async for choice in self._stream_once(body, is_first=lost_at is None and not shown):
                    received.append(choice)
                    if len(received) > len(shown):
                        shown.append(choice)
                        lost_at = None
                        yield choice
                    elif choice != shown[len(received) - 1]:
                        shown = list(received)
                        for each in (None, *received):
                            yield each
                return
            if lost_at is None:
                lost_at = time.monotonic()
            elif time.monotonic() - lost_at > RECONNECT_SECONDS:
                raise RequestError(f"The connection to {self._url} was lost. Is the server running?")
            await asyncio.sleep(RETRY_SECONDS)

    async def _stream_once(self, body: dict[str, Any], is_first: bool) -> AsyncIterator[dict[str, Any]]:
        """At the first try, a server that is not there or refuses is an error, and not a reason to wait."""
        is_finished = False
        try:
            async with (
                open_session(self._keys) as http,
                http.post(f"{self._url}/v1/chat/completions", json=body) as reply,
            ):
                if reply.status != 200:
                    raise RequestError(await http_error(reply)) if is_first or reply.status < 502 else ConnectionLost
                async for chunk in read_events(reply):
                    if error := chunk.get("error"):
                        raise ConnectionLost if error.get("code") == "shutting_down" else RequestError(error["message"])
                    for choice in chunk.get("choices", ()):
                        is_finished = bool(choice.get("finish_reason"))
                        yield choice
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            if is_first and isinstance(error, aiohttp.ClientConnectorError):
                raise RequestError(f"{self._url} cannot be reached. Is the server running?") from None
        if not is_finished:
            raise ConnectionLost


def _speed(times: list[float]) -> str:
    sent, first, *later = times
    rate = len(later) / max(later[-1] - first, 1e-6)
    return f"{len(later) + 1} tokens · {rate:.1f} tokens/s · first in {1000 * (first - sent):.0f} ms"
