"""Spells a client's schema, choices or tool arguments as the JSON text that preprocess takes."""

import msgspec


def json_text(value: object) -> str:
    """Clients send these as JSON values or as text, so a string is taken to be spelt already."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
