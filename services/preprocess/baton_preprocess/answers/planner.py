"""Fits a request's tools to the model, and works out its answer's grammar and what detok is to look for."""

from dataclasses import replace as replace_fields
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer
from msgspec.structs import replace

from baton_preprocess.answers import formats
from baton_preprocess.answers.constraints import compile_constraint, validate
from baton_preprocess.answers.grammar import AnswerGrammar
from baton_preprocess.answers.tools import check_tools, may_call, must_call, string_parameters, with_tools_as_text
from baton_preprocess.chat.interface import ChatEncoder
from baton_preprocess.chat.openai_shapes import with_mistral_call_ids
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.detok import CONTEXT_TOKENS, Markup
from baton_shared.messages.preprocess import Chat, Prepare, TextPart, Tool, ToolCall, Turn
from baton_shared.settings.markup import MarkupSettings
from baton_shared.tokenizer.grammar import wrap_for_grammars
from baton_shared.tokenizer.interface import Tokenizer


class AnswerPlanner:
    def __init__(
        self, settings: MarkupSettings, chats: ChatEncoder, tokenizer: Tokenizer, end_token_ids: list[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._end_token_ids = end_token_ids
        self._template_defaults = settings.default_chat_template_kwargs or {}
        _check_template_defaults(chats, self._template_defaults)
        self._vocabulary = tokenizer.vocabulary
        self._reasoning_tags = formats.REASONING_TAGS.get(settings.reasoning_parser)
        if settings.reasoning_parser == "auto":
            self._reasoning_tags = formats.recognise_reasoning(
                lambda tag: tag in chats.source or tag.encode() in self._vocabulary.token_bytes
            )
        recognised = formats.recognise_calls(chats.source)
        calls = formats.CALL_FORMATS.get(settings.tool_call_parser, recognised)
        if calls is formats.MISTRAL and recognised is formats.MISTRAL_NAMED:
            calls = recognised
        elif calls is formats.MISTRAL and self._vocabulary.drops_first_space:
            calls = replace_fields(calls, opening="[TOOL_CALLS] [")
        self._calls = calls or formats.HERMES
        self._template_has_tools = calls is not None and self._shows_calls(chats, 1)
        # Whatever the model may write has to be accepted back as history.
        self._parallel = not self._template_has_tools or self._shows_calls(chats, 2)

    def adapt(self, chat: Chat) -> Chat:
        """The conversation as the chat encoder is to see it."""
        check_tools(chat)
        chat = replace(chat, template_kwargs=self._template_defaults | chat.template_kwargs)
        if not may_call(chat):
            chat = replace(chat, tools=[])
        if not self._template_has_tools:
            return with_tools_as_text(chat, self._calls)
        return with_mistral_call_ids(chat) if self._calls.syntax == "mistral" else chat

    def plan(self, request: Prepare, token_ids: list[int]) -> tuple[str | None, Markup | None]:
        """The grammar and the markup of the answer to a prompt. Call `adapt` first, which checks the tools."""
        chat, constraint = request.input if isinstance(request.input, Chat) else None, request.constraint
        markup = self._markup(chat, token_ids) if chat and not chat.untemplated else Markup()
        grammar, where = AnswerGrammar(self._vocabulary.special_ids), None
        forced = chat is not None and must_call(chat)
        if constraint:
            content, where = compile_constraint(constraint), constraint.where
            markup = replace(markup, constrained=True)
            if not forced:  # an answer that has to be a call has no content
                grammar.allow_content(content)
        if chat and markup.tools and (forced or constraint or any(tool.strict for tool in chat.tools)):
            grammar.allow_calls(chat, self._calls, markup.parallel_calls, after_text=not forced and not constraint)
            where = where or "tools"
        if where is None:
            return None, None if markup == Markup() else markup
        # Only a client's own grammar can name tokens that the model lacks.
        tokenizer = self._grammar_tokenizer if constraint and constraint.kind == "grammar" else None
        return validate(grammar.finish(markup), where, tokenizer), markup

    def _markup(self, chat: Chat, token_ids: list[int]) -> Markup:
        markup = Markup()
        if tags := self._reasoning_tags:
            end = self._spell(token_ids[-2 * CONTEXT_TOKENS :]).rstrip()
            texts = [part.text for part in chat.turns[-1].parts if isinstance(part, TextPart)]
            begun = "".join(texts) if chat.continue_final_message else ""
            if end.endswith(tags[0]) or begun.rfind(tags[0]) > begun.rfind(tags[1]):
                markup = Markup(tags, in_reasoning=True)
            elif not begun and not end.endswith(tags[1]):  # a closed tag is how templates turn thinking off
                markup = Markup(tags)
        if not may_call(chat):
            return markup
        return replace(
            markup,
            call_syntax=self._calls.syntax,
            tools={tool.name: string_parameters(tool) if self._calls.unquoted_values else {} for tool in chat.tools},
            parallel_calls=chat.parallel_tool_calls and self._parallel and chat.named_tool is None,
        )

    def _shows_calls(self, chats: ChatEncoder, count: int) -> bool:
        """Whether the tools, a turn of so many calls and their results all get into the prompt."""
        calls = [ToolCall(f"call0000{index}", "probe", f'{{"p": "probevalue{index}"}}') for index in range(count)]
        results = [Turn("tool", [TextPart(f"proberesult{call.id}")], tool_call_id=call.id) for call in calls]
        turns = [Turn("user", [TextPart("Hello")]), Turn("assistant", [], tool_calls=calls), *results]
        tool = Tool("probe", "probedescription", '{"type": "object", "properties": {"p": {"type": "string"}}}')
        try:
            prompt = self._spell(chats.encode(Chat(turns, tools=[tool])))
        except RequestError:
            return False
        return all(sign in prompt for sign in ("probedescription", f"probevalue{count - 1}", f"result{calls[-1].id}"))

    def _spell(self, token_ids: list[int]) -> str:
        return b"".join(self._vocabulary.token_bytes[token_id] for token_id in token_ids).decode(errors="replace")

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return wrap_for_grammars(self._tokenizer, self._end_token_ids, len(self._vocabulary.token_bytes))


def _check_template_defaults(chats: ChatEncoder, defaults: dict[str, Any]) -> None:
    """Or else every chat would be refused, as if its client were at fault."""
    try:
        chats.encode(Chat([Turn("user", [TextPart("Hello")])], template_kwargs=defaults))
    except RequestError as error:
        if error.param == "chat_template_kwargs":
            raise StartupError(f"--default-chat-template-kwargs does not fit this model: {error.message}") from None
