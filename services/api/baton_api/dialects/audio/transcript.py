"""The life of a transcription: have it planned, detect the language, run every window, and join their segments."""

import math
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from baton_api.dialects.audio.segments import Segment, is_speech, segments_of
from baton_api.generation.deployment import ServedModel
from baton_api.generation.events import Answer
from baton_api.generation.request import PreparedInput, Request, SamplingOptions
from baton_api.http.exchange import Exchange
from baton_shared.messages.engine import MAX_TOP_LOGPROBS
from baton_shared.messages.transcription import Recording, Transcription

# Greedy Whisper can fall into a loop, and a little noise gets it out. The seed is fixed, so the answer is repeatable.
RETRY_TEMPERATURES = (0.4, 0.8)
# The no-speech token competes with the languages, so a window of noise leaves each of them below this.
SURE_LANGUAGE_LOGPROB = math.log(0.5)


@dataclass(frozen=True)
class Transcript:
    task: str
    language: str | None
    seconds: float
    segments: list[Segment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


class Transcriber:
    def __init__(self, exchange: Exchange, model: ServedModel, sampling: SamplingOptions) -> None:
        self._exchange = exchange
        self._model = model
        self._sampling = sampling

    async def run(self, recording: Recording) -> Transcript:
        prepared, frames = await self._model.preprocess(recording)
        self._exchange.ticket.hold_bytes(sum(map(len, frames)))
        plan = prepared.transcription
        assert plan is not None
        inputs = [PreparedInput(each.prompt, frames[slice(*each.frames)], each.grammar) for each in plan.windows]
        language, segments = plan.language, []
        if inputs:
            if plan.languages:
                language = await self._detect_language(plan, inputs)
            for window, (answer, temperature) in zip(plan.windows, await self._write(plan, inputs), strict=True):
                if is_speech(own := segments_of(plan, window, answer, temperature)):
                    segments += own
        return Transcript(recording.task, language, plan.seconds, segments)

    async def _detect_language(self, plan: Transcription, inputs: list[PreparedInput]) -> str:
        """From the first window whose language the model is sure of, or else the surest. Each prompt gets it."""
        options = SamplingOptions(max_tokens=1, temperature=0, allowed_token_ids=list(plan.languages))
        guesses: list[tuple[float, int]] = []  # for each window, its likeliest language's logprob and token
        for window in inputs:
            opening = replace(window.prompt, token_ids=[window.prompt.token_ids[plan.opening]])
            (answer,) = await self._answers([PreparedInput(opening, window.frames)], options, logprobs=0)
            token = answer.tokens[0]
            assert token.logprobs
            guesses.append((token.logprobs.chosen.logprob or 0.0, token.id))
            if guesses[-1][0] >= SURE_LANGUAGE_LOGPROB:
                break
        _, language_id = max(guesses)
        for window in inputs:
            window.prompt.token_ids[plan.opening + 1] = language_id
        return plan.languages[language_id]

    async def _write(self, plan: Transcription, inputs: list[PreparedInput]) -> list[tuple[Answer, float]]:
        """Each window's answer, and the temperature that gave it."""
        options = replace(self._sampling, logit_bias=plan.logit_bias, min_tokens=1)
        if plan.no_speech_id is not None:
            options.prompt_logprobs = min(MAX_TOP_LOGPROBS, (await self._model.limits()).max_logprobs)
        results = [(answer, options.temperature or 0.0) for answer in await self._answers(inputs, options, logprobs=0)]
        may_retry = plan.first_timestamp_id is not None and not options.temperature and options.max_tokens is None
        for temperature in RETRY_TEMPERATURES if may_retry else ():
            if looping := [index for index, (answer, _) in enumerate(results) if answer.end.reason == "length"]:
                noisier = replace(options, temperature=temperature, seed=options.seed or 0)
                answers = await self._answers([inputs[index] for index in looping], noisier, logprobs=0)
                for index, answer in zip(looping, answers, strict=True):
                    results[index] = answer, temperature
        return results

    async def _answers(self, inputs: list[PreparedInput], options: SamplingOptions, **more: Any) -> list[Answer]:
        request = Request(inputs=[*inputs], sampling=options, input_param="file", **more)
        return await self._exchange.generate(self._model, request).answers()
