"""POST /v1/completions."""

from typing import cast

import msgspec
from aiohttp import web

from baton_api.dialects.fields import GenerationBody
from baton_api.dialects.openai.logprobs import completion_logprobs, prompt_logprobs
from baton_api.dialects.openai.reply import ChoicesReply
from baton_api.generation.events import Answer, End, Start, Token
from baton_api.generation.generation import Generation
from baton_api.generation.request import Input, TokenId, TopCount
from baton_api.http.exchange import Exchange, Json
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Text

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route alone


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    suffix: str = ""
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True


async def create(exchange: Exchange) -> web.StreamResponse:
    """Continue a text, a list of token ids, or a batch of either."""
    body = await exchange.read(CompletionBody)
    exchange.use_client_id(body.request_id)
    model = await exchange.find_model(body.model)
    options = msgspec.structs.replace(body)  # The reply goes by what the client itself sent.
    if body.max_tokens is None:
        options.max_tokens = max(DEFAULT_MAX_TOKENS, body.min_tokens)
    if body.echo and body.prompt_logprobs is None:
        options.prompt_logprobs = body.logprobs
    request = options.to_request(_inputs(body), logprobs=body.logprobs, logprobs_param="logprobs", echo=body.echo)
    exchange.ticket.hold_bytes(len(request.inputs) * len(body.suffix))  # Each prompt takes a copy to preprocess.
    return await CompletionReply(exchange, exchange.generate(model, request), body).send()


def _inputs(body: CompletionBody) -> list[Input]:
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    kinds = set(map(type, prompts))
    if body.suffix and (kinds != {str} or body.echo or body.truncate_prompt_tokens is not None):
        raise RequestError("suffix needs a prompt of text, with no echo and no truncate_prompt_tokens.", param="suffix")
    if kinds == {int}:
        return [cast(list[int], prompts)]
    if int in kinds:
        raise RequestError("prompt mixes token ids with whole prompts.", param="prompt")
    return [
        Text(each, body.add_special_tokens, body.suffix) if isinstance(each, str) else cast(list[int], each)
        for each in prompts
    ]


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def __init__(self, exchange: Exchange, generation: Generation, body: CompletionBody) -> None:
        super().__init__(exchange, generation, body)
        self._streamed_characters: dict[int, int] = {}  # by choice

    def response_fields(self, answers: list[Answer]) -> Json:
        choices = [self._from_start(answer.start, answer.tokens) | self.finish_fields(answer.end) for answer in answers]
        for choice, answer in zip(choices, answers, strict=True):
            choice["text"] += answer.end.text
        return {"choices": choices}

    def start_chunk(self, start: Start) -> Json | None:
        choice = self._from_start(start, [])
        self._streamed_characters[start.choice] = len(choice["text"])
        return {"choices": [choice]} if start.echo or self.body.return_token_ids else None

    def chunk_choice(self, event: Token | End) -> Json:
        index, text, tokens = event.choice, event.text, [event] if isinstance(event, Token) else []
        choice = self._choice(index, text, tokens)
        if self.request.logprobs is not None:
            choice["logprobs"] = completion_logprobs(tokens, self._streamed_characters[index], self.tokens_as_ids)
            self._streamed_characters[index] += len(text)
        return choice

    def _from_start(self, start: Start, tokens: list[Token]) -> Json:
        """A choice from its start up to and including `tokens`."""
        echo = start.echo if self.request.echo else None
        text = (echo.text if echo else "") + "".join(token.text for token in tokens)
        choice = self._choice(start.choice, text, tokens) | {"prompt_logprobs": None}
        if self.request.logprobs is not None:
            shown = [*echo.tokens, *tokens] if echo else tokens
            offset = len(text) - sum(len(token.text) for token in shown)
            choice["logprobs"] = completion_logprobs(shown, offset, self.tokens_as_ids)
        if self.body.return_token_ids:
            choice["prompt_token_ids"] = start.prompt_token_ids
        if start.echo and self.body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(start.echo.tokens)
        return choice

    def _choice(self, index: int, text: str, tokens: list[Token]) -> Json:
        return {
            "index": index,
            "text": text,
            "logprobs": None,
            "finish_reason": None,
            "stop_reason": None,
            "token_ids": [token.id for token in tokens] if self.body.return_token_ids else None,
            "prompt_token_ids": None,
        }
