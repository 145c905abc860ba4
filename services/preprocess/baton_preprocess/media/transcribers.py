"""Plans a recording's transcription as ordinary requests, which therefore survive a worker's death like any other."""

import re
from typing import Protocol

from baton_preprocess.media.processors.interface import SAMPLE_RATE, Model, Processor, Samples
from baton_preprocess.media.processors.voxtral import VoxtralProcessor
from baton_preprocess.media.processors.whisper import WhisperProcessor
from baton_preprocess.media.voice_activity import may_hold_speech
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, Turn
from baton_shared.messages.transcription import TIMESTAMP_SECONDS, Recording, Transcription, Window

SUPPRESSED = -100.0
# Whisper's own decoder ends a segment once all times together are likelier than any word. That chance is spread over
# about a dozen neighbouring tokens, so raising each by the logarithm of twelve has nearly the same effect. The end
# token, which may only follow a time, is raised with them, so that no segment is opened that the model did not want.
TIMESTAMP_BIAS = 2.5
SHORTEST_SEGMENT = 0.5  # seconds
MULTILINGUAL_VOCABULARY = 51_865
LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")
TRANSLATE = "Translate this audio into English. Answer with the translation alone."


class Transcriber(Protocol):
    def check(self, recording: Recording) -> None:
        """Refuse what the model cannot do, before anything is decoded."""

    def plan(self, recording: Recording, samples: Samples) -> tuple[Transcription, list[bytes]]: ...


def load_transcriber(model: Model, processor: Processor) -> Transcriber | None:
    if isinstance(processor, WhisperProcessor):
        return WhisperTranscriber(model, processor)
    return VoxtralTranscriber(processor) if isinstance(processor, VoxtralProcessor) else None


class VoxtralTranscriber:
    """The whole recording is one prompt. The model tells neither times nor the language."""

    def __init__(self, processor: VoxtralProcessor) -> None:
        self._processor = processor

    def check(self, recording: Recording) -> None:
        if recording.hint:
            raise RequestError("This model's transcription takes no prompt. Leave it out.", param="prompt")

    def plan(self, recording: Recording, samples: Samples) -> tuple[Transcription, list[bytes]]:
        seconds = len(samples) / SAMPLE_RATE
        if not may_hold_speech(samples):
            return Transcription(seconds, [], recording.language), []
        cut = self._processor.cut(samples)
        if recording.task == "transcribe":
            prompt, frames = self._processor.transcription_prompt(cut, recording.language)
        else:  # It has no token for this task, and is asked in words.
            spoken = f"The audio is in the language {recording.language}. " if recording.language else ""
            turn = Turn("user", [MediaPart("audio", "", "file"), TextPart(spoken + TRANSLATE)])
            prompt, frames = self._processor.prompt(Chat([turn]), [cut])
        return Transcription(seconds, [Window(0, seconds, prompt, (0, len(frames)))], recording.language), frames


class WhisperTranscriber:
    """A prompt is: the hint, the opening token, the language, the task, and whether to leave out times."""

    def __init__(self, model: Model, processor: WhisperProcessor) -> None:
        self._processor, self._tokenizer, self._name = processor, model.tokenizer, model.folder.name
        config = model.folder.config | model.folder.generation_config
        self._ids = ids = model.tokenizer.vocabulary.special_ids
        for name in ("endoftext", "startoftranscript", "startofprev", "transcribe", "translate", "notimestamps"):
            if f"<|{name}|>" not in ids:
                raise StartupError(f"The tokenizer of {self._name} has no <|{name}|> token, so it is not Whisper's.")
        self._languages = {}  # An English-only model's tokenizer has them too, but the model was never shown them.
        if config.get("is_multilingual", config.get("vocab_size", 0) >= MULTILINGUAL_VOCABULARY):
            self._languages = {match[1]: ids[name] for name in ids if (match := LANGUAGE_TOKEN.fullmatch(name))}
        self._suppressed = {each: SUPPRESSED for each in config.get("suppress_tokens") or () if each >= 0}
        self._first_time, self._last_time = ids["<|notimestamps|>"] + 1, config.get("vocab_size", 0) - 1
        self._latest_start = config.get("max_initial_timestamp_index") or 50
        self._max_hint = config.get("max_target_positions", 448) // 2 - 1

    def check(self, recording: Recording) -> None:
        known = self._languages.keys() or {"en"}
        if recording.language and recording.language not in known:
            raise RequestError(f"language must be one of {', '.join(sorted(known))}.", param="language")
        if recording.task == "translate" and not self._languages:
            raise RequestError(f"{self._name} knows only English, so it cannot translate.", param="model")

    def plan(self, recording: Recording, samples: Samples) -> tuple[Transcription, list[bytes]]:
        ids, language = self._ids, recording.language if self._languages else "en"
        prompt, bounds = self._hint(recording.hint), self._processor.bounds(samples)
        # Times keep the model's place in a full window. Without them it skips and repeats sentences.
        timed = recording.timestamps or len(bounds) > 1
        raised = [ids["<|endoftext|>"], *range(self._first_time, self._last_time + 1)] if timed else ()
        plan = Transcription(
            len(samples) / SAMPLE_RATE,
            windows=[],
            language=language,
            opening=len(prompt),
            languages={} if language else {token_id: code for code, token_id in self._languages.items()},
            no_speech_id=ids.get("<|nospeech|>", ids.get("<|nocaptions|>")),
            first_timestamp_id=self._first_time,
            logit_bias=self._suppressed | dict.fromkeys(raised, TIMESTAMP_BIAS),
        )
        prompt.append(ids["<|startoftranscript|>"])
        if self._languages:
            prompt += [self._languages[language or "en"], ids[f"<|{recording.task}|>"]]
        if not timed:
            prompt.append(ids["<|notimestamps|>"])
        frames: list[bytes] = []
        for start, stop in bounds:
            if may_hold_speech(samples[start:stop]):
                own, tensors = self._processor.window_prompt(self._processor.cut(samples[start:stop]).pieces[0], prompt)
                grammar = self._timestamp_grammar((stop - start) / SAMPLE_RATE) if timed else None
                where = len(frames), len(frames) + len(tensors)
                plan.windows.append(Window(start / SAMPLE_RATE, stop / SAMPLE_RATE, own, where, grammar))
                frames += tensors
        return plan, frames

    def _hint(self, text: str) -> list[int]:
        """Its end, without the special tokens that a client may have typed."""
        words = self._tokenizer.encode(f" {text.strip()}", False) if text.strip() else []
        words = [token_id for token_id in words if token_id < self._ids["<|endoftext|>"]]
        return [self._ids["<|startofprev|>"], *words[-self._max_hint :]] if words else []

    def _timestamp_grammar(self, seconds: float) -> str:
        """Each segment is words between two times. One that is opened must be written: no later window repeats it.

        None may open in the window's last moments or after them, where the model would go on making words up.
        """

        def token(time: float, spare: int = 0) -> int:
            return min(self._first_time + round(max(0, time) / TIMESTAMP_SECONDS), self._last_time - spare)

        first, late = self._first_time, token(seconds - SHORTEST_SEGMENT, spare=1) + 1
        return (
            f"start: <[{first}-{min(late - 1, first + self._latest_start)}]> word+"
            " (early early word+)* (early | late)\n"
            f"early: <[{first}-{late - 1}]>\n"
            f"late: <[{late}-{token(seconds + 1)}]>\n"
            f"word: <[0-{self._ids['<|endoftext|>'] - 1}]>\n"
        )
