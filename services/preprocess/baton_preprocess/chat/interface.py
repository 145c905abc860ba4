"""What a chat encoder does, and which one a model gets."""

from typing import Protocol

from baton_preprocess.chat.sources import find_templates
from baton_preprocess.chat.template import TemplateEncoder
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat
from baton_shared.model.folder import ModelFolder
from baton_shared.tokenizer.huggingface import HuggingFaceTokenizer
from baton_shared.tokenizer.interface import Tokenizer


class ChatEncoder(Protocol):
    source: str  # the Jinja template, if there is one

    def encode(self, chat: Chat) -> list[int]:
        """A `MediaPart` becomes whatever placeholder the format has for it."""


class NoChat:
    """For a base model, which serves completions alone."""

    source = ""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name

    def encode(self, chat: Chat) -> list[int]:
        raise RequestError(
            f"{self._model_name} has no chat template, so it is probably a base model. Send a prompt to"
            " /v1/completions, or start the server with --chat-template FILE.",
            param="messages",
        )


def load_chat_encoder(folder: ModelFolder, tokenizer: Tokenizer) -> ChatEncoder:
    if not isinstance(tokenizer, HuggingFaceTokenizer) and not folder.settings.chat_template:
        from baton_preprocess.chat.mistral import MistralEncoder  # takes a second to import

        return MistralEncoder(tokenizer)
    templates = find_templates(folder.tokenizer_path, folder.settings.chat_template)
    return TemplateEncoder(templates, tokenizer) if templates else NoChat(folder.name)
