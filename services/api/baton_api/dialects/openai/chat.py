"""POST /v1/chat/completions, with its variants for a batch of conversations and for counting tokens."""

from typing import Annotated, Any, ClassVar

from aiohttp import web
from msgspec import Meta

from baton_api.dialects.conversation import json_text
from baton_api.dialects.fields import ConversationBody
from baton_api.dialects.openai.logprobs import chat_logprobs, prompt_logprobs
from baton_api.dialects.openai.messages import Messages, to_chat
from baton_api.dialects.openai.reply import ChoicesReply
from baton_api.dialects.openai.tools import FunctionTool, ToolChoice, add_tools, call_delta, whole_call
from baton_api.generation.events import Answer, End, Start, Token
from baton_api.generation.generation import Generation
from baton_api.generation.request import MAX_PROMPTS, TopCount
from baton_api.http.exchange import Exchange, Json, json_response
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, TextPart


class ChatOptions(ConversationBody, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = ConversationBody.UNSUPPORTED | {
        "functions": [[]],
        "function_call": ["none"],
        "modalities": [["text"]],
        "audio": [],
        "web_search_options": [],
        "system": [""],
    }

    logprobs: bool = False
    top_logprobs: TopCount = 0
    echo: bool = False
    return_prompt_text: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    tools: list[FunctionTool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def conversation(self, messages: Messages, where: str = "messages") -> Chat:
        chat = to_chat(messages, self, self.add_special_tokens, where)
        add_tools(chat, self.tools, self.tool_choice, self.parallel_tool_calls)
        return chat


class ChatBody(ChatOptions, kw_only=True):
    messages: Messages


class ChatBatchBody(ChatOptions, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = ChatOptions.UNSUPPORTED | {"stream": [False]}

    messages: Annotated[list[Messages], Meta(min_length=1, max_length=MAX_PROMPTS)]


async def create(exchange: Exchange) -> web.StreamResponse:
    """Answer a conversation."""
    body = await exchange.read(ChatBody)
    return await _answer(exchange, body, [body.conversation(body.messages)])


async def create_batch(exchange: Exchange) -> web.StreamResponse:
    """Answer several conversations, with the choices in their order."""
    body = await exchange.read(ChatBatchBody)
    # Each conversation goes to preprocess with a copy of these.
    exchange.ticket.hold_bytes(len(body.messages) * len(json_text([body.tools, body.chat_template_kwargs])))
    chats = [body.conversation(messages, f"messages[{index}]") for index, messages in enumerate(body.messages)]
    return await _answer(exchange, body, chats)


async def count_tokens(exchange: Exchange) -> web.Response:
    """Count the tokens of a conversation's prompt."""
    body = await exchange.read(ChatBody)
    model = await exchange.find_model(body.model)
    token_ids = await model.tokenize(body.conversation(body.messages))
    return json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})


async def _answer(exchange: Exchange, body: ChatOptions, chats: list[Chat]) -> web.StreamResponse:
    exchange.use_client_id(body.request_id)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    if body.echo and body.prompt_logprobs is None:
        body.prompt_logprobs = logprobs
    model = await exchange.find_model(body.model)
    request = body.to_request([*chats], logprobs=logprobs, echo=body.return_prompt_text, input_param="messages")
    return await ChatReply(exchange, exchange.generate(model, request), body, chats).send()


class ChatReply(ChoicesReply):
    body: ChatOptions
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, exchange: Exchange, generation: Generation, body: ChatOptions, chats: list[Chat]) -> None:
        super().__init__(exchange, generation, body)
        self._chats = chats
        self._shows_reasoning = body.shows_reasoning

    def response_fields(self, answers: list[Answer]) -> Json:
        choices = [
            self._choice(answer.start.choice, "message", self._message(answer), answer.tokens)
            | self.finish_fields(answer.end)
            for answer in answers
        ]
        if isinstance(self.body, ChatBatchBody):  # Each choice has a prompt of its own.
            for choice, answer in zip(choices, answers, strict=True):
                choice |= self._prompt_fields(answer.start)
        return {"choices": choices} | self._prompt_fields(answers[0].start)

    def start_chunk(self, start: Start) -> Json:
        choice = self._choice(start.choice, "delta", {"role": "assistant", "content": self._echo(start.choice)}, [])
        return {"choices": [choice]} | (self._prompt_fields(start) if start.choice == 0 else {})

    def chunk_choice(self, event: Token | End) -> Json:
        if isinstance(event, End):
            return self._choice(event.choice, "delta", {"content": event.text}, [])
        delta: Json = {}
        if event.reasoning and self._shows_reasoning:
            delta |= _reasoning(event.reasoning)
        if event.calls:
            delta["tool_calls"] = [call_delta(call) for call in event.calls]
        if event.text or not delta:
            delta["content"] = event.text
        return self._choice(event.choice, "delta", delta, [event])

    def finish_fields(self, end: End) -> Json:
        return {"finish_reason": "tool_calls" if end.awaits_tool_results else end.reason, "stop_reason": end.stop}

    def _message(self, answer: Answer) -> Json:
        content = self._echo(answer.start.choice) + answer.text
        reasoning = answer.reasoning if self._shows_reasoning else ""
        message: Json = {"role": "assistant", "content": content} | _reasoning(reasoning or None)
        if answer.tool_calls:
            message |= {"content": content or None, "tool_calls": list(map(whole_call, answer.tool_calls))}
        return message

    def _echo(self, index: int) -> str:
        """As in vLLM, `echo` repeats the last message, unless it is another role's and the answer starts a new turn."""
        chat = self._chats[index // self.request.n]
        last = chat.turns[-1]
        if not self.body.echo or (chat.add_generation_prompt and last.role != "assistant"):
            return ""
        return "\n".join(part.text for part in last.parts if isinstance(part, TextPart))

    def _choice(self, index: int, key: str, message: Json, tokens: list[Token]) -> Json:
        return {
            "index": index,
            key: message,
            "logprobs": None if self.request.logprobs is None else chat_logprobs(tokens, self.tokens_as_ids),
            "finish_reason": None,
            "token_ids": [token.id for token in tokens] if self.body.return_token_ids else None,
        }

    def _prompt_fields(self, start: Start) -> Json:
        echo, scored = start.echo, self.body.prompt_logprobs is not None
        return {
            "prompt_token_ids": start.prompt_token_ids if self.body.return_token_ids else None,
            "prompt_logprobs": prompt_logprobs(echo.tokens) if echo and scored else None,
            "prompt_text": echo.text if echo and self.body.return_prompt_text else None,
        }


def _reasoning(text: str | None) -> Json:
    """Clients know it by either name."""
    return {"reasoning": text, "reasoning_content": text}
