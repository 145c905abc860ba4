"""What a trace has found out about one of transformers' models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton_engine.models.spec import DecoderSpec
from baton_engine.models.weight_spec import WeightSpec


@dataclass(frozen=True)
class NameRules:
    """How transformers finds the model's weights in a checkpoint."""

    model: Any  # the traced model, whose shapes and config some conversions read
    conversions: Sequence[Any]  # its renamings, and its converters that join or split tensors
    prefix: str  # what the names in a checkpoint of the base model alone lack
    ties: Mapping[str, str]  # for each weight that is tied to another, the other's name
    transposed: frozenset[str]  # the weights of linear layers that are stored as [inputs, outputs]
    ignored: Sequence[str]  # patterns for the tensors that transformers passes over too


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(DecoderSpec):
    """`layers` has one attention sublayer for each call of the attention function, in order, and nothing else.

    A weight's role is its path in transformers' model. One that torch computes with is marked as a tower's is.
    """

    config: Mapping[str, Any]
    weights: tuple[WeightSpec, ...]
    embedding: WeightSpec | None  # None if torch looks the tokens up
    head: WeightSpec
    name_rules: NameRules

    def weight_specs(self) -> list[WeightSpec]:
        return [weight for weight in self.weights if not (self.tied and weight == self.head)]
