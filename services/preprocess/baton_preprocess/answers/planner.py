"""Fits a request's tools to the model, and works out its answer's grammar and what detok is to look for."""

from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLTokenizer
from msgspec import Struct, msgpack
from msgspec.structs import replace

from baton_preprocess.answers import tools
from baton_preprocess.answers.grammar import AnswerGrammar
from baton_preprocess.answers.recognition import recognise_formats, turn_end_ids
from baton_preprocess.answers.token_rules import encode_mid_text
from baton_preprocess.chat.interface import ChatEncoder
from baton_preprocess.chat.openai_shapes import with_call_ids
from baton_preprocess.chat.template import QUESTION
from baton_preprocess.grammars.checks import GrammarChecker
from baton_preprocess.grammars.lark import LarkBuilder
from baton_shared.errors import RequestError, StartupError
from baton_shared.markup_formats import MARKER, REASONING_FORMATS, Tags, format_texts
from baton_shared.messages.detok import Markup
from baton_shared.messages.preprocess import Chat, Constraint, Prepare, Prepared, TextPart
from baton_shared.settings.markup import MarkupSettings
from baton_shared.tokenizer.grammar import wrap_for_grammars
from baton_shared.tokenizer.interface import Tokenizer

PROMPT_END_TOKENS = 32  # enough to hold a marker of reasoning, even if each of its characters is a token
# gpt-oss was trained on three efforts, and its template would pass any other on to it as a word that it has not seen.
HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
CACHED_GRAMMARS = 16  # The prompts of a batch share one, and so do the turns of an agent.


class GrammarRequest(Struct):
    """All that an answer's grammar depends on."""

    markup: Markup
    constraint: Constraint | None
    chat: Chat | None  # without its turns
    end_token_ids: list[int]


