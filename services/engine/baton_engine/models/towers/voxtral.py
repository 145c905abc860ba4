"""Voxtral's tower: Whisper's encoder on one window of audio, whose frames are then joined in runs and projected."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.voxtral.configuration_voxtral import VoxtralEncoderConfig
from transformers.models.voxtral.modeling_voxtral import VoxtralEncoder
from transformers.models.whisper.modeling_whisper import sinusoids

from baton_engine.models.config import quotient
from baton_engine.models.towers.configs import tower_config
from baton_engine.models.towers.tower import Tower, Unit
from baton_engine.models.towers.units import read_features

POSITIONS = "audio_tower.embed_positions"


class VoxtralTower(Tower):
    tasks = frozenset(["generate", "transcribe"])

    float32_paths = (POSITIONS,)

    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        super().__init__(config, hidden_size)
        audio = tower_config(VoxtralEncoderConfig, config, "audio_config")
        width, frames = audio.hidden_size, audio.max_source_positions
        # Hugging Face's config has no key for the run, and takes its width from the MLP.
        run = config.get("downsample_factor") or quotient(
            "intermediate_size", audio.intermediate_size, "hidden_size", width
        )
        self._window = audio.num_mel_bins, 2 * frames
        self._joined = quotient("max_source_positions", frames, "downsample_factor", run), run * width
        self.audio_tower = VoxtralEncoder(audio)
        self.multi_modal_projector = nn.Sequential(
            OrderedDict(
                linear_1=nn.Linear(run * width, hidden_size, bias=False),
                activation=ACT2FN[config.get("projector_hidden_act", "gelu")],
                linear_2=nn.Linear(hidden_size, hidden_size, bias=False),
            )
        )
        with torch.device("cpu"):  # for the native layout, which stores no table
            self.audio_tower.embed_positions.weight = nn.Parameter(sinusoids(frames, width))

    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        states = self.audio_tower(read_features(tensors, *self._window)[None]).last_hidden_state
        rows: Tensor = self.multi_modal_projector(states.reshape(self._joined))
        return rows

    def largest_unit(self, context: int) -> Unit:
        return {"features": torch.zeros(self._window)}, {}
