"""The grammar of one string or number. llguidance makes it from a small schema, except where it cannot."""

import math
from collections.abc import Sequence
from typing import Any

import regex
from llguidance import regex_to_lark

from baton_preprocess.grammars.branch import Branch
from baton_preprocess.grammars.checks import MAX_CHARACTERS, Grammar
from baton_preprocess.grammars.lark import ANY_TEXT, either, lark_string, repeat_count

LARGEST_BOUND = 2**63 - 1024  # llguidance holds a bound in a float, and then in 64 bits
LOOK_AHEAD = regex.compile(r"\(\?[=!]")
# An escape, a class, a group or a character of a regular expression, and then its count.
ATOM = regex.compile(
    r"(?P<atom>\\[pPux]\{[^}]*+\}|\\u\w{4}|\\x\w\w|\\.|\[(?:\\.|[^\]\\])*+\]|\((?:(?&atom))*+\)|[^()\\\[])"
    r"(?P<count>(?:[*+?]|\{\d+,?\d*\})\??)?",
    regex.DOTALL,
)
GROUP = regex.compile(r"\((?P<kind>\?[:=!]|\?P?<\w+>|(?!\?))(?P<inside>.*)\)", regex.DOTALL)
# An escape, a count, a class, or a brace that is none of these. Rust's named and subtracted classes are kept whole.
RUST_CLASS = r"\[:\^?\w+:\]|(?:&&|--)\[[^\[\]]*+\]"
PATTERN_PART = regex.compile(
    rf"\\[pPux]\{{[^{{}}]*+\}}|\\.|\{{\d+,?\d*\}}|(?P<class>\[(?:\\.|{RUST_CLASS}|[^\]\\])*+\]?)|\{{", regex.DOTALL
)
CLASS_PART = regex.compile(rf"\\.|{RUST_CLASS}|\[", regex.DOTALL)


def scalar_grammar(branch: Branch) -> Grammar:
    if branch.values is None and any(map(LOOK_AHEAD.search, branch.patterns)):
        # zod writes a format beside its pattern for that format, so the pattern can stand for both.
        return quoted(text_terminal(branch))
    schema: dict[str, Any] = {"type": branch.type, "x-guidance": {"whitespace_flexible": False}}
    if branch.values is not None:
        schema["enum"] = branch.values
    bounds = {
        "minLength": branch.min_size or math.inf,
        "maxLength": branch.max_size,
        "minimum": branch.minimum,
        "maximum": branch.maximum,
        "exclusiveMinimum": branch.exclusive_minimum,
        "exclusiveMaximum": branch.exclusive_maximum,
    }
    schema |= {key: max(-LARGEST_BOUND, min(at, LARGEST_BOUND)) for key, at in bounds.items() if abs(at) != math.inf}
    patterns = tuple(map(_from_javascript, branch.patterns))
    repeatable = {"pattern": patterns, "format": branch.formats, "multipleOf": branch.multiples}
    if parts := [{keyword: value} for keyword, values in repeatable.items() for value in values]:
        schema["allOf"] = parts
    return {"json_schema": schema}


def _from_javascript(pattern: str) -> str:
    """A schema's pattern in Rust's syntax, which wants a backslash before a plain `{`, and before `[` in a class."""

    def translate(part: regex.Match[str]) -> str:
        if part["class"] == "[^]":
            return r"[\s\S]"
        if part["class"]:
            return "[" + CLASS_PART.sub(lambda each: r"\[" if each[0] == "[" else each[0], part["class"][1:])
        return r"\{" if part[0] == "{" else part[0]

    return PATTERN_PART.sub(translate, pattern)


