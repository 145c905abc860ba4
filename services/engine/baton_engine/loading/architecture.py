"""Works out what a checkpoint is from its config and headers alone. Loading and `baton check` share this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from baton_engine.loading.accounting import TensorError, account_for
from baton_engine.loading.fp8 import Fp8, read_quantization
from baton_engine.models.families import family_of
from baton_engine.models.families.family import UNIMPLEMENTED, ConfigError, Family, refuse
from baton_engine.models.layout import Layout, detect_layout
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import Tower
from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder
from baton_shared.model.headers import TensorInfo


@dataclass(frozen=True)
class Architecture:
    """What the config says."""

    family: Family
    spec: DecoderSpec
    fp8: Fp8
    tower: Tower | None = None  # with no weights yet

    def context(self, max_model_len: int | None) -> int:
        if max_model_len and max_model_len > self.spec.max_positions:
            raise StartupError(
                f"--max-model-len is {max_model_len}, but the model was made for {self.spec.max_positions} tokens. "
                "Lower it, or give the model a longer context with --hf-overrides if it can take one."
            )
        return max_model_len or self.spec.max_positions


@dataclass(frozen=True)
class CheckpointContents:
    """What the headers add."""

    layout: Layout
    spec: DecoderSpec  # not tied if the files hold a head, whatever the config says


def read_architecture(folder: ModelFolder) -> Architecture:
    try:
        fp8, family = read_quantization(folder.config), family_of(folder.config)
        refuse(folder.config, UNIMPLEMENTED)
        spec = family.translate(folder.config)
        if family.tower is None:
            return Architecture(family, spec, fp8)
        tower = _outline(family.tower(), folder, spec.hidden_size)
        return Architecture(family, replace(spec, tower_weights=tower.weights()), fp8, tower)
    except ConfigError as error:
        raise StartupError(f"{folder.name} cannot be loaded: in its {folder.config_file}, {error}.") from None


def _outline(kind: type[Tower], folder: ModelFolder, hidden_size: int) -> Tower:
    try:
        with torch.device("meta"):
            return kind(folder.config, hidden_size)
    except ConfigError:
        raise
    except Exception as error:  # transformers meets a bad value in any way
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise ConfigError(f"the keys of the tower describe none that can be built ({reason})") from None


def match_tensors(
    folder: ModelFolder, architecture: Architecture, tensors: Mapping[str, TensorInfo]
) -> CheckpointContents:
    spec = architecture.spec
    layout = detect_layout(
        architecture.family.layouts, spec.weight_specs(), {name.rpartition(".")[0] for name in tensors}
    )
    if f"{layout.names['head']}.weight" in tensors:
        if spec.tied and f"{layout.names['embed']}.weight" not in tensors:
            # safetensors keeps one name of a shared tensor, and it may be this one.
            layout = replace(layout, names={**layout.names, "embed": layout.names["head"]})
        else:
            spec = replace(spec, tied=False)
    try:
        account_for(tensors, layout.checkpoint_tensors(spec.weight_specs()), architecture.fp8, layout.unused)
    except TensorError as error:
        raise StartupError(f"{folder.name} cannot be loaded: {error}.") from None
    return CheckpointContents(layout, spec)
