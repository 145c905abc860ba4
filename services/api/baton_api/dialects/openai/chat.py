"""POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar

from aiohttp import web
from msgspec import Meta

from baton_api.dialects.openai.fields import GenerationBody
from baton_api.dialects.openai.logprobs import chat_logprobs, prompt_logprobs
from baton_api.dialects.openai.messages import Messages, to_chat
from baton_api.dialects.openai.reply import Reply, ending
from baton_api.dialects.openai.tools import (
    FunctionTool,
    ReasoningEffort,
    Thinking,
    ToolChoice,
    add_thinking,
    add_tools,
    call_delta,
    whole_call,
)
from baton_api.generation.events import Answer, End, Start, Token
from baton_api.generation.request import TopCount
from baton_api.http.exchange import Exchange, Json
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat


class ChatBody(GenerationBody, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = GenerationBody.UNSUPPORTED | {
        "functions": [[]],
        "function_call": ["none"],
        "modalities": [["text"]],
        "echo": [False],
        "audio": [],
        "prediction": [],
        "chat_template": [],
        "documents": [[]],
    }

    messages: Messages
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[FunctionTool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    thinking: Thinking | None = None
    include_reasoning: bool = True


async def create(exchange: Exchange) -> web.StreamResponse:
    """Answer a conversation."""
    body = await exchange.read(ChatBody)
    exchange.adopt_id(body.request_id)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    model = await exchange.find_model(body.model)
    request = body.to_request(
        [to_conversation(body)],
        logprobs=body.top_logprobs if body.logprobs else None,
        input_param="messages",
    )
    return await ChatReply(exchange, exchange.generate(model, request), body).send()


def to_conversation(body: ChatBody) -> Chat:
    chat = to_chat(body.messages, body, body.add_special_tokens)
    add_tools(chat, body)
    add_thinking(chat, body.reasoning_effort, body.thinking.type == "enabled" if body.thinking else None)
    return chat


class ChatReply(Reply):
    body: ChatBody
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, answers: list[Answer]) -> Json:
        choices = [
            self._choice(answer.start.choice, "message", self._message(answer), answer.tokens) | _ending(answer.end)
            for answer in answers
        ]
        return {"choices": choices} | self._about_prompt(answers[0].start)

    def start_chunk(self, start: Start) -> Json:
        choice = self._choice(start.choice, "delta", {"role": "assistant", "content": ""})
        return {"choices": [choice]} | (self._about_prompt(start) if start.choice == 0 else {})

    def token_choice(self, token: Token) -> Json:
        delta: Json = {"content": token.text} if token.text or not (token.reasoning or token.calls) else {}
        if token.reasoning:
            delta |= self._reasoning(token.reasoning)
        if token.calls:
            delta["tool_calls"] = [call_delta(call) for call in token.calls]
        return self._choice(token.choice, "delta", delta, [token])

    def end_choice(self, end: End) -> Json:
        return self._choice(end.choice, "delta", {}) | _ending(end)

    def _message(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text} | self._reasoning(answer.reasoning)
        if answer.tool_calls:
            message |= {"content": message["content"] or None, "tool_calls": list(map(whole_call, answer.tool_calls))}
        return message

    def _reasoning(self, text: str) -> Json:
        """Clients know it by either name."""
        return {"reasoning": text, "reasoning_content": text} if text and self.body.include_reasoning else {}

    def _choice(self, index: int, key: str, message: Json, tokens: list[Token] | None = None) -> Json:
        choice = {"index": index, key: message, "logprobs": None, "finish_reason": None}
        if tokens is not None and self.request.logprobs is not None:
            choice["logprobs"] = chat_logprobs(tokens, self.body.return_tokens_as_token_ids)
        if tokens is not None and self.body.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens]
        return choice

    def _about_prompt(self, start: Start) -> Json:
        fields: Json = {"prompt_token_ids": start.prompt_token_ids} if self.body.return_token_ids else {}
        if start.echo:
            fields["prompt_logprobs"] = prompt_logprobs(start.echo.tokens)
        return fields


def _ending(end: End) -> Json:
    return ending(end) | {"finish_reason": "tool_calls"} if end.called else ending(end)
