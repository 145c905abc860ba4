"""Says what a file seems to be, when no decoder knows it."""


def describe_unknown(content: bytes) -> str:
    if not content:
        return "the file is empty."
    if content[:256].lstrip().startswith(b"<"):
        return "the file is a web page or other markup, so the URL may not be that of the media itself."
    return "the file's format is not known."
