"""Writes a transcript in each `response_format`."""

import html
import math
from typing import Any, Literal, TypeAlias

from aiohttp import web
from msgspec.structs import asdict

from baton_api.dialects.audio.segments import Segment
from baton_api.dialects.audio.transcript import Transcript
from baton_api.http.exchange import json_response

Format: TypeAlias = Literal["json", "text", "verbose_json", "srt", "vtt"]

TIMED_FORMATS = ("verbose_json", "srt", "vtt")


def respond(transcript: Transcript, form: Format, with_logprobs: bool = False) -> web.Response:
    segments = transcript.segments
    if form == "text":
        return web.Response(text=transcript.text + "\n")
    if form == "srt":
        cues = (f"{number}\n{_times(each, ',')}\n{_line(each)}\n\n" for number, each in enumerate(segments, 1))
        return web.Response(text="".join(cues))
    if form == "vtt":
        cues = (f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n" for each in segments)
        return web.Response(text="WEBVTT\n\n" + "".join(cues), content_type="text/vtt")
    body: dict[str, Any] = {
        "text": transcript.text,
        "usage": {"type": "duration", "seconds": math.ceil(transcript.seconds)},
    }
    if with_logprobs:
        body["logprobs"] = [
            {"token": token.utf8.decode(errors="replace"), "bytes": list(token.utf8), "logprob": token.logprob}
            for each in segments
            for token in each.tokens
        ]
    if form == "json":
        return json_response(body)
    numbered = [
        {"id": number} | asdict(each) | {"tokens": [token.id for token in each.tokens]}
        for number, each in enumerate(segments)
    ]
    details = {"task": transcript.task, "language": transcript.language, "duration": transcript.seconds}
    return json_response(details | body | {"segments": numbered})


def _line(segment: Segment) -> str:
    """A blank line would end the cue, and an arrow would start another."""
    return " ".join(segment.text.split()).replace("-->", "->")


def _times(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
