"""Voxtral: a recording is padded to whole windows of 30 s, and each window's rows replace a run of [AUDIO] tokens.

A unit is one window. Its tensor is `features`, the float32 log-mel spectrogram [mel bins, frames]. It has no options.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Final

from msgspec import Struct

from baton_preprocess.media.processors.cost import decoder_of, layers_of
from baton_preprocess.media.processors.interface import SAMPLE_RATE, Cut, Model, Piece, Samples
from baton_preprocess.media.processors.placeholders import place_in_order
from baton_preprocess.media.processors.spectrogram import FRAME, HOP, log_mel
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, Turn
from baton_shared.messages.prompt import Prompt


class VoxtralProcessor:
    kind: Final = "audio"

    def __init__(self, model: Model) -> None:
        from baton_preprocess.chat.mistral import MistralEncoder  # takes a second to import
        from baton_shared.tokenizer.mistral import MistralTokenizer

        model.options(Struct)
        if not isinstance(model.tokenizer, MistralTokenizer) or not isinstance(model.chats, MistralEncoder):
            raise StartupError("Voxtral's prompts are built by its tekken.json, with no --chat-template.")
        self._tokenizer, self._chats = model.tokenizer, model.chats
        instruct = model.tokenizer.native.instruct_tokenizer
        encoder = instruct.audio_encoder
        if encoder is None or not encoder.audio_config.chunk_length_s:
            raise StartupError(f"The tekken.json of {model.folder.name} describes no windows of audio.")
        audio, mel = encoder.audio_config, encoder.encoding_config
        if (audio.sampling_rate, mel.window_size, mel.hop_length) != (SAMPLE_RATE, FRAME, HOP):
            raise StartupError(f"The tekken.json of {model.folder.name} asks for a spectrogram other than Whisper's.")
        self._bins, self._frames = mel.num_mel_bins, audio.chunk_frames // HOP
        self._rows = self._frames // audio.audio_length_per_tok
        self._begin, self._audio, self._transcribe = encoder.begin_audio_token, encoder.audio_token, instruct.TRANSCRIBE
        config = model.folder.config
        self._cost = layers_of(config.get("audio_config") or {}).cost(self._frames // 2, decoder_of(config))
        # mistral-common would decode the audio itself. This way it only marks where each recording begins.
        instruct.audio_encoder = lambda chunk: SimpleNamespace(tokens=[self._begin], audio=None)

    def cut(self, decoded: Samples, low_detail: bool = False) -> Cut:
        windows = log_mel(decoded, self._bins, self._frames)
        return Cut([Piece("features", window, self._rows, self._cost) for window in windows])

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        marked = self._chats.encode_messages(chat, [self._message(turn) for turn in chat.turns]).tokens
        ids, waiting = [], iter(cuts)
        for token_id in marked:
            ids.append(token_id)
            if token_id == self._begin:
                ids += [self._audio] * self._rows * len(next(waiting).pieces)
        frames: list[bytes] = []
        return Prompt(ids, place_in_order(ids, self._audio, cuts, frames)), frames

    def transcription_prompt(self, cut: Cut, language: str | None) -> tuple[Prompt, list[bytes]]:
        prompt, frames = self.prompt(Chat([Turn("user", [MediaPart("audio", "", "file")])]), [cut])
        prompt.token_ids += self._tokenizer.encode(f"lang:{language}", False) if language else []
        prompt.token_ids.append(self._transcribe)
        return prompt, frames

    def _message(self, turn: Turn) -> dict[str, Any]:
        message = self._chats.message(turn)
        if part := next((part for part in turn.parts if isinstance(part, MediaPart)), None):
            if turn.role != "user":
                raise RequestError(f"{part.where}: this model takes audio only in user messages.", param=part.where)
            message["content"] = [
                {"type": "text", "text": part.text}
                if isinstance(part, TextPart)
                else {"type": "input_audio", "input_audio": b"marker"}
                for part in turn.parts
            ]
        return message
