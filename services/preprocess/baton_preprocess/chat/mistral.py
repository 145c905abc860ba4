"""Encodes a conversation with mistral-common, which builds it from ids: a marker that a user types stays plain text."""

from collections.abc import Iterator
from typing import Any

from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest

from baton_preprocess.chat.openai_shapes import tool_description
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, TextPart, Turn
from baton_shared.tokenizer.interface import Tokenizer
from baton_shared.tokenizer.mistral import MistralTokenizer

THINKING_SWITCHES = {"reasoning_effort", "enable_thinking", "thinking"}  # the API sets these for any model


class MistralEncoder:
    """Leaves out mistral-common's validator, which refuses turns that a model can well produce."""

    source = ""

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert isinstance(tokenizer, MistralTokenizer)
        self._instruct = tokenizer.native.instruct_tokenizer
        words = self._instruct.tokenizer
        self._version = int(words.version.value.removeprefix("v"))
        self.takes_media_from_tools = self._version >= 15
        self._takes_settings = words.model_settings_builder is not None
        self._normalizer = get_normalizer(words.version, words.model_settings_builder)

    def encode(self, chat: Chat) -> list[int]:
        return list(self.encode_messages(chat, [self.message(turn) for turn in chat.turns]).tokens)

    def encode_messages(self, chat: Chat, messages: list[dict[str, Any]]) -> Any:
        """mistral-common's `Tokenized`, for the chat's turns in the form of `message`."""
        if unknown := chat.template_kwargs.keys() - THINKING_SWITCHES:
            raise RequestError(
                f"chat_template_kwargs has {min(unknown)!r}, but this model's Mistral tokenizer has no template.",
                param="chat_template_kwargs",
            )
        if chat.continue_final_message:
            if messages[-1]["role"] != "assistant":
                raise RequestError(
                    "This model can continue only an assistant's message.", param="continue_final_message"
                )
            messages[-1]["prefix"] = True
        effort = chat.template_kwargs.get("reasoning_effort") if self._takes_settings else None
        fields = {"messages": messages, "tools": [tool_description(tool) for tool in chat.tools] or None}
        try:
            request = ChatCompletionRequest.model_validate(fields | {"reasoning_effort": effort})
            return self._instruct.encode_instruct(self._normalizer.from_chat_completion_request(request))
        except (MistralCommonException, ValueError, AssertionError, RecursionError) as error:
            raise RequestError(f"The model's chat format refused the messages: {error}", param="messages") from None

    def message(self, turn: Turn, media_chunks: Iterator[dict[str, Any]] | None = None) -> dict[str, Any]:
        """Each `MediaPart` becomes the next of `media_chunks`."""
        chunks = []
        for part in turn.parts:
            if not isinstance(part, TextPart):
                chunks += [next(media_chunks)] if media_chunks else []
            elif part.text:
                chunks.append({"type": "text", "text": part.text})
        message: dict[str, Any] = {"role": turn.role, "content": chunks or ""}
        if turn.role == "tool":
            message |= {"name": turn.name, "tool_call_id": turn.tool_call_id}
        elif turn.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
                for call in turn.tool_calls
            ]
            if self._version < 7:  # These formats have no place for text beside calls.
                message["content"] = None
        elif turn.role == "assistant" and not chunks:
            message["content"] = " "  # An empty turn is refused, but trailing spaces are dropped after that check.
        return message
