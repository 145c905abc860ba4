"""Compiles chat templates in the Jinja dialect of transformers. They come with a checkpoint, so they are untrusted."""

import json
import logging
import re
from datetime import datetime
from itertools import pairwise
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from baton_shared.errors import StartupError

log = logging.getLogger(__name__)

COPIED_FROM_JSON = "If it was copied out of a JSON file with its escapes, give --chat-template that file itself."


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Takes no underscored names: Python looks some of them up on an object, behind the sandbox's back."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
ENVIRONMENT.filters["tojson"] = _to_json
ENVIRONMENT.globals.update(
    raise_exception=_raise_exception,
    strftime_now=lambda pattern: datetime.now().strftime(pattern),
    namespace=_Namespace,
    dict=lambda *args, **kwargs: dict(*args, **kwargs),  # not the class, whose methods would change any dict
)


def compile_template(source: str) -> Template:
    try:
        template = ENVIRONMENT.from_string(source)
    except TemplateSyntaxError as error:
        hint = "Pass one that works with --chat-template."
        if '\\"' in source and _is_one_line(source):
            hint = COPIED_FROM_JSON
        elif re.search(r"\.(Prompt|Messages)\b", source):
            hint = "It looks like Ollama's, which is written for Go. --chat-template takes Jinja."
        raise StartupError(f"The chat template has an error in line {error.lineno}: {error.message}. {hint}") from None
    _warn_of_stray_text(source)
    return template


def _warn_of_stray_text(source: str) -> None:
    """Such text stays in the prompt, as it does in transformers, since the model may have been trained with it."""
    tokens = list(ENVIRONMENT.lex(source))
    texts = "".join(text for _, kind, text in tokens if kind == "data")
    if _is_one_line(source) and ("\\n" in texts or '\\"' in texts):
        log.warning('The chat template puts a backslash and n, or \\", into every prompt. %s', COPIED_FROM_JSON)
    if source.lstrip().startswith("```") and source.rstrip().endswith("```"):
        log.warning("The chat template stands between Markdown's ``` lines, which go into every prompt. Remove them")
    for index, ((_, before, _), (line, kind, text)) in enumerate(pairwise(tokens), 2):
        ends_line_with_spaces = text.lstrip(" \t").startswith("\n") and not text.startswith("\n")
        ends_file_with_blank = index == len(tokens) and text.isspace()
        if (before, kind) == ("block_end", "data") and (ends_line_with_spaces or ends_file_with_blank):
            log.warning("Line %d of the chat template has stray white space, which goes into the prompt", line)
            return


def _is_one_line(source: str) -> bool:
    return "\n" not in source.strip()