class AnswerPlanner:
    def __init__(
        self,
        settings: MarkupSettings,
        chats: ChatEncoder,
        tokenizer: Tokenizer,
        end_token_ids: list[int],
        is_adapter: bool,
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._end_token_ids = end_token_ids
        self._template_defaults = settings.default_chat_template_kwargs or {}
        _check_template_defaults(chats, self._template_defaults)
        self.formats = formats = recognise_formats(chats, tokenizer.vocabulary, settings)
        special_ids = tokenizer.vocabulary.special_ids
        texts = format_texts(formats.tool_format, formats.reasoning)
        self._marker_ids = {token: token_id for token, token_id in special_ids.items() if token in texts}
        format_end_ids = {special_ids[token] for token in formats.tool_format.end_tokens if token in special_ids}
        if is_adapter:  # The model's end tokens were chosen for its own template.
            format_end_ids |= turn_end_ids(chats, tokenizer.vocabulary)
        self._other_end_ids = sorted(format_end_ids - set(end_token_ids))
        self._grammar = lru_cache(CACHED_GRAMMARS)(self._write_grammar)

    def adapt(self, chat: Chat) -> Chat:
        """The conversation as the chat encoder is to see it."""
        tools.check_tools(chat)
        formats = self.formats
        chat = replace(chat, template_kwargs=self._template_defaults | chat.template_kwargs)
        if formats.reasoning == REASONING_FORMATS["openai_gptoss"]:
            chat = replace(chat, template_kwargs=_with_harmony_effort(chat.template_kwargs))
        if self._settings.exclude_tools_when_tool_choice_none and not tools.may_call(chat):
            chat = replace(chat, tools=[])
        if not formats.renders_calls:
            chat = tools.with_calls_as_text(chat, formats.tool_format, results_as_text=not formats.renders_results)
        if not formats.renders_tools:
            chat = tools.with_tools_as_text(chat, formats.tool_format, results_as_text=not formats.renders_results)
        if not formats.parallel_calls:
            chat = tools.with_one_call_a_turn(chat)
        return with_call_ids(chat, formats.tool_format.call_id) if formats.tool_format.call_id else chat

    def plan(self, request: Prepare, prepared: Prepared) -> None:
        """Fill in the answer's markup, end tokens and grammar. Call `adapt` first, which checks the tools."""
        chat, constraint = request.input, request.constraint
        markup = Markup()
        if isinstance(chat, Chat) and not chat.untemplated:
            markup = self._reasoning_markup(chat, prepared.prompt.token_ids)
            if tools.may_call(chat):
                markup = self._with_tools(markup, chat, is_constrained=constraint is not None)
            elif chat.tools and constraint is None:  # A model that sees tools may try a call, which no one would parse.
                prepared.bad_words_token_ids = self._call_opening_tokens
            prepared.end_token_ids = self._other_end_ids
        markup = replace(markup, constrained=constraint is not None)
        prepared.markup = None if markup == Markup() else markup
        if constraint is None and not markup.enforced_calls:
            return
        tools_only = replace(chat, turns=[], template_kwargs={}) if isinstance(chat, Chat) else None
        wanted = GrammarRequest(markup, constraint, tools_only, prepared.end_token_ids)
        prepared.grammar = self._grammar(msgpack.encode(wanted))

    def _write_grammar(self, encoded: bytes) -> str:
        wanted = msgpack.decode(encoded, type=GrammarRequest)
        markup, constraint, chat, special_ids = wanted.markup, wanted.constraint, wanted.chat, self._marker_ids
        if constraint and constraint.kind == "structural_tag":  # its texts may name any special token
            special_ids = dict(self._tokenizer.vocabulary.special_ids)
        grammar = AnswerGrammar(markup, LarkBuilder(special_ids, GrammarChecker(lambda: self._grammar_tokenizer)))
        if constraint:
            grammar.allow_content(constraint)
        if chat and markup.enforced_calls:
            grammar.allow_calls(chat, after_text=not markup.must_call and not constraint)
        return grammar.finish(wanted.end_token_ids, constraint.where if constraint else "tools")

    def _reasoning_markup(self, chat: Chat, token_ids: list[int]) -> Markup:
        reasoning = self.formats.reasoning
        if reasoning is None:
            return Markup()
        opening, closing = reasoning.opening.strip(), reasoning.closing
        prompt_end = self._tokenizer.vocabulary.decode(token_ids[-PROMPT_END_TOKENS:]).rstrip()
        texts = [part.text for part in chat.turns[-1].parts if isinstance(part, TextPart)]
        continued = "".join(texts) if chat.continue_final_message else ""
        if prompt_end.endswith(opening) or continued.rfind(opening) > continued.rfind(closing):
            return Markup(reasoning, in_reasoning=True)
        # A template turns thinking off by closing the reasoning, or by opening the content.
        if continued or prompt_end.endswith(reasoning.content_opening or closing):
            return Markup()
        return Markup(reasoning)

    def _with_tools(self, markup: Markup, chat: Chat, is_constrained: bool) -> Markup:
        tool_format = self.formats.tool_format
        has_tags = isinstance(tool_format.arguments, Tags)
        return replace(
            markup,
            tool_format=tool_format,
            tools={
                tool.name: tools.value_kinds(tool, chat, f"tools[{index}]") if has_tags else {}
                for index, tool in enumerate(chat.tools)
            },
            parallel_calls=chat.parallel_tool_calls and self.formats.parallel_calls and chat.named_tool is None,
            enforced_calls=is_constrained or any(tools.is_enforced(tool, chat) for tool in chat.tools),
            must_call=tools.must_call(chat),
        )

    @cached_property
    def _call_opening_tokens(self) -> list[list[int]]:
        """The token that every call starts with, if there is one and nothing else starts with it."""
        tool_format = self.formats.tool_format
        marker = MARKER.match(tool_format.opening + tool_format.call)
        if marker is None or marker[0] in format_texts(self.formats.reasoning):
            return []
        token_ids = encode_mid_text(self._tokenizer, marker[0])
        return [token_ids] if len(token_ids) == 1 else []

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return wrap_for_grammars(self._tokenizer, self._end_token_ids, len(self._tokenizer.vocabulary.token_bytes))


def _with_harmony_effort(variables: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss always reasons, so a request for no thinking gets the least."""
    effort = variables.get("reasoning_effort", "none" if variables.get("enable_thinking") is False else None)
    if isinstance(effort, str) and effort in HARMONY_EFFORTS:
        return variables | {"reasoning_effort": HARMONY_EFFORTS[effort]}
    return variables


def _check_template_defaults(chats: ChatEncoder, defaults: dict[str, Any]) -> None:
    """Variables that the encoder refuses end start-up, since otherwise every chat would get a 400 for them."""
    try:
        chats.encode(Chat([QUESTION], template_kwargs=defaults))
    except RequestError as error:
        if error.param == "chat_template_kwargs":
            raise StartupError(f"--default-chat-template-kwargs does not fit this model: {error.message}") from None
