"""Adds a request's constraint to a grammar: a schema, a regular expression, choices, a grammar or a structural tag."""

from baton_preprocess.grammars.checks import check_size, read_json_field
from baton_preprocess.grammars.json_grammar import json_value
from baton_preprocess.grammars.lark import LarkBuilder, lark_string
from baton_preprocess.grammars.structural_tag import structural_tag
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Constraint


def add_constraint(lark: LarkBuilder, constraint: Constraint) -> str:
    """The expression for the content."""
    text, where = constraint.text, constraint.where
    check_size(text, where)
    if constraint.kind == "regex":
        return lark.regex(text, where)
    if constraint.kind == "grammar":
        return lark.client_grammar(text, where)
    given = read_json_field(text, where)
    if constraint.kind == "json_schema":
        return json_value(lark, given, where, constraint.any_whitespace)
    if constraint.kind == "structural_tag":
        return structural_tag(lark, given, where, constraint.any_whitespace)
    if not (given and isinstance(given, list) and all(isinstance(choice, str) for choice in given)):
        raise RequestError(f"{where} must be a list of at least one string.", param=where)
    return lark.terminal(" | ".join(map(lark_string, given)))
