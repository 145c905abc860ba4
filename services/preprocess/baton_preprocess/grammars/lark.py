"""Builds a grammar in llguidance's dialect of Lark, in which a special token can only be named by its id."""

import json
import math
import re
from collections.abc import Mapping

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from baton_preprocess.grammars.checks import MAX_CHAIN, MAX_REASON_LENGTH, Grammar, GrammarChecker
from baton_shared.errors import RequestError

ANY_TEXT = "/(?s:.*)/"
LITERAL_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"|(?:#|//).*|/(?:[^/\\\n]|\\.)++/')
MAX_TRACKED = 63  # members of an object or a set: a rule's parameter has a bit for each one that has been written


class LarkBuilder:
    """Each method returns an expression for a rule, and gathers the definitions that the expression needs."""

    def __init__(self, special_ids: Mapping[str, int], checker: GrammarChecker) -> None:
        self._special_ids = special_ids
        self._checker = checker
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}  # names, by definition
        self._subgrammars: dict[str, Grammar] = {}  # by their JSON
        self._num_names = 0

    def finish(self, start: str, where: str) -> str:
        """The text that the engine takes."""
        terminals = [f"{name}: {definition}" for definition, name in self._terminals.items()]
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._lines, *terminals])}
        return self._checker.validate([main, *self._subgrammars.values()], where)

    def new_name(self) -> str:
        self._num_names += 1
        return f"rule{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        name = self.new_name()
        self.define(name, body)
        return name

    def terminal(self, definition: str) -> str:
        return self._terminals.setdefault(definition, f"TEXT{len(self._terminals)}")

    def subgrammar(self, grammar: Grammar, where: str, names_tokens: bool = False) -> str:
        key = json.dumps(grammar)
        if key not in self._subgrammars:
            self._checker.check_part(grammar, where, names_tokens)
            self._subgrammars[key] = grammar | {"name": f"part{len(self._subgrammars)}"}
        return f"@{self._subgrammars[key]['name']}"

    def regex(self, pattern: str, where: str) -> str:
        lark = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"][0]["lark_grammar"]
        return self.subgrammar({"lark_grammar": lark}, where)

    def client_grammar(self, text: str, where: str) -> str:
        """From Lark or GBNF."""
        try:
            lark = any_to_lark(text)
        except Exception as error:  # the converter raises plain Exception
            reason = str(error)[:MAX_REASON_LENGTH]
            raise RequestError(f"{where} is neither Lark with a start rule, nor GBNF: {reason}", param=where) from None
        structure = LITERAL_OR_COMMENT.sub("", lark)
        if sum(map(structure.count, ":([{")) > MAX_CHAIN:
            raise RequestError(f"{where} may have at most {MAX_CHAIN} rules and groups.", param=where)
        return self.subgrammar({"lark_grammar": lark}, where, names_tokens=True)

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
        name = self.terminal(f"{self.literal(left)} ({terminal}) {self.literal(right)}")
        return f"{self.literal(''.join(earlier))} {name} {self.literal(''.join(later))}"

    def text_up_to(self, marker: str) -> str:
        """Any text, to the end of the first such marker."""
        if self._special_token.search(marker):
            return self.between("", ANY_TEXT, marker)
        name = self.new_name()
        self.define(f"{name}[lazy]", f"{ANY_TEXT} {lark_string(marker)}")
        return name

    def each_once(
        self,
        required: list[str],
        optional: list[str],
        separator: str,
        *,
        in_order: bool,
        count: tuple[int, float] = (0, math.inf),
        other: str = "",
    ) -> str:
        """One or more of at most `MAX_TRACKED` members. `in_order` holds the required ones to their order.

        `other` may stand anywhere among them, any number of times, and does not count.
        """
        members, least, most = [*required, *optional], *count
        others = f"({separator} {other})*" if other else ""
        # Both rules have a parameter, in which bit n is set once member n has been written.
        member, rest = self.new_name(), self.new_name()
        choices = []
        for bit, expression in enumerate(members):
            condition = f"bit_clear({bit})"
            if in_order and 0 < bit < len(required):
                condition = f"and({condition}, bit_set({bit - 1}))"
            elif bit >= len(required) and most < len(members):
                condition = f"and({condition}, bit_count_lt([{len(required)}:64], {int(most) - len(required)}))"
            choices.append(f"{expression} {others} {rest}::set_bit({bit}) %if {condition}")
        self.define(f"{member}::_", "\n    | ".join(choices))
        done = f"bit_count_ge(_, {least})"
        if required:
            done = f"and({done}, is_ones([0:{len(required)}]))"
        more = f"bit_count_lt(_, {int(min(most, len(members)))})"
        self.define(f"{rest}::_", f'"" %if {done} | {separator} {member}::_ %if {more}')
        return self.rule(f"{member}::0x0 | {other} {others} {rest}::0x0" if other else f"{member}::0x0")


def either(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"


def repeat_count(least: int, most: float) -> str:
    """For Lark or a regular expression."""
    return f"{{{least},}}" if most == math.inf else f"{{{least},{int(most)}}}"


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
