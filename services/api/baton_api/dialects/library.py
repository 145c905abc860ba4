"""POST /baton/generate, which the `baton` package speaks: raw text, token ids, and logprobs with their ranks."""

from typing import Any

import msgspec
from aiohttp import web

from baton_api.dialects.openai.chat import ChatOptions
from baton_api.dialects.openai.errors import error_body, error_response
from baton_api.dialects.openai.messages import Messages
from baton_api.generation.events import End, Event, Start, Token
from baton_api.generation.request import Input, TokenId
from baton_api.http.exchange import Dialect, Exchange, Json, Route, json_response
from baton_api.http.streaming import Encoder, EventStream
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, MediaPart, Text, TextPart, Turn


class LibraryBody(ChatOptions, kw_only=True):
    prompt: str | list[TokenId] | None = None
    images: list[str] = []  # one URL for each placeholder that the prompt's text holds
    messages: Messages | None = None
    detokenize: bool = True

    def source(self) -> Input:
        if self.images and not isinstance(self.prompt, str):
            raise RequestError("Images need a prompt of text, with a placeholder for each.", param="images")
        if self.messages is not None and self.prompt is None:
            return self.conversation(self.messages)
        if self.messages is not None or self.prompt is None:
            raise RequestError("Give either a prompt or messages.", param="prompt")
        if isinstance(self.prompt, list):
            return self.prompt
        if not self.images:
            return Text(self.prompt)
        images = [MediaPart("image", url, f"images[{index}]") for index, url in enumerate(self.images)]
        turn = Turn("user", [TextPart(self.prompt), *images])
        return Chat(
            [turn], continue_final_message=True, add_special_tokens=True, untemplated=True, has_placeholders=True
        )


async def generate(exchange: Exchange) -> web.StreamResponse:
    """Serve the `baton` Python package. Its fields may change with any release, so other clients should not use it."""
    body = await exchange.read(LibraryBody)
    model = await exchange.find_model(body.model)
    request = body.to_request(
        [body.source()],
        logprobs=body.top_logprobs if body.logprobs else None,
        logprobs_param="logprobs",
        echo=body.messages is not None,
        input_param="prompt" if body.messages is None else "messages",
        parses_markup=False,
    )
    generation, encoder = exchange.generate(model, request), UpdateEncoder(body)
    if body.stream:
        return await EventStream(exchange, generation, encoder).send()
    events: list[Event] = []
    for answer in await generation.answers():
        events += (answer.start, *answer.tokens, answer.end)
    return json_response(encoder.update(events))


class UpdateEncoder(Encoder):
    """Each line of a stream holds what is new. An unstreamed answer is one such update."""

    headers = {"Content-Type": "application/x-ndjson"}

    def __init__(self, body: LibraryBody) -> None:
        self._body = body
        self._has_sent_prompt = False

    def update(self, events: list[Event]) -> Json:
        update: Json = {}
        choices: dict[int, Json] = {}
        for event in events:
            if (choice := choices.get(event.choice)) is None:
                choice = choices[event.choice] = {"index": event.choice, "text": "", "token_ids": []}
                if self._body.logprobs:
                    choice["logprobs"] = []
            if isinstance(event, Start):
                if not self._has_sent_prompt:
                    update["prompt"], self._has_sent_prompt = self._prompt(event), True
                continue
            if self._body.detokenize:
                choice["text"] += event.text
            if isinstance(event, End):
                choice |= {"finish_reason": event.reason, "stop_reason": event.stop}
            else:
                choice["token_ids"].append(event.id)
                if self._body.logprobs:
                    choice["logprobs"].append(self._candidates(event))
        return update | {"choices": list(choices.values())}

    def encode(self, events: list[Event]) -> bytes:
        return msgspec.json.encode(self.update(events)) + b"\n"

    def keep_alive(self) -> bytes:
        return b"\n"

    def finish(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return msgspec.json.encode(error_body(error) | {"status": error.status}) + b"\n"

    def _prompt(self, start: Start) -> Json:
        prompt: Json = {"token_ids": start.prompt_token_ids, "cached_tokens": start.cached_tokens}
        if start.echo and self._body.messages is not None:
            prompt["text"] = start.echo.text
        if start.echo and self._body.prompt_logprobs is not None:
            prompt["logprobs"] = list(map(self._candidates, start.echo.tokens[1:]))
        return prompt

    def _candidates(self, token: Token) -> list[tuple[Any, ...]]:
        """The actual token first. JSON has no minus infinity, so that becomes null."""
        assert token.logprobs
        return [
            (each.id, each.logprob, each.rank, each.utf8.decode(errors="replace") if self._body.detokenize else None)
            for each in (token.logprobs.chosen, *token.logprobs.top)
        ]


DIALECT = Dialect([Route("POST", "/baton/generate", generate, LibraryBody)], error_response)
