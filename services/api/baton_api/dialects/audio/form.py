"""Splits a multipart/form-data body. aiohttp's reader would read past admission, and spool files to disk."""

from collections.abc import Iterator
from email.message import Message
from email.parser import BytesHeaderParser

from baton_api.validation import shorten
from baton_shared.errors import RequestError

MAX_FIELDS = 64
MAX_HEADER_BYTES = 8192
MAX_TEXT_BYTES = 65_536


def parse_form(content_type: str, body: bytes) -> tuple[dict[str, str | list[str]], bytes]:
    """The text fields that are not empty, and the field `file`. A name that ends in [] makes a list."""
    fields: dict[str, str | list[str]] = {}
    lists: dict[str, list[str]] = {}
    files = []
    for name, content in _parts(content_type, body):
        if name == "file":
            files.append(content)
        elif name.endswith("[]"):
            lists.setdefault(name.removesuffix("[]"), []).append(_text(name, content))
        elif name in fields:
            raise RequestError(f"{name} is given twice.", param=name)
        elif content:
            fields[name] = _text(name, content)
    if len(files) != 1:
        raise RequestError(f"file must be given once, and the form has it {len(files)} times.", param="file")
    return fields | lists, files[0]


def _parts(content_type: str, body: bytes) -> Iterator[tuple[str, bytes]]:
    header = Message()
    header["Content-Type"] = content_type
    boundary = header.get_boundary() if content_type.isascii() else None
    if header.get_content_type() != "multipart/form-data" or not boundary:
        raise RequestError("The body must be multipart/form-data, with the recording as the field `file`.", status=415)
    _, *parts = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(), MAX_FIELDS + 1)
    if not parts or not parts.pop().startswith(b"--"):
        raise RequestError(f"The form is cut short, or has more than {MAX_FIELDS} fields.")
    for part in parts:
        end = part.find(b"\r\n\r\n", 0, MAX_HEADER_BYTES)
        name = (
            BytesHeaderParser().parsebytes(part[: max(end, 0)].lstrip()).get_param("name", None, "content-disposition")
        )
        if not isinstance(name, str):
            raise RequestError("A field of the form has no name.")
        yield shorten(name), part[end + 4 :]


def _text(name: str, content: bytes) -> str:
    try:
        if len(content) <= MAX_TEXT_BYTES:
            return content.decode()
    except UnicodeDecodeError:
        pass
    raise RequestError(f"{name} must be text in UTF-8, of at most {MAX_TEXT_BYTES} bytes.", param=name)
