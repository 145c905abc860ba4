"""Renders a conversation with the model's chat template, as transformers' `apply_chat_template` does."""

from typing import Any

import msgspec

from baton_preprocess.chat.openai_shapes import call_description, tool_description
from baton_preprocess.chat.sandbox import ENVIRONMENT, compile_template
from baton_preprocess.limits import check_length
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, TextPart, Turn
from baton_shared.tokenizer.interface import Tokenizer

RESERVED = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}
PROBE = "a1b2c3probe"
END_MARK = "d4e5f6end "  # its space shows whether the template trims the text that it ends


class TemplateEncoder:
    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer) -> None:
        self.source = "\n".join(sources.values())
        self._tokenizer = tokenizer
        self._templates = {name: compile_template(source) for name, source in sources.items()}
        self._reserved = RESERVED | tokenizer.named_tokens.keys() | ENVIRONMENT.globals.keys()
        # Most templates add `content` to a string. Some, for vision models, only ever loop over its parts.
        as_string = self._probe([{"role": "user", "content": PROBE}])
        as_parts = self._probe([{"role": "user", "content": [{"type": "text", "text": PROBE}]}])
        self._needs_parts = PROBE not in as_string and PROBE in as_parts
        # Coding agents put system turns in mid-conversation, which some templates refuse and some leave out.
        turns = [Turn(role, [TextPart(PROBE * (role == "system") or "hi")]) for role in ("user", "system")]
        self._takes_late_system = PROBE in self._probe([self._message(turn) for turn in turns])

    def encode(self, chat: Chat) -> list[int]:
        return self._tokenizer.encode_rendered(self.render(chat), chat.add_special_tokens)

    def render(self, chat: Chat) -> str:
        if clash := self._reserved & chat.template_kwargs.keys():
            raise RequestError(
                f"chat_template_kwargs cannot set {min(clash)!r}, which is the server's to set.",
                param="chat_template_kwargs",
            )
        turns = chat.turns if self._takes_late_system else _without_late_system(chat.turns)
        if chat.continue_final_message:
            turns = [*turns[:-1], _with_end_mark(turns[-1])]
        opens_answer = chat.add_generation_prompt and not chat.continue_final_message
        variables = chat.template_kwargs | {"tools": [tool_description(tool) for tool in chat.tools] or None}
        try:
            text = self._render([self._message(turn) for turn in turns], opens_answer, variables)
        except Exception as error:  # A template raises what it likes, on a conversation that it does not expect.
            raise RequestError(f"The model's chat template refused the messages: {error}", param="messages") from None
        check_length(len(text), "messages")
        return _cut_at_end_mark(text) if chat.continue_final_message else text

    def _render(self, messages: list[dict[str, Any]], opens_answer: bool, more: dict[str, Any]) -> str:
        variables = {"messages": messages, "add_generation_prompt": opens_answer, "tools": None, "documents": None}
        name = "tool_use" if more.get("tools") and "tool_use" in self._templates else "default"
        return self._templates[name].render(variables | self._tokenizer.named_tokens | more)

    def _probe(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self._render(messages, True, {})
        except Exception:
            return ""

    def _message(self, turn: Turn) -> dict[str, Any]:
        texts = [part.text for part in turn.parts if isinstance(part, TextPart)]
        content: Any = "\n".join(texts)
        if self._needs_parts or len(texts) < len(turn.parts):
            content = [
                {"type": "text", "text": part.text} if isinstance(part, TextPart) else {"type": part.kind}
                for part in turn.parts or [TextPart("")]
            ]
        optional = {
            "name": turn.name,
            "reasoning_content": turn.reasoning,
            "thinking": turn.reasoning,
            "tool_calls": [call_description(call) for call in turn.tool_calls] or None,
            "tool_call_id": turn.tool_call_id,
        }
        return {"role": turn.role, "content": content} | {key: it for key, it in optional.items() if it is not None}


def _without_late_system(turns: list[Turn]) -> list[Turn]:
    """Each joins the input beside it. Moving it to the top would change the prompt's start, and so miss the cache."""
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
