"""Finds the chat templates of a model or an adapter, and reads the one that --chat-template gives."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from baton_shared.errors import StartupError
from baton_shared.messages.preprocess import ChatTemplates
from baton_shared.model.text import read_json, read_text

log = logging.getLogger(__name__)

TEMPLATE_FILES = ["chat_template.*", "additional_chat_templates/*.jinja", "tokenizer_config.json"]


def find_templates(folder: Path) -> ChatTemplates | None:
    """None for a base model."""
    file = folder / "chat_template.jinja"
    if source := read_text(file):
        tool_use = read_text(folder / "additional_chat_templates/tool_use.jinja")
        return _from_json_text(source, str(file)) or ChatTemplates(source, tool_use or None)
    for file in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        if templates := _from_json((read_json(file) or {}).get("chat_template"), str(file)):
            return templates
    return None


def find_adapter_templates(folder: Path) -> ChatTemplates | None:
    """With the end token that training saved beside them, since templates write it by name."""
    templates = find_templates(folder)
    token = (read_json(folder / "tokenizer_config.json") or {}).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    return replace(templates, eos_token=text) if templates and isinstance(text, str) else templates


def read_template_setting(given: str) -> ChatTemplates:
    """`given` is a template, a file that holds one, or a JSON file such as chat_template.json."""
    path = os.path.expanduser(given)  # noqa: PTH111 (Path raises for a template that is too long to be a file name)
    text = (read_text(Path(path)) or "") if os.path.isfile(path) else given  # noqa: PTH113
    if text != given and not text.strip():
        raise StartupError(f"--chat-template is {given!r}, which is an empty file.")
    templates = _from_json_text(text, "--chat-template") or ChatTemplates(text)
    if "{{" not in templates.default and "{%" not in templates.default:
        raise StartupError(f"--chat-template is {given!r}, which is neither a Jinja template nor a file of one.")
    return templates


def is_mistral_format(templates: ChatTemplates) -> bool:
    """Whether the template writes the turns that mistral-common's own encoding does."""
    return "[INST]" in templates.default


def _from_json_text(text: str, where: str) -> ChatTemplates | None:
    """None unless the text is a JSON file, or a string or a line that was copied out of one."""
    text = text.strip().removesuffix(",")
    names_key = '"chat_template":' in text
    try:
        stored = json.loads(f"{{{text}}}" if names_key and text.startswith('"') else text)
    except (ValueError, RecursionError) as error:
        if names_key:
            raise StartupError(f"{where} looks like JSON with a chat_template, but is not valid: {error}.") from None
        return None
    if isinstance(stored, str):
        log.warning("%s is in quotes, as if copied out of JSON, so it is read as a JSON string", where)
    if not (templates := _from_json(stored.get("chat_template") if isinstance(stored, dict) else stored, where)):
        raise StartupError(f"{where} is JSON, and holds no chat_template.")
    return templates


def _from_json(stored: Any, where: str) -> ChatTemplates | None:
    """From the value of a `chat_template` key: one template, or several by name."""
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    by_name = stored if isinstance(stored, dict) else {"default": stored}
    default, tool_use = by_name.get("default"), by_name.get("tool_use")
    if not all(isinstance(source, str | None) for source in (default, tool_use)):
        raise StartupError(f"{where}: chat_template must be a text, or a list of objects with a name and a template.")
    return ChatTemplates(default, tool_use) if default else None
