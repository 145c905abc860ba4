"""Writes the grammar of a whole answer: perhaps reasoning, then content or tool calls."""

from string import Template

from baton_preprocess.answers.argument_grammar import arguments_grammar
from baton_preprocess.answers.tools import is_enforced, tool_schema
from baton_preprocess.grammars.constraints import add_constraint
from baton_preprocess.grammars.lark import ANY_TEXT, LarkBuilder, either
from baton_preprocess.grammars.schema import Schema
from baton_shared.errors import RequestError
from baton_shared.markup_formats import MARKER, ToolFormat
from baton_shared.messages.detok import Markup
from baton_shared.messages.preprocess import Chat, Constraint

MAX_TOOL_CHARACTERS = 1_000_000
LINE_BREAKS = r"/\n{1,2}/?"  # GLM and DeepSeek V4 were trained to begin with them


class AnswerGrammar:
    """Gathers the forms that an answer may take after its reasoning."""

    def __init__(self, markup: Markup, lark: LarkBuilder) -> None:
        self._markup = markup
        self._lark = lark
        self._content_opening = self._lark.literal(markup.reasoning.content_opening if markup.reasoning else "")
        # Where content may come instead, a line break would leave the model no way to it.
        self._before_markup = LINE_BREAKS if markup.must_call and not self._content_opening else ""
        self._forms: list[str] = []

    def allow_content(self, constraint: Constraint) -> None:
        """Even where the answer has to be a call, a bad constraint is refused."""
        content = add_constraint(self._lark, constraint)
        if not self._markup.must_call:
            self._forms.append(f"{self._content_opening} {content}")

    def allow_calls(self, chat: Chat, after_text: bool) -> None:
        """With `after_text`, the model is free until it starts a call, and need not start one."""
        lark, tool_format = self._lark, self._markup.tool_format
        assert tool_format is not None
        # A call's first marker is split off, so that free text can run up to it.
        marker = _first_marker(tool_format.call)
        call = lark.rule(self._call(chat, tool_format, tool_format.before_arguments.removeprefix(marker)))
        more = f"({lark.literal(tool_format.separator + marker)} {call})*" if self._markup.parallel_calls else ""
        calls = f"{call} {more} {lark.literal(tool_format.closing)}"
        if tool_format.separator == "\n" and not tool_format.closing:
            calls += r'"\n"?'  # Nemotron and Laguna end each call with it, so it must not commit them to another.
        start = tool_format.opening + marker
        if after_text and not self._content_opening and (trigger := _first_marker(start)):
            self._forms += [ANY_TEXT, f"{lark.text_up_to(trigger)} {lark.literal(start.removeprefix(trigger))} {calls}"]
            return
        optional = f"({lark.literal(tool_format.optional_marker)})?" if tool_format.optional_marker else ""
        self._forms.append(f"{self._before_markup} {optional} {lark.literal(start)} {calls}")
        if after_text:  # A header tells content from a call or, in Llama's format, the first character does.
            self._forms.append(
                f"{self._content_opening} {ANY_TEXT}" if self._content_opening else r"/\s*[^{\s](?s:.*)/"
            )

    def finish(self, end_token_ids: list[int], where: str) -> str:
        """The model's own end tokens may always follow a whole answer. These others may too."""
        lark, reasoning = self._lark, self._markup.reasoning
        thought = ""
        if reasoning:
            gap = lark.literal(reasoning.next_message) or r"/\n{0,2}/"
            thought = f"{lark.text_up_to(reasoning.closing)} {gap}"
            if not self._markup.in_reasoning:
                thought = f"({self._before_markup} {lark.literal(reasoning.opening)} {thought})?"
        end = f"<[{','.join(map(str, end_token_ids))}]>?" if end_token_ids else ""
        return lark.finish(f"{thought} {either(self._forms)} {end}", where)

    def _call(self, chat: Chat, tool_format: ToolFormat, head: str) -> str:
        offered = [(index, tool) for index, tool in enumerate(chat.tools) if chat.named_tool in (None, tool.name)]
        if sum(len(tool.parameters or "") for _, tool in offered if is_enforced(tool, chat)) > MAX_TOOL_CHARACTERS:
            raise RequestError(
                f"The schemas of enforced tools may have at most {MAX_TOOL_CHARACTERS} characters in all.",
                param="tools",
            )
        lark, calls = self._lark, []
        for index, tool in offered:
            where = f"tools[{index}]"
            before, has_index, after = Template(head).safe_substitute(name=tool.name).partition("$index")
            named = lark.between(before, "/[0-9]{1,4}/", after) if has_index else lark.literal(before)
            schema = tool_schema(tool, where) if is_enforced(tool, chat) else Schema({"type": "object"}, where)
            calls.append(f"{named} {arguments_grammar(lark, tool_format.arguments, schema)}")
        return f"{either(calls)} {lark.literal(tool_format.after_arguments)}"


def _first_marker(text: str) -> str:
    """The marker that the text starts with, if it starts with one."""
    marker = MARKER.match(text)
    return marker[0] if marker else ""
