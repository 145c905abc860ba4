"""Builds a grammar in llguidance's dialect of Lark, in which a special token can only be named by its id."""

import json
import re
from collections.abc import Mapping

from baton_preprocess.answers.constraints import Grammar, lark_string

ANY_TEXT = "/(?s:.*)/"


class LarkBuilder:
    """Each method returns an expression for a rule, and gathers the definitions that the expression needs."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}  # names, by definition
        self._subgrammars: dict[str, Grammar] = {}  # by their JSON
        self._num_names = 0

    def finish(self, start: str) -> list[Grammar]:
        terminals = [f"{name}: {definition}" for definition, name in self._terminals.items()]
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._lines, *terminals])}, *self._subgrammars.values()]

    def new_name(self) -> str:
        self._num_names += 1
        return f"rule{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        name = self.new_name()
        self.define(name, body)
        return name

    def subgrammar(self, grammar: Grammar) -> str:
        named = self._subgrammars.setdefault(json.dumps(grammar), grammar | {"name": f"part{len(self._subgrammars)}"})
        return f"@{named['name']}"

    def literal(self, text: str) -> str:
        """Exactly this text."""
        pieces = filter(None, self._special_token.split(text))
        return " ".join(
            f"<[{self._special_ids[piece]}]>" if piece in self._special_ids else lark_string(piece) for piece in pieces
        )

    def between(self, before: str, terminal: str, after: str) -> str:
        """A terminal between two texts. It joins the text beside it, since llguidance's lexer never backtracks."""
        *earlier, left = self._special_token.split(before)
        right, *later = self._special_token.split(after)
        definition = f"{self.literal(left)} ({terminal}) {self.literal(right)}"
        name = self._terminals.setdefault(definition, f"TEXT{len(self._terminals)}")
        return f"{self.literal(''.join(earlier))} {name} {self.literal(''.join(later))}"

    def text_up_to(self, marker: str) -> str:
        """Any text, to the end of the first such marker."""
        if self._special_token.search(marker):
            return self.between("", ANY_TEXT, marker)
        name = self.new_name()
        self.define(f"{name}[lazy]", f"{ANY_TEXT} {lark_string(marker)}")
        return name


def either(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"
