"""POST /v1/completions."""

from functools import cached_property
from typing import Any, ClassVar, cast

import msgspec
from aiohttp import web

from baton_api.dialects.openai.fields import GenerationBody
from baton_api.dialects.openai.logprobs import completion_logprobs, prompt_logprobs
from baton_api.dialects.openai.reply import Reply, ending
from baton_api.generation.events import Answer, End, Start, Token
from baton_api.generation.request import Input, TokenId, TopCount
from baton_api.http.exchange import Exchange, Json
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Text

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route alone


class CompletionBody(GenerationBody, kw_only=True):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = GenerationBody.UNSUPPORTED | {"suffix": [""]}

    prompt: str | list[TokenId | str | list[TokenId]]
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True


async def create(exchange: Exchange) -> web.StreamResponse:
    """Continue a text, a list of token ids, or a batch of either."""
    body = await exchange.read(CompletionBody)
    exchange.adopt_id(body.request_id)
    model = await exchange.find_model(body.model)
    options = msgspec.structs.replace(body)
    if body.max_tokens is None:
        options.max_tokens = max(DEFAULT_MAX_TOKENS, body.min_tokens)
    if body.echo and body.prompt_logprobs is None:
        options.prompt_logprobs = body.logprobs
    request = options.to_request(_inputs(body), logprobs=body.logprobs, echo=body.echo)
    return await CompletionReply(exchange, exchange.generate(model, request), body).send()


def _inputs(body: CompletionBody) -> list[Input]:
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    kinds = set(map(type, prompts))
    if kinds == {int}:
        return [cast(list[int], prompts)]
    if int in kinds:
        raise RequestError("prompt mixes token ids with whole prompts.", param="prompt")
    return [Text(each, body.add_special_tokens) if isinstance(each, str) else cast(list[int], each) for each in prompts]


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    @cached_property
    def _offsets(self) -> dict[int, int]:
        """How much text each streamed choice has had."""
        return {}

    def whole(self, answers: list[Answer]) -> Json:
        return {"choices": [self._opening(answer.start, answer.tokens) | ending(answer.end) for answer in answers]}

    def start_chunk(self, start: Start) -> Json | None:
        choice = self._opening(start, [])
        self._offsets[start.choice] = len(choice["text"])
        return {"choices": [choice]} if start.echo or self.body.return_token_ids else None

    def token_choice(self, token: Token) -> Json:
        choice: Json = {"index": token.choice, "text": token.text, "logprobs": None, "finish_reason": None}
        if token.scores:
            choice["logprobs"] = self._logprobs([token], self._offsets[token.choice])
            self._offsets[token.choice] += len(token.text)
        if self.body.return_token_ids:
            choice["token_ids"] = [token.id]
        return choice

    def end_choice(self, end: End) -> Json:
        return {"index": end.choice, "text": "", "logprobs": None} | ending(end)

    def _opening(self, start: Start, tokens: list[Token]) -> Json:
        """A choice from its start up to and including `tokens`."""
        echo = start.echo if self.request.echo else None
        text = (echo.text if echo else "") + "".join(token.text for token in tokens)
        choice: Json = {"index": start.choice, "text": text, "logprobs": None, "finish_reason": None}
        if self.request.logprobs is not None:
            shown = [*echo.tokens, *tokens] if echo else tokens
            choice["logprobs"] = self._logprobs(shown, len(text) - sum(len(token.text) for token in shown))
        if self.body.return_token_ids:
            choice |= {"prompt_token_ids": start.prompt_token_ids, "token_ids": [token.id for token in tokens]}
        if start.echo and self.body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(start.echo.tokens)
        return choice

    def _logprobs(self, tokens: list[Token], offset: int) -> Json:
        return completion_logprobs(tokens, offset, self.body.return_tokens_as_token_ids)
