"""Finds a model's chat templates."""

import os
from pathlib import Path

from baton_shared.errors import StartupError
from baton_shared.model.text import read_json, read_text


def find_templates(folder: Path, override: str | None) -> dict[str, str]:
    """Jinja sources by name: "default", and perhaps "tool_use". Empty for a base model."""
    if override:
        return {"default": _read_override(override)}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    templates = {name: source for name, file in files.items() if (source := read_text(folder / file))}
    if "default" in templates:
        return templates
    for file in ("chat_template.json", "tokenizer_config.json"):
        stored = (read_json(folder / file) or {}).get("chat_template")
        if isinstance(stored, list):
            stored = {entry["name"]: entry["template"] for entry in stored}
        if isinstance(stored, dict) and "default" in stored:
            return {name: stored[name] for name in files if name in stored}
        if isinstance(stored, str) and stored:
            return {"default": stored}
    return {}


def _read_override(override: str) -> str:
    is_file = os.path.isfile(override)  # noqa: PTH113 (Path raises for a template that is too long to be a file name)
    source = (read_text(Path(override)) or "") if is_file else override
    if "{{" not in source and "{%" not in source:
        raise StartupError(f"--chat-template is {override!r}, which is neither a Jinja template nor a file of one.")
    return source
