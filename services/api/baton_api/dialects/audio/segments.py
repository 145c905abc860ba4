"""Reads a window's answer as segments of text, with times on the recording's clock."""

import math
import zlib
from itertools import groupby

from msgspec import Struct

from baton_api.generation.events import Answer, Candidate, Token
from baton_shared.messages.transcription import TIMESTAMP_SECONDS, Transcription, Window

# Whisper's own rule: a window is silent if the model says so, and is also unsure of what it wrote.
SILENT_ABOVE = 0.6
UNSURE_BELOW = -1.0


class Segment(Struct):
    """With the fields of OpenAI's. The last four are those of the whole window."""

    seek: int  # the window's start, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: list[Candidate]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


def segments_of(plan: Transcription, window: Window, answer: Answer, temperature: float) -> list[Segment]:
    """Times never fall, and never leave the window. Words that the model places after its end are made up."""
    first_time = plan.first_timestamp_id or math.inf
    spoken = "".join(token.text for token in answer.tokens if token.id < first_time).encode()
    logprobs = [token.logprobs.chosen.logprob or 0.0 for token in answer.tokens if token.logprobs]
    prompt = answer.start.echo.tokens if answer.start.echo else []
    figures = (
        temperature,
        sum(logprobs) / len(logprobs),
        len(spoken) / len(zlib.compress(spoken)),
        no_speech_prob(plan, [*prompt, *answer.tokens][plan.opening + 1]) if prompt else 0.0,
    )
    segments: list[Segment] = []
    now, is_open = window.start, False
    for are_times, run in groupby(answer.tokens, lambda token: token.id >= first_time):
        tokens = list(run)
        if are_times:
            for token in tokens:
                now = min(max(now, window.start + (token.id - first_time) * TIMESTAMP_SECONDS), window.end)
                if is_open:
                    segments[-1].end, is_open = _rounded(now), False
        elif now < window.end and (text := "".join(token.text for token in tokens)).strip():
            words = [token.logprobs.chosen for token in tokens if token.logprobs and not token.logprobs.chosen.special]
            segments.append(
                Segment(round(window.start * 100), _rounded(now), _rounded(window.end), text, words, *figures)
            )
            is_open = True
    return segments


def is_speech(segments: list[Segment]) -> bool:
    return any(each.no_speech_prob <= SILENT_ABOVE or each.avg_logprob >= UNSURE_BELOW for each in segments)


def no_speech_prob(plan: Transcription, after_opening: Token) -> float:
    """Zero unless the no-speech token is among the likeliest to follow the opening."""
    likeliest = after_opening.logprobs.top if after_opening.logprobs else []
    return next((math.exp(each.logprob or 0.0) for each in likeliest if each.id == plan.no_speech_id), 0.0)


def _rounded(seconds: float) -> float:
    """Down to a millisecond, so that none lies past the end."""
    return math.floor(seconds * 1000 + 1e-6) / 1000
