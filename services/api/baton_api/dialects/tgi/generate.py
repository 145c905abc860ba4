"""POST /generate, /generate_stream and /, which is either, and TGI's shape for an error."""

import time
from statistics import fmean

from aiohttp import web

from baton_api.dialects.openai.logprobs import finite_logprob
from baton_api.dialects.tgi.parameters import GenerateBody, Parameters, to_request
from baton_api.generation.events import Answer, Candidate, End, Event, Start, Token
from baton_api.generation.generation import Generation
from baton_api.generation.stats import RequestStats
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.http.streaming import EventStream, SseEncoder, sse_event
from baton_shared.errors import RequestError

VALIDATION = (422, "validation", "Input validation error: ")
# By Baton's status: TGI's status, the `error_type` by which its clients pick an exception, and how the message starts.
ERRORS = {
    400: VALIDATION,
    404: VALIDATION,  # an adapter_id that is not loaded
    401: (401, "unauthorized", ""),
    403: (403, "forbidden", ""),
    429: (429, "overloaded", "Model is overloaded. "),
    500: (424, "generation", "Request failed during generation: "),
    503: (503, "generation", "Request failed during generation: "),
}


def error_body(error: RequestError) -> dict[str, str]:
    _, kind, start = ERRORS.get(error.status, VALIDATION)
    return {"error": start + error.message, "error_type": kind}


def error_response(error: RequestError) -> web.Response:
    return json_response(error_body(error), ERRORS[error.status][0] if error.status in ERRORS else error.status)


async def either(exchange: Exchange) -> web.StreamResponse:
    """Continue a text: as /generate_stream if `stream` is set, or else as /generate within an array."""
    body = await exchange.read(GenerateBody)
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = True
    if body.stream:
        return await _stream(exchange, body)
    return await _answer(exchange, body, in_array=True)


async def whole(exchange: Exchange) -> web.StreamResponse:
    """Continue a text."""
    return await _answer(exchange, await exchange.read(GenerateBody), in_array=False)


async def streamed(exchange: Exchange) -> web.StreamResponse:
    """Continue a text, with an event for each token. An error is an event too."""
    return await _stream(exchange, await exchange.read(GenerateBody))


async def _generate(exchange: Exchange, body: GenerateBody, stream: bool) -> Generation:
    model = await exchange.find_model(body.parameters.adapter_id or body.chosen_model(exchange.server))
    return exchange.generate(model, await to_request(model, body, stream))


async def _answer(exchange: Exchange, body: GenerateBody, in_array: bool) -> web.Response:
    generation = await _generate(exchange, body, stream=False)
    answers = await generation.answers()
    best, *others = sorted(answers, key=_mean_logprob, reverse=True) if len(answers) > 1 else answers
    result: Json = {"generated_text": _echoed_prompt(body) + best.text}
    if body.parameters.detailed:
        result["details"] = _details(best, body.parameters)
        if others:
            result["details"]["best_of_sequences"] = [
                {"generated_text": _echoed_prompt(body) + other.text} | _details(other, body.parameters)
                for other in others
            ]
    response = json_response([result] if in_array else result)
    response.headers.update(_compute_headers(body) | _timing_headers(exchange, generation.stats, len(best.tokens)))
    return response


async def _stream(exchange: Exchange, body: GenerateBody) -> web.StreamResponse:
    try:
        generation = await _generate(exchange, body, stream=True)
        stream = EventStream(exchange, generation, TokenEvents(body))
        stream.response.headers.update(_compute_headers(body))
        return await stream.send()
    except RequestError as error:
        headers = SseEncoder.headers | _compute_headers(body)
        return web.Response(body=sse_event(error_body(exchange.note_failure(error))), headers=headers)


class TokenEvents(SseEncoder):
    """The last token's event also says how the answer ended."""

    def __init__(self, body: GenerateBody) -> None:
        self._body = body
        self._texts: list[str] = []

    def encode(self, events: list[Event]) -> bytes:
        chunks: list[Json] = []
        for event in events:
            if isinstance(event, Start):
                self._start = event
            elif isinstance(event, Token):
                self._texts.append(event.text)
                top = {"top_tokens": _top_tokens(event)} if self._body.parameters.top_n_tokens else {}
                chunks.append(
                    {"index": len(self._texts), "token": _token(event), **top, "generated_text": None, "details": None}
                )
            else:
                if not chunks:  # The answer ends with no new token, and TGI's clients need one in every event.
                    filler = {"id": 0, "text": event.text, "logprob": 0.0, "special": not event.text}
                    chunks.append({"index": len(self._texts) + 1, "token": filler, "details": None})
                chunks[-1]["generated_text"] = _echoed_prompt(self._body) + "".join(self._texts) + event.text
                if self._body.parameters.details:
                    summary = _summary(self._start, len(self._texts), event, self._body.parameters)
                    chunks[-1]["details"] = summary | {"input_length": len(self._start.prompt_token_ids)}
        return b"".join(map(sse_event, chunks))

    def finish(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return sse_event(error_body(error))


def _echoed_prompt(body: GenerateBody) -> str:
    return body.inputs if body.parameters.return_full_text else ""


def _mean_logprob(answer: Answer) -> float:
    return fmean(_token(token)["logprob"] for token in answer.tokens)


def _summary(start: Start, count: int, end: End, parameters: Parameters) -> Json:
    reason = "length" if end.reason == "length" else "stop_sequence" if isinstance(end.stop, str) else "eos_token"
    return {"finish_reason": reason, "generated_tokens": count, "seed": start.seed if parameters.samples else None}


def _details(answer: Answer, parameters: Parameters) -> Json:
    details = _summary(answer.start, len(answer.tokens), answer.end, parameters)
    prefill = map(_token, answer.start.echo.tokens if answer.start.echo else [])
    details["prefill"] = [{key: token[key] for key in ("id", "text", "logprob")} for token in prefill]
    details["tokens"] = list(map(_token, answer.tokens))
    if parameters.top_n_tokens:
        details["top_tokens"] = list(map(_top_tokens, answer.tokens))
    return details


def _token(token: Token) -> Json:
    """The texts of the tokens that are not special join to the answer."""
    assert token.logprobs
    entry = _candidate(token.logprobs.chosen)
    return entry if entry["special"] else entry | {"text": token.text}


def _top_tokens(token: Token) -> list[Json]:
    assert token.logprobs
    return list(map(_candidate, token.logprobs.top))


def _candidate(candidate: Candidate) -> Json:
    return {
        "id": candidate.id,
        "text": candidate.utf8.decode(errors="replace"),
        "logprob": finite_logprob(candidate),
        "special": candidate.special,
    }


def _compute_headers(body: GenerateBody) -> dict[str, str]:
    return {"x-compute-type": "baton", "x-compute-characters": str(len(body.inputs))}


def _timing_headers(exchange: Exchange, stats: RequestStats, tokens: int) -> dict[str, str]:
    total, stages = time.monotonic() - exchange.arrived_at, stats.stages
    inference = stages.prefill + stages.decode
    seconds = {
        "x-total-time": total,
        "x-validation-time": stages.preprocess,
        "x-queue-time": stages.queue,
        "x-inference-time": inference,
        "x-time-per-token": inference / tokens,
    }
    return {name: str(int(value * 1000)) for name, value in seconds.items()} | {
        "x-compute-time": f"{total:.6f}",
        "x-prompt-tokens": str(stats.usage.prompt_tokens),
        "x-generated-tokens": str(tokens),
    }
