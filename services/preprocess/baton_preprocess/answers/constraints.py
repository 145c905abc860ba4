"""Turns a schema, a regular expression, a list of choices or a grammar into one of llguidance's, or refuses it."""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec
from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Constraint

Grammar: TypeAlias = dict[str, Any]  # one entry of llguidance's "grammars"

MAX_CHARACTERS = 262_144
MAX_DEPTH = 64
# llguidance follows references by recursion, and a chain of a few thousand steps overflows its stack.
MAX_CHAIN = 1500
WHITESPACE = r" |\n[ \t]{0,20}"  # at each gap in JSON: room for indentation, and none for a loop
MAX_REASON_LENGTH = 400
# llguidance names the keywords that it lacks, but not those whose value is at fault.
KEYWORD_BY_SIGN = {
    "regex": "pattern",
    "Pointer": "$ref",
    "Resource": "$ref or $schema",
    "anyOf is empty": "enum or anyOf",
}
LITERAL_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"|(?:#|//).*|/(?:[^/\\\n]|\\.)++/')


def compile_constraint(constraint: Constraint) -> Grammar:
    text, where = constraint.text, constraint.where
    _check_size(text, where)
    if constraint.kind == "json_schema":
        return compile_schema(read_json_field(text, where), where)
    if constraint.kind == "regex":
        lark = json.loads(LLMatcher.grammar_from_regex(text))["grammars"][0]["lark_grammar"]
    elif constraint.kind == "choice":
        choices = read_json_field(text, where)
        if not (choices and isinstance(choices, list) and all(isinstance(choice, str) for choice in choices)):
            raise RequestError(f"{where} must be a list of at least one string.", param=where)
        lark = "start: CHOICE\nCHOICE: " + " | ".join(map(lark_string, choices))
    else:
        lark = _to_lark(text, where)
    grammar = {"lark_grammar": lark}
    validate([grammar], where)
    return grammar


def compile_schema(schema: Any, where: str) -> Grammar:
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise RequestError(f"{where}: a JSON schema must be an object.", param=where)
    _check_size(json.dumps(schema, ensure_ascii=False, separators=(",", ":")), where)
    depths = {reference: depth for depth, reference in sorted(_references(schema, 1))}
    if sum(depths.values()) > MAX_CHAIN:
        raise RequestError(
            f"{where}: the schema has too many different $ref targets (their depths may add up to {MAX_CHAIN}).",
            param=where,
        )
    # The client's own x-guidance could switch off the checks or the bound on white space.
    grammar = {"json_schema": schema | {"x-guidance": {"whitespace_pattern": WHITESPACE}}}
    validate([grammar], where)
    return grammar


def validate(grammars: list[Grammar], where: str, tokenizer: LLTokenizer | None = None) -> str:
    """The text that the engine takes. The first grammar is the main one, and refers to the others by name."""
    text = json.dumps({"grammars": grammars}, ensure_ascii=False)
    failed, reasons = LLMatcher.validate_grammar_with_warnings(text, tokenizer)
    if not failed:
        return text
    reason = " ".join(reasons[0].split())[:MAX_REASON_LENGTH].split(". Enable '")[0]
    keyword = next((keyword for sign, keyword in KEYWORD_BY_SIGN.items() if sign in reason), None)
    if keyword and "json_schema" in grammars[0]:
        reason = f"{keyword}: {reason}"
    raise RequestError(f"{where} cannot be enforced. {reason}", param=where)


def read_json_field(text: str, where: str) -> Any:
    try:
        value = msgspec.json.decode(text)
        too_deep = _depth(value) > MAX_DEPTH
    except RecursionError:
        too_deep = True
    except msgspec.MsgspecError as error:
        raise RequestError(f"{where} is not JSON: {error}.", param=where) from None
    if too_deep:
        raise RequestError(f"{where} is nested more than {MAX_DEPTH} deep.", param=where)
    return value


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _to_lark(text: str, where: str) -> str:
    try:
        lark = any_to_lark(text)
    except Exception as error:  # the converter raises plain Exception
        reason = str(error)[:MAX_REASON_LENGTH]
        raise RequestError(f"{where} is neither Lark with a start rule, nor GBNF: {reason}", param=where) from None
    structure = LITERAL_OR_COMMENT.sub("", lark)
    if sum(map(structure.count, ":([{")) > MAX_CHAIN:
        raise RequestError(f"{where} may have at most {MAX_CHAIN} rules and groups.", param=where)
    return lark


def _check_size(text: str, where: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"{where} may have at most {MAX_CHARACTERS} characters.", param=where)


def _children(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, _children(value)), default=0)


def _references(value: Any, depth: int) -> Iterator[tuple[int, str]]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield depth, value["$ref"]
    for child in _children(value):
        yield from _references(child, depth + 1)
