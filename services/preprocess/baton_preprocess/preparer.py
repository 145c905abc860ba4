"""Turns a request's input into a prompt."""

from collections.abc import Sequence

from baton_preprocess.answers.planner import AnswerPlanner
from baton_preprocess.chat.interface import ChatEncoder, load_chat_encoder
from baton_preprocess.chat.template import TemplateEncoder
from baton_preprocess.infill import InfillEncoder
from baton_preprocess.limits import check_could_fit, check_length
from baton_preprocess.media.processors import load_processor
from baton_preprocess.media.processors.interface import Cut, Model
from baton_preprocess.media.tool_results import fit_tool_media
from baton_preprocess.threads import RunStep
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, Prepare, Prepared, Text, TextPart, TokenizerInfo
from baton_shared.messages.prompt import Prompt
from baton_shared.messages.transcription import Recording
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.markup import MarkupSettings
from baton_shared.settings.media import MediaSettings
from baton_shared.tokenizer.load import load_tokenizer

GRAMMAR_COST = 10  # compiling a character of a constraint takes as long as encoding this many
MEDIA_BYTES_PER_CHARACTER = 100  # copying this many into a frame takes no longer than encoding a character
TURN_SIZE = 50  # rendering a turn takes about as long as encoding this many characters


class Preparer:
    def __init__(self, folder: ModelFolder, markup: MarkupSettings, media: MediaSettings | None = None) -> None:
        self._model_name = folder.name
        self._tokenizer = load_tokenizer(folder)
        self._tokenizer.encode("", False)  # A broken file should end start-up, not a request.
        self._chats: ChatEncoder = load_chat_encoder(folder, self._tokenizer)
        self._planner = AnswerPlanner(markup, self._chats, self._tokenizer, folder.end_token_ids)
        template = self._chats.default_source if isinstance(self._chats, TemplateEncoder) else None
        self.tokenizer_info = TokenizerInfo(self._tokenizer.named_tokens, template)
        self._infill = InfillEncoder(self._tokenizer, folder.name)
        media = media or MediaSettings()
        model = Model(folder, self._tokenizer, self._chats, media.mm_processor_kwargs or {})
        self._processor = load_processor(model)
        if self._processor:
            from baton_preprocess.media.loader import MediaLoader  # A text model needs no decoders or HTTP client.

            self._media = MediaLoader(model, self._processor, media)

    async def prepare(self, request: Prepare, run: RunStep) -> tuple[Prepared, list[bytes]]:
        """The answer and its raw frames. Whatever takes processor time goes through `run`."""
        source = request.input
        if isinstance(source, Recording):
            self._check_kind("audio", "file")
            transcription, frames = await self._media.transcription(source, run)
            return Prepared(request.id, Prompt([]), transcription=transcription), frames
        if isinstance(source, Chat):
            source = fit_tool_media(source, {self._processor.kind: self._media.max_parts} if self._processor else {})
        size = _size(source) + (GRAMMAR_COST * len(request.constraint.text) if request.constraint else 0)
        if not (parts := _media_parts(source)):
            return await run(lambda: self._build(request, source), size)
        for part in parts:
            self._check_kind(part.kind, part.where)
        async with self._media.cuts(parts, run) as cuts:
            size += sum(cut.nbytes for cut in cuts) // MEDIA_BYTES_PER_CHARACTER
            return await run(lambda: self._build(request, source, cuts), size, media=True)

    def _check_kind(self, kind: str, where: str) -> None:
        if not self._processor or self._processor.kind != kind:
            others = f"text and {self._processor.kind} input" if self._processor else "text"
            raise RequestError(f"{where}: {self._model_name} takes no {kind} input, only {others}.", param=where)

    def _build(self, request: Prepare, source: Chat | Text, cuts: Sequence[Cut] = ()) -> tuple[Prepared, list[bytes]]:
        frames: list[bytes] = []
        if request.context is not None:
            param = "prompt" if isinstance(source, Text) else "messages"
            check_could_fit(_certain_texts(source), request.context, self._tokenizer, param)
        if isinstance(source, Text):
            check_length(_size(source), "prompt")
            prompt = Prompt(self._encode_text(source))
        else:
            _check_chat(source)
            chat = self._planner.adapt(source)
            # A chat with no media goes through the processor too, which keeps a typed placeholder plain text.
            prompt, frames = (
                self._processor.prompt(chat, cuts) if self._processor else (Prompt(self._chats.encode(chat)), [])
            )
        prepared, ids = Prepared(request.id, prompt), prompt.token_ids
        self._planner.plan(request, prepared)
        if isinstance(source, Text) and source.suffix:
            prepared.end_token_ids = self._infill.end_token_ids
        if request.describe_tokens:
            prepared.token_strings = [self._tokenizer.token_string(token_id) for token_id in ids]
            if isinstance(source, Text):
                prepared.offsets = self._tokenizer.offsets(source.text, source.add_special_tokens)
        return prepared, frames

    def _encode_text(self, text: Text) -> list[int]:
        return self._infill.encode(text) if text.suffix else self._tokenizer.encode(text.text, text.add_special_tokens)


def _check_chat(chat: Chat) -> None:
    if not chat.turns:
        raise RequestError("messages is empty; it needs at least one message.", param="messages")
    check_length(_size(chat), "messages")


def _media_parts(source: Chat | Text) -> list[MediaPart]:
    turns = source.turns if isinstance(source, Chat) else []
    return [part for turn in turns for part in turn.parts if isinstance(part, MediaPart)]


def _certain_texts(source: Chat | Text) -> list[str]:
    """Those that any template keeps. Some drop the reasoning or the tool results of earlier turns."""
    if isinstance(source, Text):
        return [source.text, source.suffix]
    turns = [turn for turn in source.turns if turn.role in ("system", "user")]
    return [part.text for turn in turns for part in turn.parts if isinstance(part, TextPart)]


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
