"""Granite: Llama with multipliers."""

from typing import Any

from baton_engine.models.config import Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import LlamaKeys, text_layouts
from baton_engine.models.spec import DecoderSpec


class GraniteKeys(LlamaKeys):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0  # in place of the usual scale
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0  # divides

    def granite(self) -> DecoderSpec:
        return self.decoder(
            [self.attention(scale=self.attention_multiplier)] * self.num_hidden_layers,
            embedding_scale=self.embedding_multiplier,
            update_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )


def translate(config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, GraniteKeys).granite()


GRANITE = Family("Granite", translate, text_layouts())
