"""Translates the keys that all of llama.cpp's architectures share into the terms of a Hugging Face config.json."""

import re
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from baton_shared.errors import StartupError
from baton_shared.model.gguf.checkpoint import GgufCheckpoint
from baton_shared.model.gguf.header import Strings

Config: TypeAlias = dict[str, Any]

MAX_LAYERS = 1024
REQUIRED = ("block_count", "context_length", "embedding_length", "attention.head_count")
COMMON = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
}
YARN = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "attn_factor": "attn_factor",
}
# A key that was not read is refused if its name says that it changes the maths, unless it is 0 or false.
CHANGES_THE_MATHS = re.compile(
    r"^rope\.|^expert_(count|gating_func|weights_norm)$|^pooling_type$|(scale|softcapping|activation)$|clamp|alibi"
)


class ArchitectureKeys:
    """The keys under the architecture's name, without that prefix. It notes which were read."""

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self.checkpoint, prefix = checkpoint, f"{checkpoint.architecture}."
        self._values = {key[len(prefix) :]: value for key, value in checkpoint.keys.items() if key.startswith(prefix)}
        self._unread = set(self._values)
        if missing := [prefix + key for key in REQUIRED if key not in self._values]:
            raise StartupError(f"{checkpoint.path} lacks {', '.join(missing)}. Convert the model again.")
        # The layers that predict further tokens come last, and are not loaded.
        self.layers: int = self.get("block_count") - checkpoint.prediction_layers
        if not 0 < self.layers <= self.get("block_count") <= MAX_LAYERS:
            raise self.unimplemented("block_count")

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        value = self._values.get(key, default)
        return list(value) if isinstance(value, Strings | array) else value

    def by_layer(self, key: str, default: Any = None) -> list[Any]:
        """For a key that has either one value or one for each layer."""
        value = self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def renamed(self, names: Mapping[str, str]) -> Config:
        """Those of the keys that the file has, under their names in a config."""
        return {theirs: value for key, theirs in names.items() if (value := self.get(key)) is not None}

    def has_tensor(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def layers_with(self, name: str) -> list[bool]:
        """Whether each layer has the tensor, whose name is given without blk.N."""
        return [self.has_tensor(f"blk.{layer}.{name}") for layer in range(self.layers)]

    def shape(self, name: str) -> tuple[int, ...]:
        """Of that tensor in the first layer that has one."""
        if True not in (present := self.layers_with(name)):
            raise StartupError(f"{self.checkpoint.path} has no layer with {name}. Convert the model again.")
        return self.checkpoint.tensors[f"blk.{present.index(True)}.{name}"].shape

    def rotated_share(self, key: str, head_size: int) -> float:
        """The family multiplies it by the head size and rounds down, so it must not be a little too small."""
        rotated: int = self.get(key) or head_size
        return 1.0 if rotated == head_size else (rotated + 1e-6) / head_size

    def layer_types(self, period: int, full_first: bool = False) -> list[str]:
        """Unless the file has a pattern, the last layer of each run of `period` has no window, or else the first."""
        pattern = self.get("attention.sliding_window_pattern", period)
        if not isinstance(pattern, list):
            full = 0 if full_first else pattern - 1
            pattern = [not pattern or layer % pattern != full for layer in range(self.layers)]
        return ["sliding_attention" if sliding else "full_attention" for sliding in pattern[: self.layers]]

    def unimplemented(self, key: str) -> StartupError:
        return StartupError(
            f"{self.checkpoint.path} cannot be loaded: {self.checkpoint.architecture}.{key} is "
            f"{str(self.get(key))[:80]}, which changes what the model computes and is not implemented."
        )

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            value = self._values[key]
            if (value and CHANGES_THE_MATHS.search(key)) or (key == "attention.causal" and not value):
                raise self.unimplemented(key)


@dataclass(frozen=True)
class GgufArchitecture:
    """How one of llama.cpp's architectures becomes a family's config."""

    model_type: str
    keys: Mapping[str, str] = field(default_factory=dict)  # beyond `COMMON`, and their names in a config
    # It is given the config so far, and returns the keys that take more than a new name.
    derive: Callable[[ArchitectureKeys, Config], Config] = lambda keys, config: {}
    ignored: tuple[str, ...] = ()  # keys that change nothing for this architecture
    fixed: Mapping[str, Any] = field(default_factory=dict)  # keys that the family implements only this value of

    def translate(self, checkpoint: GgufCheckpoint, read_head: Callable[[ArchitectureKeys], Config]) -> Config:
        try:
            keys = ArchitectureKeys(checkpoint)
            config = {"model_type": self.model_type} | _common(keys) | keys.renamed(self.keys)
            config |= self.derive(keys, config) | read_head(keys)
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:  # A key may hold a value of any type.
            raise StartupError(
                f"{checkpoint.path} cannot be loaded: its {checkpoint.architecture}.* keys and its tensors describe "
                f"no model ({type(error).__name__}: {str(error)[:100]}). Convert it again."
            ) from None
        for key in self.ignored:
            keys.get(key)
        for key, value in self.fixed.items():
            if keys.get(key, value) != value:
                raise keys.unimplemented(key)
        keys.refuse_unread()
        return config


def _common(keys: ArchitectureKeys) -> Config:
    config = keys.renamed(COMMON)
    for key, by_layer in config.items():  # A list has 0 for the layers to which its key does not apply.
        if isinstance(by_layer, list) and len(set(by_layer) - {0}) == 1:
            config[key] = max(by_layer)
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    if "head_dim" not in config:
        config["head_dim"] = config["hidden_size"] // max(keys.by_layer("attention.head_count"))
    config |= {
        "num_hidden_layers": keys.layers,
        "vocab_size": keys.checkpoint.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
        "rope_parameters": _rope_parameters(keys),
    }
    if (share := keys.rotated_share("rope.dimension_count", config["head_dim"])) != 1:
        config["partial_rotary_factor"] = share
    return config


def _rope_parameters(keys: ArchitectureKeys) -> Config:
    context, vector = keys.get("context_length"), keys.checkpoint.vector
    original = keys.get("rope.scaling.original_context_length") or context
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1
    kind = keys.get("rope.scaling.type", "linear")
    keys.get("rope.scaling.finetuned")
    rope = {"rope_theta": keys.get("rope.freq_base", 10000.0)}
    # These tensors divide the frequencies, as LongRoPE's factors do.
    if long_factors := vector("rope_factors_long.weight"):
        rope |= {"short_factor": vector("rope_factors_short.weight"), "long_factor": long_factors}
    elif factors := vector("rope_freqs.weight"):
        rope, original = rope | {"short_factor": factors, "long_factor": factors}, context
    if "long_factor" in rope:
        if factor != 1:
            raise keys.unimplemented("rope.scaling.factor")
        magnitude = keys.get("rope.scaling.attn_factor", 1.0)
        return rope | {
            "rope_type": "longrope",
            "original_max_position_embeddings": original,
            "attention_factor": magnitude,
        }
    if kind == "yarn":
        return rope | _yarn(keys) | {"factor": factor, "original_max_position_embeddings": original}
    if kind not in ("linear", "none"):
        raise keys.unimplemented("rope.scaling.type")
    return rope | ({"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else {})


def _yarn(keys: ArchitectureKeys) -> Config:
    rope = {"rope_type": "yarn"} | keys.renamed({f"rope.scaling.{key}": theirs for key, theirs in YARN.items()})
    if keys.get("rope.scaling.yarn_ext_factor", 1) != 1:
        raise keys.unimplemented("rope.scaling.yarn_ext_factor")
    if log_multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": log_multiplier}
    if stated := keys.get("rope.scaling.yarn_attn_factor"):
        # The converter writes two keys of a config here: the magnitude, which is at least 1, and a factor to lower it.
        rope["attention_factor" if stated >= 1 else "attn_factor"] = stated
    return rope
