"""Turns a request's input into a prompt."""

from baton_preprocess.answers.planner import AnswerPlanner
from baton_preprocess.chat.interface import ChatEncoder, load_chat_encoder
from baton_preprocess.limits import check_length
from baton_preprocess.threads import RunStep
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, Prepare, Prepared, Text, TextPart
from baton_shared.messages.prompt import Prompt
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.markup import MarkupSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.tokenizer.load import load_tokenizer

GRAMMAR_COST = 10  # compiling a character of a constraint takes as long as encoding this many
TURN_SIZE = 50  # rendering a turn takes about as long as encoding this many characters


class Preparer:
    def __init__(self, folder: ModelFolder, settings: ModelSettings, markup: MarkupSettings) -> None:
        self._model_name = folder.name
        self._tokenizer = load_tokenizer(folder, settings)
        self._tokenizer.encode("", False)  # A broken file should end start-up, not a request.
        self._chats: ChatEncoder = load_chat_encoder(folder, settings, self._tokenizer)
        self._planner = AnswerPlanner(markup, self._chats, self._tokenizer, folder.end_token_ids)

    async def prepare(self, request: Prepare, run: RunStep) -> tuple[Prepared, list[bytes]]:
        """The answer and its raw frames. Whatever takes processor time goes through `run`."""
        if parts := _media_parts(request.input):
            return await self._prepare_with_media(request, parts, run)
        size = _size(request.input) + (GRAMMAR_COST * len(request.constraint.text) if request.constraint else 0)
        return await run(lambda: self._prepare_text(request), size), []

    async def _prepare_with_media(
        self, request: Prepare, parts: list[MediaPart], run: RunStep
    ) -> tuple[Prepared, list[bytes]]:
        where = parts[0].where
        raise RequestError(f"{where}: {self._model_name} takes no {parts[0].kind} input, only text.", param=where)

    def _prepare_text(self, request: Prepare) -> Prepared:
        source = request.input
        if isinstance(source, Text):
            check_length(len(source.text), "prompt")
            ids = self._tokenizer.encode(source.text, source.add_special_tokens)
        else:
            _check_chat(source)
            ids = self._chats.encode(self._planner.adapt(source))
        prepared = Prepared(request.id, Prompt(ids))
        prepared.grammar, prepared.markup = self._planner.plan(request, ids)
        if request.describe_tokens:
            prepared.token_strings = [self._tokenizer.token_string(token_id) for token_id in ids]
            if isinstance(source, Text):
                prepared.offsets = self._tokenizer.offsets(source.text, source.add_special_tokens)
        return prepared


def _check_chat(chat: Chat) -> None:
    if not chat.turns:
        raise RequestError("messages is empty; it needs at least one message.", param="messages")
    check_length(_size(chat), "messages")


def _media_parts(source: Chat | Text) -> list[MediaPart]:
    turns = source.turns if isinstance(source, Chat) else []
    return [part for turn in turns for part in turn.parts if isinstance(part, MediaPart)]


def _size(source: Chat | Text) -> int:
    """In characters."""
    if isinstance(source, Text):
        return len(source.text)
    tools = sum(len(tool.description or "") + len(tool.parameters or "") for tool in source.tools)
    return tools + sum(
        TURN_SIZE
        + len(turn.reasoning or "")
        + sum(len(part.text) for part in turn.parts if isinstance(part, TextPart))
        + sum(len(call.arguments) for call in turn.tool_calls)
        for turn in source.turns
    )
