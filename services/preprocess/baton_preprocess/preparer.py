"""Turns a request's input into a prompt."""

from collections.abc import Sequence
from functools import lru_cache, partial

from baton_preprocess.answers.planner import AnswerPlanner
from baton_preprocess.answers.token_rules import add_token_rules
from baton_preprocess.chat.interface import ChatEncoder, load_chat_encoder
from baton_preprocess.chat.template import TemplateEncoder
from baton_preprocess.infill import InfillEncoder
from baton_preprocess.limits import (
    MAX_DESCRIBED_TOKENS,
    MAX_ENCODED_TOKENS,
    check_can_encode,
    check_could_fit,
    check_length,
    utf8_size,
)
from baton_preprocess.media.processors import explain_missing_tower, load_processor
from baton_preprocess.media.processors.interface import Cut, Model
from baton_preprocess.media.tool_results import fit_tool_media
from baton_preprocess.pooling import InputEncoder, size_of_inputs
from baton_preprocess.threads import RunStep, stop_if_abandoned
from baton_shared.errors import RequestError, StartupError
from baton_shared.markup_formats import ToolFormat
from baton_shared.messages.pooling import PoolingInputs
from baton_shared.messages.preprocess import (
    Chat,
    ChatTemplates,
    MediaPart,
    Prepare,
    Prepared,
    Text,
    TextPart,
    TokenizerInfo,
)
from baton_shared.messages.prompt import Prompt
from baton_shared.messages.transcription import Recording
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.markup import MarkupSettings
from baton_shared.settings.media import MediaSettings
from baton_shared.tokenizer.interface import Tokenizer
from baton_shared.tokenizer.load import load_tokenizer

GRAMMAR_COST = 10  # compiling a character of a constraint takes as long as encoding this many
MEDIA_BYTES_PER_CHARACTER = 100  # copying this many into a frame takes no longer than encoding a character
TURN_SIZE = 50  # rendering a turn takes about as long as encoding this many characters
CACHED_ADAPTER_TEMPLATES = 64


class ChatFormat:
    """All that depends on a chat template: the base model's, or one that an adapter was trained with."""

    def __init__(
        self,
        folder: ModelFolder,
        tokenizer: Tokenizer,
        markup: MarkupSettings,
        media: MediaSettings,
        adapter: ChatTemplates | None = None,
    ) -> None:
        self.chat_encoder = load_chat_encoder(folder, tokenizer, adapter)
        self.planner = AnswerPlanner(
            markup, self.chat_encoder, tokenizer, folder.end_token_ids, is_adapter=bool(adapter)
        )
        self.model = Model(folder, tokenizer, self.chat_encoder, media.mm_processor_kwargs or {})
        self.processor = load_processor(self.model)

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        chat = self.planner.adapt(chat)
        # A chat with no media goes through the processor too, which keeps a typed placeholder plain text.
        return self.processor.prompt(chat, cuts) if self.processor else (Prompt(self.chat_encoder.encode(chat)), [])


