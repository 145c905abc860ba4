"""Reads a batch file, however it was saved, as a stream of requests with ids that are the same on every run."""

import hashlib
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import msgspec

from baton_shared.errors import StartupError
from baton_shared.model.text import open_text

ID_PREFIX = "batch_req_"
ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v1/score", "/v1/classify", "/embed", "/predict"),
)
# A line's id, which outputs store, is a digest of the line without these. Joined files have a BOM in the middle.
PADDING = " \t\n\u00a0\ufeff\u200b\x00\x1a"
HEAD_LENGTH = 4096

# Other formats, recognised by the start of the file. Reading on would only give an error for every line.
OTHER_FORMATS = {
    r"\x1f.\x08|PK\x03\x04": "is compressed. Unpack it first",
    r"\s*\[\s*\{": "is a JSON array, and a batch file has one request a line. Convert it with `jq -c '.[]'`",
    r'\s*\{\s*\n\s*"': "spreads each request over several lines, where it must have one. Convert it with `jq -c .`",
}


@dataclass(frozen=True)
class Request:
    id: str  # a digest of the line and a count of equal lines, so that it survives a reordering of the file
    line: int
    custom_id: Any
    route: str = ""
    body: bytes = b""
    model_name: str = ""  # as its body gives it
    problem: str | None = None  # why it cannot be sent


@contextmanager
def open_batch(path: Path) -> Iterator[IO[str]]:
    """A private copy, which can be read twice even if `path` is a pipe, and which nobody can change during the run."""
    # A byte that is not UTF-8 is kept, so that it fails only its own line.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape") as copy:
        with open_text(path, errors="surrogateescape") as file:
            head = file.read(HEAD_LENGTH)
            for start, advice in OTHER_FORMATS.items():
                if re.match(start, head):
                    raise StartupError(f"{path} {advice}.")
            try:
                copy.write(head)
                shutil.copyfileobj(file, copy)
                copy.flush()
            except OSError as error:
                raise StartupError(f"{path} cannot be copied to TMPDIR: {error.strerror}.") from None
        yield copy


def read_requests(file: IO[str]) -> Iterator[Request]:
    file.seek(0)
    seen: Counter[str] = Counter()
    for number, line in enumerate(file, 1):
        if not (text := line.strip(PADDING)):
            continue
        digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]
        seen[digest] += 1
        id, fields = f"{ID_PREFIX}{digest}_{seen[digest]}", {}
        try:
            fields = _parse(text)
            route, body = _route(fields), _encode_body(fields)
            request = Request(id, number, fields.get("custom_id"), route, body, str(_body(fields).get("model") or ""))
        except ValueError as error:
            request = Request(id, number, fields.get("custom_id"), problem=f"Line {number}: {error}.")
        yield request


def _parse(text: str) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text.encode())
    except UnicodeEncodeError:
        raise ValueError("it has bytes that are not UTF-8. Save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        if found := re.search(r":\s*(NaN|-?Infinity)\s*[,}]", text):
            raise ValueError(f"it has {found[1]}, which is not JSON. Write null for a missing value") from None
        raise ValueError(f"it is not JSON ({str(error).removeprefix('JSON is malformed: ')})") from None
    if not isinstance(fields, dict):
        raise ValueError("it must be an object with custom_id, method, url and body")
    return fields


def _route(fields: dict[str, Any]) -> str:
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise ValueError("method must be POST")
    if url := fields.get("url"):  # Azure's batches leave out the /v1, and some tools write a whole address.
        path = urlsplit(str(url).strip()).path.strip("/").removeprefix("v1/")
        route = f"/{path}" if f"/{path}" in ROUTES else f"/v1/{path}"
    else:
        route = _route_for_body(_body(fields))
    if route not in ROUTES:
        raise ValueError(f"url must be one of {', '.join(ROUTES)}")
    return route


def _route_for_body(body: dict[str, Any]) -> str:
    """Only /v1/messages has `system`. A body with `input` could be meant for embeddings, so it is not guessed at."""
    if body.get("messages") is not None:
        return "/v1/messages" if body.get("system") is not None else "/v1/chat/completions"
    return "/v1/completions" if body.get("prompt") is not None else ""


def _body(fields: dict[str, Any]) -> dict[str, Any]:
    body = fields.get("body")
    if not isinstance(body, dict):
        raise ValueError("body must be an object, with the request's fields")
    return body


def _encode_body(fields: dict[str, Any]) -> bytes:
    body = _body(fields)
    for field in ("stream", "background"):  # With either, the response would not hold the whole answer.
        if body.get(field):
            raise ValueError(f"body.{field} cannot be true in a batch")
    # pandas writes every number of a column that has gaps as a float, such as `max_tokens: 3.0`.
    whole = {name: int(value) for name, value in body.items() if isinstance(value, float) and value.is_integer()}
    return msgspec.json.encode(body | whole)
