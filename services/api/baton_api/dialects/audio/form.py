"""Splits a multipart/form-data body. aiohttp's reader would read past admission, and spool files to disk."""

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from baton_api.validation import shorten
from baton_shared.errors import RequestError

MAX_FIELDS = 64
MAX_TEXT_BYTES = 65_536


def parse_form(content_type: str, body: bytes) -> tuple[dict[str, str | list[str]], bytes]:
    """The text fields that are not empty, and the field `file`. A name that ends in [] makes a list."""
    fields: dict[str, str | list[str]] = {}
    lists: dict[str, list[str]] = {}
    files = []
    for name, content in _split(content_type, body):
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


def _split(content_type: str, body: bytes) -> list[tuple[str, bytes]]:
    kind, options = parse_options_header(content_type.encode(errors="replace"))
    if kind.lower() != b"multipart/form-data" or not (boundary := options.get(b"boundary")):
        raise RequestError("The body must be multipart/form-data, with the recording as the field `file`.", status=415)
    # Counting first bounds the parser's work, which is slow for each boundary.
    if body.count(b"\n--" + boundary) > MAX_FIELDS or b"\n--" + boundary + b"--" not in body:
        raise RequestError(f"The form is cut short, or has more than {MAX_FIELDS} fields.")
    parts: list[Field | File] = []
    config = {"MAX_MEMORY_FILE_SIZE": len(body)}
    try:
        FormParser("multipart/form-data", parts.append, parts.append, boundary=boundary, config=config).write(body)
    except FormParserError as error:
        raise RequestError(f"The form cannot be read: {shorten(str(error))}.") from None
    return [(shorten((part.field_name or b"").decode(errors="replace")), _content(part)) for part in parts]


def _content(part: Field | File) -> bytes:
    if isinstance(part, Field):
        return part.value or b""
    part.file_object.seek(0)
    return part.file_object.read()


def _text(name: str, content: bytes) -> str:
    try:
        if len(content) <= MAX_TEXT_BYTES:
            return content.decode()
    except UnicodeDecodeError:
        pass
    raise RequestError(f"{name} must be text in UTF-8, of at most {MAX_TEXT_BYTES} bytes.", param=name)
