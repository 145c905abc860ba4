"""Estimates a tower's work in text tokens, the unit of a step's budget. Only the rough size matters."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Layers:
    """A stack of transformer layers."""

    count: int
    width: int
    inner: int
    mlp_matrices: int = 2

    def products(self, rows: int, keys: int) -> int:
        """The multiplications for `rows` rows that each attend to `keys` keys."""
        return self.count * rows * self.width * (4 * self.width + self.mlp_matrices * self.inner + 2 * keys)

    def cost(self, rows: int, decoder: "Layers") -> int:
        """Of `rows` rows that all attend to each other."""
        return max(1, self.products(rows, rows) // decoder.products(1, 0))


def layers_of(config: dict[str, Any], mlp_matrices: int = 2) -> Layers:
    """From the usual key names. A config may leave out what equals its class's default, hence the stand-ins."""
    width = config.get("hidden_size", 1280)
    return Layers(config.get("num_hidden_layers", 32), width, config.get("intermediate_size", 4 * width), mlp_matrices)


def decoder_of(config: dict[str, Any]) -> Layers:
    return layers_of(config.get("text_config") or config, mlp_matrices=3)
