"""Reads the URLs that need no network: data: and file:."""

import base64
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from baton_shared.errors import RequestError, StartupError
from baton_shared.settings.media import MediaSettings

SCHEME = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+.-]{0,31}):")
FILE_URL = re.compile(r"\s*file:(?://(?:localhost)?)?(/(?!/).{0,4096})", re.IGNORECASE)
BASE64 = re.compile(rb"[\w+/=\s-]*")
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
MAX_ESCAPES = 3_000_000  # undoing each takes a Python object


def scheme_of(url: str) -> str:
    match = SCHEME.match(url)
    return match[1].lower() if match else ""


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"the file is larger than {limit} bytes (--max-media-bytes).", status=413)


class LocalReader:
    def __init__(self, settings: MediaSettings) -> None:
        self._limit = settings.max_media_bytes
        given = settings.allowed_local_media_path
        self._root = Path(given).expanduser().resolve() if given else None
        if self._root and not self._root.is_dir():
            raise StartupError(f"--allowed-local-media-path is {given}, which is not a folder.")

    def read(self, url: str) -> bytes:
        """Blocks. Bare base64 is taken too."""
        match scheme_of(url):
            case "file":
                content = self._file(url)
            case "data":
                content = _data(url)
            case _:
                content = _base64(url.encode(), "this is not an http, https, data: or file: URL, nor base64.")
        check_size(len(content), self._limit)
        return content

    def _file(self, url: str) -> bytes:
        if self._root is None:
            raise RequestError("file: URLs need --allowed-local-media-path on the server.", code="media_refused")
        path = None
        if match := FILE_URL.fullmatch(url):
            with suppress(ValueError):
                path = Path(os.path.realpath(unquote(match[1])))
        # The answer is the same whether or not such a file exists.
        if path is None or not path.is_relative_to(self._root):
            raise RequestError("the file is not within --allowed-local-media-path.", code="media_refused")
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would block for ever.
                raise RequestError("the path is not that of a regular file.")
            with path.open("rb") as file:
                return file.read(self._limit + 1)
        except OSError as error:
            raise RequestError(f"the file cannot be read: {error.strerror}.") from None


def _data(url: str) -> bytes:
    """The media type is not read: the bytes say what they are."""
    label, comma, payload = url.encode().partition(b",")
    if not comma:
        raise RequestError("the data: URL has no comma. It should be data:TYPE;base64,DATA.")
    if payload.count(b"%") > MAX_ESCAPES:
        raise RequestError(f"the data: URL has more than {MAX_ESCAPES} percent escapes. Send plain base64.")
    payload = unquote_to_bytes(payload)
    # Clients often leave ";base64" out. No file of a format that is read here is valid base64 itself.
    if b"base64" in label.lower() or BASE64.fullmatch(payload):
        return _base64(payload, "the data is not valid base64.")
    return payload


def _base64(text: bytes, refusal: str) -> bytes:
    """In either alphabet, with or without line breaks and padding."""
    text = text.translate(FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise RequestError(refusal) from None
