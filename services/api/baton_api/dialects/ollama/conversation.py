"""Translates Ollama's messages to the turns that preprocess takes, and drops the oldest from a full context."""

import msgspec
from msgspec.structs import replace

from baton_api.dialects.conversation import json_text
from baton_api.dialects.ollama.fields import OllamaChatBody, OllamaMessage
from baton_api.dialects.openai.tools import to_tools
from baton_api.generation.deployment import ServedModel
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, ToolCall, Turn

TEMPLATE_TOKENS = 2048  # more than a chat template adds by itself
ANSWER_SHARE = 0.25  # of the context, which is left free once messages have to be dropped


def to_chat(body: OllamaChatBody) -> Chat:
    """A last message from the assistant is continued, as in Ollama."""
    turns: list[Turn] = []
    unanswered: list[ToolCall] = []
    for index, message in enumerate(body.messages):
        role = message.role.lower()
        turn = Turn(role, to_parts(message.content, message.images, f"messages[{index}].images"))
        if role == "tool":
            turn.tool_call_id = _answered_call(message, unanswered)
        elif role == "assistant":
            turn.reasoning = message.thinking or None
            turn.tool_calls = [
                ToolCall(call.id or f"call_{index}_{number}", call.function.name, json_text(call.function.arguments))
                for number, call in enumerate(message.tool_calls)
            ]
            unanswered = list(turn.tool_calls)
        turns.append(turn)
    is_prefilled = turns[-1].role == "assistant" and not turns[-1].tool_calls
    return Chat(
        turns,
        add_generation_prompt=not is_prefilled,
        continue_final_message=is_prefilled,
        template_kwargs=body.template_kwargs(),
        tools=to_tools(body.tools),
    )


def to_parts(text: str, images: list[str], where: str) -> list[TextPart | MediaPart]:
    """Pictures come before the text. They are only ever data, never an address to fetch."""
    parts: list[TextPart | MediaPart] = [
        MediaPart("image", data if data.startswith("data:") else f"data:;base64,{data}", f"{where}[{index}]")
        for index, data in enumerate(images)
    ]
    return [*parts, TextPart(text)] if text or not parts else parts


def _answered_call(result: OllamaMessage, unanswered: list[ToolCall]) -> str | None:
    """Most clients give a result no id, so it answers the first open call of its name, or else the first of all."""
    by_id = [call for call in unanswered if call.id == result.tool_call_id]
    by_name = [call for call in unanswered if call.name == result.tool_name]
    for call in by_id or by_name or unanswered:
        unanswered.remove(call)
        return call.id
    return result.tool_call_id


async def fit_to_context(model: ServedModel, chat: Chat, max_tokens: int | None) -> Chat:
    """If it does not fit, without its oldest exchanges. System messages and the last question always stay."""
    questions = [index for index, turn in enumerate(chat.turns) if turn.role == "user"]
    if len(questions) < 2:
        return chat
    context = (await model.limits()).max_model_len
    limit = min(context - 1, model.deployment.settings.max_input_tokens or context)
    has_media = any(isinstance(part, MediaPart) for turn in chat.turns for part in turn.parts)
    # No text has more tokens than bytes, so most conversations need no counting.
    if not has_media and 2 * len(msgspec.msgpack.encode(chat)) + TEMPLATE_TOKENS < limit:
        return chat
    if await _fits(model, chat, limit):
        return chat

    def starting_at(question: int) -> Chat:
        first = questions[question]
        return replace(chat, turns=[turn for at, turn in enumerate(chat.turns) if at >= first or turn.role == "system"])

    limit = min(limit, context - min(max_tokens or context, int(ANSWER_SHARE * context)))
    low, high = 1, len(questions) - 1
    while low < high:
        middle = (low + high) // 2
        if await _fits(model, starting_at(middle), limit):
            high = middle
        else:
            low = middle + 1
    return starting_at(low)


async def _fits(model: ServedModel, chat: Chat, limit: int) -> bool:
    try:
        prepared, _ = await model.preprocess(chat, max_model_len=limit + 1)
    except RequestError as error:
        if error.code == "context_length_exceeded":
            return False
        raise
    return len(prepared.prompt.token_ids) <= limit
