"""Renders a conversation with the model's chat template, as transformers' `apply_chat_template` does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from baton_preprocess.chat.openai_shapes import call_description, tool_description
from baton_preprocess.chat.sandbox import ENVIRONMENT, compile_template
from baton_preprocess.limits import check_length
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, ChatTemplates, TextPart, Tool, ToolCall, Turn
from baton_shared.tokenizer.interface import Tokenizer

RESERVED = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}
USUAL_ROLES = {"system", "user", "assistant", "tool"}
PROBE = "a1b2c3probe"  # a text to look for in what a template renders
QUESTION = Turn("user", [TextPart("Hello")])
# Put after a message that is to be continued, to find where its text ends. The space shows whether the template trims.
END_MARK = "d4e5f6end "


@dataclass(frozen=True)
class MessageShape:
    """How a template wants its messages. The defaults suit most."""

    content_as_parts: bool = False  # some templates for vision models only ever loop over parts
    arguments_as_text: bool = False  # DeepSeek's adds a call's arguments to a string
    null_beside_calls: bool = False  # DeepSeek R1's renders calls only if the content is null
    one_text_beside_calls: bool = False  # gpt-oss's takes content or reasoning there, and refuses both
    choice_defaults_as_text: bool = False  # gpt-oss's adds the default of a tool's enum or oneOf to a string


class TemplateEncoder:
    def __init__(self, templates: ChatTemplates, tokenizer: Tokenizer) -> None:
        self.source = templates.default + (templates.tool_use or "")
        self.default_source = templates.default
        self._tokenizer = tokenizer
        self._default = compile_template(templates.default)
        self._tool_use = compile_template(templates.tool_use) if templates.tool_use else self._default
        self._named_tokens = dict(tokenizer.named_tokens)
        if templates.eos_token:
            self._named_tokens["eos_token"] = templates.eos_token
        self._reserved = RESERVED | tokenizer.named_tokens.keys() | ENVIRONMENT.globals.keys()
        self._shape = self._find_shape()
        # Coding agents put system turns in mid-conversation, which some templates refuse and some leave out.
        self._takes_late_system = self._renders([QUESTION, Turn("system", [TextPart(PROBE)])], self._shape)

    def encode(self, chat: Chat) -> list[int]:
        return self._tokenizer.encode_rendered(self.render(chat), chat.add_special_tokens)

    def render(self, chat: Chat) -> str:
        if clash := self._reserved & chat.template_kwargs.keys():
            raise RequestError(
                f"chat_template_kwargs cannot set {min(clash)!r}, which is the server's to set.",
                param="chat_template_kwargs",
            )
        self._check_roles(chat.turns)
        turns = chat.turns if self._takes_late_system else _without_late_system(chat.turns)
        if chat.continue_final_message:
            turns = [*turns[:-1], _with_end_mark(turns[-1])]
        opens_answer = chat.add_generation_prompt and not chat.continue_final_message
        variables = chat.template_kwargs | _tools(chat.tools, self._shape)
        try:
            text = self._render([_message(turn, self._shape) for turn in turns], opens_answer, variables)
        except Exception as error:  # A template raises what it likes, on a conversation that it does not expect.
            raise RequestError(f"The model's chat template refused the messages: {error}", param="messages") from None
        check_length(len(text), "messages")
        return _cut_at_end_mark(text) if chat.continue_final_message else text

    def _check_roles(self, turns: list[Turn]) -> None:
        """Many templates leave out a message whose role they do not know, without a word."""
        for role in {turn.role for turn in turns} - USUAL_ROLES:
            if not self._renders([QUESTION, Turn(role, [TextPart(PROBE)])], self._shape):
                param = f"messages[{[turn.role for turn in turns].index(role)}].role"
                raise RequestError(f"{param}: the model's chat template does not know the role {role}.", param=param)

    def _render(self, messages: list[dict[str, Any]], opens_answer: bool, more: dict[str, Any]) -> str:
        variables = {"messages": messages, "add_generation_prompt": opens_answer, "tools": None, "documents": None}
        template = self._tool_use if more.get("tools") else self._default
        return template.render(variables | self._named_tokens | more)

    def _find_shape(self) -> MessageShape:
        """Try the other shapes only where the usual one loses a text or makes the template raise."""
        shape = MessageShape()
        shape = self._first_that_renders([Turn("user", [TextPart(PROBE)])], shape, MessageShape(content_as_parts=True))
        call = ToolCall("a1b2c3d4e", "sample", f'{{"text": "{PROBE}"}}')
        as_text = replace(shape, arguments_as_text=True)
        with_null = [replace(each, null_beside_calls=True) for each in (shape, as_text)]
        shape = self._first_that_renders(
            [QUESTION, Turn("assistant", [], tool_calls=[call])], shape, as_text, *with_null
        )
        with_texts = Turn("assistant", [TextPart("Wait.")], reasoning="Hm.", tool_calls=[call])
        shape = self._first_that_renders([QUESTION, with_texts], shape, replace(shape, one_text_beside_calls=True))
        tool = Tool("sample", PROBE, '{"type": "object", "properties": {"size": {"enum": [1, 2], "default": 1}}}')
        return self._first_that_renders([QUESTION], shape, replace(shape, choice_defaults_as_text=True), tools=[tool])

    def _first_that_renders(self, turns: list[Turn], *shapes: MessageShape, tools: Sequence[Tool] = ()) -> MessageShape:
        return next((shape for shape in shapes if self._renders(turns, shape, tools)), shapes[0])

    def _renders(self, turns: list[Turn], shape: MessageShape, tools: Sequence[Tool] = ()) -> bool:
        """Whether the `PROBE` in these turns or tools gets into the prompt."""
        try:
            return PROBE in self._render([_message(turn, shape) for turn in turns], True, _tools(tools, shape))
        except Exception:
            return False


def _tools(tools: Sequence[Tool], shape: MessageShape) -> dict[str, Any]:
    return {"tools": [tool_description(tool, shape.choice_defaults_as_text) for tool in tools] or None}


def _message(turn: Turn, shape: MessageShape) -> dict[str, Any]:
    texts = [part.text for part in turn.parts if isinstance(part, TextPart)]
    content: Any = "\n".join(texts)
    reasoning = turn.reasoning
    if turn.tool_calls and shape.null_beside_calls:
        content = None
    elif turn.tool_calls and shape.one_text_beside_calls and reasoning:
        content, reasoning = "", "\n\n".join(filter(None, [reasoning, content]))
    elif shape.content_as_parts or len(texts) < len(turn.parts):
        content = [
            {"type": "text", "text": part.text} if isinstance(part, TextPart) else {"type": part.kind}
            for part in turn.parts or [TextPart("")]
        ]
    optional = {
        "name": turn.name,
        **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning),  # templates differ in the name
        "tool_calls": [call_description(call, shape.arguments_as_text) for call in turn.tool_calls] or None,
        "tool_call_id": turn.tool_call_id,
    }
    given = {key: value for key, value in optional.items() if value is not None}
    return {"role": turn.role, "content": content} | given


def _without_late_system(turns: list[Turn]) -> list[Turn]:
    """A late system turn joins the user or tool turn beside it. Moving it to the top would miss the prefix cache."""
    kept: list[Turn] = []
    after_system = False
    for turn in turns:
        is_late = turn.role == "system" and bool(kept)
        if (is_late and kept[-1].role != "assistant") or (after_system and turn.role == kept[-1].role == "user"):
            kept[-1] = msgspec.structs.replace(kept[-1], parts=kept[-1].parts + turn.parts)
        else:
            kept.append(Turn("user", turn.parts) if is_late else turn)
        after_system = is_late
    return kept


def _with_end_mark(turn: Turn) -> Turn:
    parts = list(turn.parts)
    last = parts.pop() if parts and isinstance(parts[-1], TextPart) else None
    text = last.text if isinstance(last, TextPart) else ""
    return msgspec.structs.replace(turn, parts=[*parts, TextPart(text + END_MARK)])


def _cut_at_end_mark(text: str) -> str:
    before, mark, after = text.rpartition(END_MARK.strip())
    if not mark:
        raise RequestError(
            "continue_final_message is set, but the model's chat template leaves the final message out.",
            param="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
