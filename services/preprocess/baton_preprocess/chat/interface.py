"""What a chat encoder does, and which one a model gets."""

from typing import Protocol

from baton_preprocess.chat.template import TemplateEncoder
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, ChatTemplates
from baton_shared.model.folder import ModelFolder
from baton_shared.model.templates import is_mistral_format, read_template_setting
from baton_shared.tokenizer.huggingface import HuggingFaceTokenizer
from baton_shared.tokenizer.interface import Tokenizer


class ChatEncoder(Protocol):
    source: str  # the Jinja template, if there is one

    def encode(self, chat: Chat) -> list[int]:
        """A `MediaPart` becomes whatever placeholder the format has for it."""


class NoChat:
    """For a base model, which serves completions alone, and for one that pools."""

    source = ""

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal

    def encode(self, chat: Chat) -> list[int]:
        raise RequestError(self._refusal, param="messages")


def load_chat_encoder(folder: ModelFolder, tokenizer: Tokenizer, adapter: ChatTemplates | None = None) -> ChatEncoder:
    """--chat-template comes first, then an adapter's templates, and then the model's own."""
    if folder.pooling:  # Any template that it has is for `InputEncoder`.
        return NoChat(f"{folder.name} does not generate text, so it has no chat template.")
    if folder.settings.chat_template:
        return TemplateEncoder(read_template_setting(folder.settings.chat_template), tokenizer)
    templates = adapter or folder.chat_templates()
    wants_mistral = not templates or is_mistral_format(templates) or folder.settings.tokenizer_mode == "mistral"
    if wants_mistral and not isinstance(tokenizer, HuggingFaceTokenizer):
        from baton_preprocess.chat.mistral import MistralEncoder  # takes a second to import

        return MistralEncoder(tokenizer)
    if templates:
        return TemplateEncoder(templates, tokenizer)
    return NoChat(
        f"{folder.name} has no chat template, so it is probably a base model. Send a prompt to /v1/completions, or"
        " start the server with --chat-template FILE."
    )
