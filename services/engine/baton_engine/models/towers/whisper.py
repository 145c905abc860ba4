"""Whisper's tower: the encoder, on one window of audio."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.whisper.configuration_whisper import WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from baton_engine.models.towers.configs import tower_config
from baton_engine.models.towers.tower import Tower, Unit
from baton_engine.models.towers.units import read_features


class WhisperTower(Tower):
    tasks = frozenset(["transcribe"])  # The decoder was never trained to run without a recording.

    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        audio = tower_config(WhisperConfig, config)
        self.encoder = WhisperEncoder(audio)
        self.cross_keys = audio.max_source_positions
        self._window = audio.num_mel_bins, 2 * audio.max_source_positions

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        rows: Tensor = self.encoder(read_features(tensors, *self._window)[None].to(self.dtype)).last_hidden_state[0]
        return rows

    def largest_unit(self, context: int) -> Unit:
        return {"features": torch.zeros(self._window)}, {}
