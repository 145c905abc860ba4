"""A recording to be written down, and the ordinary requests that preprocess plans for it."""

from typing import Literal

from msgspec import Struct

from baton_shared.messages.prompt import Prompt

TIMESTAMP_SECONDS = 0.02  # from one timestamp token to the next


class Recording(Struct, tag=True, omit_defaults=True):
    content: bytes  # of the file
    task: Literal["transcribe", "translate"]
    language: str | None = None  # that is spoken, as an ISO 639 code in lower case
    hint: str = ""  # text that the speech is taken to follow
    timestamps: bool = False


class Window(Struct, omit_defaults=True):
    """A stretch of the recording, and the prompt whose answer is its text."""

    start: float  # seconds
    end: float
    prompt: Prompt
    frames: tuple[int, int]  # (start, stop) among the message's frames; the prompt's tensors count from `start`
    grammar: str | None = None


class Transcription(Struct, omit_defaults=True):
    seconds: float
    windows: list[Window]  # those that cannot hold speech are left out
    language: str | None  # None if it is still to be detected, or if the model does not tell
    # The rest is for a model that speaks in Whisper's tokens.
    opening: int = 0  # the place in each prompt of the token that opens the transcript
    languages: dict[int, str] = {}  # if given, the likeliest of these tokens is to replace the one after `opening`
    no_speech_id: int | None = None  # the token that the model expects after `opening` if nobody speaks
    first_timestamp_id: int | None = None  # from here on, tokens are times and not text
    logit_bias: dict[int, float] = {}