class Preparer:
    def __init__(self, folder: ModelFolder, markup: MarkupSettings, media: MediaSettings | None = None) -> None:
        self._folder = folder
        self._tokenizer = load_tokenizer(folder)
        self._tokenizer.encode("", False)  # A broken file should end start-up, not a request.
        self._infill = InfillEncoder(self._tokenizer, folder.name)
        self._input_encoder = InputEncoder(folder, folder.pooling, self._tokenizer) if folder.pooling else None
        media = media or MediaSettings()
        self._base = ChatFormat(folder, self._tokenizer, markup, media)
        load_format = partial(ChatFormat, folder, self._tokenizer, markup, media)
        self._adapter_format = lru_cache(CACHED_ADAPTER_TEMPLATES)(load_format)
        template = (
            self._base.chat_encoder.default_source if isinstance(self._base.chat_encoder, TemplateEncoder) else None
        )
        self.tokenizer_info = TokenizerInfo(self._tokenizer.named_tokens, template)
        self._processor = self._base.processor
        if self._processor:
            from baton_preprocess.media.loader import MediaLoader  # A text model needs no decoders or HTTP client.

            self._media = MediaLoader(self._base.model, self._processor, media)

    @property
    def chat_encoder(self) -> ChatEncoder:
        return self._base.chat_encoder

    @property
    def tool_format(self) -> ToolFormat:
        return self._base.planner.formats.tool_format

    @property
    def num_tokens(self) -> int:
        return len(self._tokenizer.vocabulary.token_bytes)

    async def prepare(self, request: Prepare, run: RunStep) -> tuple[Prepared, list[bytes]]:
        """The answer and its raw frames. Whatever takes processor time goes through `run`."""
        source = request.input
        if isinstance(source, PoolingInputs):
            assert self._input_encoder is not None
            encoded = await run(partial(self._input_encoder.encode, source), size_of_inputs(source))
            return Prepared(request.id, Prompt([]), encoded_inputs=encoded), []
        if isinstance(source, Recording):
            self._check_kind("audio", "file")
            transcription, frames = await self._media.transcription(source, run)
            return Prepared(request.id, Prompt([]), transcription=transcription), frames
        if isinstance(source, Chat):
            source = fit_tool_media(source, {self._processor.kind: self._media.max_parts} if self._processor else {})
        # `run` chooses a thread and a deadline by the size of the work, which is counted in characters to encode.
        size = max(_size(source), utf8_size([*_texts_by_field(source).values()]))  # An emoji takes four bytes.
        size += GRAMMAR_COST * len(request.constraint.text) if request.constraint else 0
        size += sum(TURN_SIZE + 2 * len(word) for word in request.bad_words)
        if not (parts := _media_parts(source)):
            has_grammar = bool(request.constraint or (isinstance(source, Chat) and source.tools))
            return await run(lambda: self._build(request, source), size, grammar=has_grammar)
        for part in parts:
            self._check_kind(part.kind, part.where)
        async with self._media.cuts(parts, run) as cuts:
            size += sum(cut.nbytes for cut in cuts) // MEDIA_BYTES_PER_CHARACTER
            return await run(lambda: self._build(request, source, cuts), size, media=True)

    def _check_kind(self, kind: str, where: str) -> None:
        if not self._processor or self._processor.kind != kind:
            others = f"text and {self._processor.kind} input" if self._processor else "text"
            refusal = f"{where}: {self._folder.name} takes no {kind} input, only {others}."
            raise RequestError(refusal + explain_missing_tower(self._folder, kind), param=where)

    def _build(self, request: Prepare, source: Chat | Text, cuts: Sequence[Cut] = ()) -> tuple[Prepared, list[bytes]]:
        frames: list[bytes] = []
        chat_format = self._chat_format(request)
        self._check_size(request, source)
        if isinstance(source, Text):
            prompt = Prompt(self._encode_text(source))
        else:
            _check_chat(source)
            prompt, frames = chat_format.prompt(source, cuts)
        stop_if_abandoned()
        prepared, ids = Prepared(request.id, prompt), prompt.token_ids
        chat_format.planner.plan(request, prepared)
        add_token_rules(request, prepared, self._tokenizer, chat_format.planner.formats.reasoning)
        if isinstance(source, Text) and source.suffix:
            prepared.end_token_ids = self._infill.end_token_ids
        if request.describe_tokens:
            prepared.token_strings = [self._tokenizer.token_string(token_id) for token_id in ids]
            if isinstance(source, Text):
                prepared.offsets = self._tokenizer.offsets(source.text, source.add_special_tokens)
        return prepared, frames

    def _check_size(self, request: Prepare, source: Chat | Text) -> None:
        param, context = "prompt" if isinstance(source, Text) else "messages", request.max_model_len
        if context is not None:
            check_could_fit(_texts_always_kept(source), context, self._tokenizer, param)
        check_length(_size(source), param)
        limit = MAX_DESCRIBED_TOKENS if request.describe_tokens else max(MAX_ENCODED_TOKENS, 2 * (context or 0))
        for field, text in _texts_by_field(source).items():
            check_can_encode([text], limit, self._tokenizer, field)

    def _chat_format(self, request: Prepare) -> ChatFormat:
        if request.adapter_templates is None or not isinstance(request.input, Chat):
            return self._base
        try:
            return self._adapter_format(request.adapter_templates)
        except StartupError as error:
            raise RequestError(f"This adapter has a chat template of its own. {error}", param="model") from None

    def _encode_text(self, text: Text) -> list[int]:
        return self._infill.encode(text) if text.suffix else self._tokenizer.encode(text.text, text.add_special_tokens)


def _check_chat(chat: Chat) -> None:
    if not chat.turns:
        raise RequestError("messages is empty; it needs at least one message.", param="messages")


def _media_parts(source: Chat | Text) -> list[MediaPart]:
    turns = source.turns if isinstance(source, Chat) else []
    return [part for turn in turns for part in turn.parts if isinstance(part, MediaPart)]


def _texts_always_kept(source: Chat | Text) -> list[str]:
    """The texts that any template keeps. Some drop the reasoning or the tool results of earlier turns."""
    if isinstance(source, Text):
        return [source.text, source.suffix]
    turns = [turn for turn in source.turns if turn.role in ("system", "user")]
    return [part.text for turn in turns for part in turn.parts if isinstance(part, TextPart)]


def _texts_by_field(source: Chat | Text) -> dict[str, str]:
    """Whatever a template could put into the prompt. Each field's texts are joined, so that short ones count too."""
    if isinstance(source, Text):
        return {"prompt": source.text + source.suffix}
    texts = []
    for turn in source.turns:
        texts += [turn.role, turn.name or "", turn.reasoning or "", turn.tool_call_id or ""]
        texts += [part.text for part in turn.parts if isinstance(part, TextPart)]
        texts += [text for call in turn.tool_calls for text in (call.id, call.name, call.arguments)]
    return {
        "messages": "".join(texts),
        "tools": "".join(f"{tool.name}{tool.description}{tool.parameters}" for tool in source.tools),
        "chat_template_kwargs": repr(source.template_kwargs),
    }


def _size(source: Chat | Text) -> int:
    """In characters."""
    if isinstance(source, Text):
        return len(source.text) + len(source.suffix)
    tools = sum(len(tool.description or "") + len(tool.parameters or "") for tool in source.tools)
    return tools + sum(
        TURN_SIZE
        + len(turn.reasoning or "")
        + sum(len(part.text) for part in turn.parts if isinstance(part, TextPart))
        + sum(len(call.arguments) for call in turn.tool_calls)
        for turn in source.turns
    )