def scientific_numbers(branch: Branch) -> list[str]:
    """Terminals for a range as wide as a float's own. Under any bound, llguidance writes no exponent."""
    lowest, highest = max(branch.minimum, branch.exclusive_minimum), min(branch.maximum, branch.exclusive_maximum)
    if branch.type != "number" or branch.values or branch.multiples or not lowest <= 0 <= highest:
        return []
    terminals = []
    for sign, bound in (("", highest), ("-", -lowest)):
        if LARGEST_BOUND < bound < math.inf:
            exponents = "|".join(map(str, range(int(math.log10(min(bound, 1e308))))))
            terminals.append(rf"/{sign}[1-9](\.[0-9]+)?[eE](-[0-9]{{1,2}}|\+?({exponents}))/")
    return terminals


def quoted(terminal: str) -> Grammar:
    return {"lark_grammar": f'start: STRING\nSTRING: "\\"" ({terminal}) "\\""'}


def text_terminal(branch: Branch, other_than: Sequence[str] = (), unmatched: Sequence[str] = ()) -> str:
    """The text of a string that is none of `other_than` and matches no pattern of `unmatched`.

    It holds no character that JSON would escape. Raises ValueError for a pattern that cannot be translated.
    """
    conditions = [rf'/[^"\\\x00-\x1f]{repeat_count(branch.min_size, branch.max_size)}/']
    conditions += map(_anywhere, branch.patterns)
    conditions += [f"~{_anywhere(pattern)}" for pattern in unmatched]
    if other_than:
        conditions.append(f"~{either(list(map(lark_string, other_than)))}")
    return " & ".join(conditions)


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match anywhere in the text, unless it has anchors."""
    options = _alternatives(_from_javascript(pattern))
    alternatives = [(atoms[:1] == [("^", "")], _sequence(atoms, ANY_TEXT)) for atoms in options]
    return either([terminal if is_anchored else f"{ANY_TEXT} {terminal}" for is_anchored, terminal in alternatives])


def _alternatives(pattern: str) -> list[list[tuple[str, str]]]:
    """Each is a list of atoms with their counts."""
    alternatives: list[list[tuple[str, str]]] = [[]]
    position = 0
    while position < len(pattern):
        if not (match := ATOM.match(pattern, position)):
            raise ValueError(f"it has a bracket that is not closed, at {position}")
        position, count = match.end(), match["count"] or ""
        if match[0] == "|":
            alternatives.append([])
        else:
            alternatives[-1].append((match[0].removesuffix(count), count))
    return alternatives


def _sequence(atoms: list[tuple[str, str]], rest: str) -> str:
    """The atoms and then `rest`. A look-ahead is a second condition on all that follows it: Lark's `&` or `& ~`."""
    plain = ""  # the atoms just before `rest` that have no anchor or look-ahead
    for atom, count in reversed(atoms):
        group = GROUP.fullmatch(atom)
        if not _has_assertion(atom):
            plain = atom + count + plain
            continue
        rest, plain = _then(plain, rest), ""
        if atom == "$":
            rest = f'("" & {rest})'
        elif group and group["kind"] in ("?=", "?!"):
            ahead = either([_sequence(each, ANY_TEXT) for each in _alternatives(group["inside"])])
            rest = f"({rest} & {'~' if group['kind'] == '?!' else ''}{ahead})"
        elif group and count in ("", "?"):
            forms = [_sequence(each, rest) for each in _alternatives(group["inside"])]
            rest = either([*forms, rest] if count else forms)
        elif group:
            raise ValueError("it has an anchor or a look-ahead in a group that repeats")
        if len(rest) > MAX_CHARACTERS:
            raise ValueError("it has too many look-aheads")
    return _then(plain, rest)


def _has_assertion(atom: str) -> bool:
    if not (group := GROUP.fullmatch(atom)):
        return atom in "^$"
    inner = (each for atoms in _alternatives(group["inside"]) for each, _ in atoms)
    return group["kind"] in ("?=", "?!") or any(map(_has_assertion, inner))


def _then(pattern: str, rest: str) -> str:
    # As in JavaScript, \d and \w are ASCII.
    return f"(/{regex_to_lark(pattern, 'dw')}/ {rest})" if pattern else rest
