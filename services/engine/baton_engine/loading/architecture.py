"""Works out what a checkpoint is from its config and headers alone. Loading and `baton check` share this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from baton_engine.loading.accounting import AUDIO_TENSORS, TOWER_TENSORS, account_for
from baton_engine.loading.formats import read_formats
from baton_engine.loading.formats.gguf import GgufBlocks
from baton_engine.loading.formats.gguf_rewrites import GgufRewrites
from baton_engine.loading.formats.gguf_towers import tower_tensors
from baton_engine.loading.formats.interface import CODES_SUFFIXES, TensorError, WeightFormat
from baton_engine.loading.pooling import OTHER_HEADS, with_pooling_head
from baton_engine.models.config import ConfigError
from baton_engine.models.fallback.spec import FallbackSpec
from baton_engine.models.families import FAMILIES, family_of
from baton_engine.models.families.family import Family
from baton_engine.models.gguf_layouts import gguf_layout, with_mmproj
from baton_engine.models.layout import Layout, detect_layout
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import Tower
from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder
from baton_shared.model.gguf.checkpoint import GgufCheckpoint
from baton_shared.model.headers import TensorInfo


@dataclass(frozen=True)
class Architecture:
    """What the config says."""

    family: Family
    spec: DecoderSpec
    formats: Sequence[WeightFormat]
    tower: Tower | None = None  # with no weights yet
    text_only_because: str = ""  # why a checkpoint that has a tower is served without it
    unread_media: Sequence[str] = ()  # what a checkpoint that is served with a tower could also read
    stored_layout: Layout | None = None  # where the container decides it; the family's layouts are then for adapters
    default_context: int | None = None  # where the checkpoint's files state one below its positions
    gguf_rewrites: GgufRewrites | None = None

    @property
    def is_fallback(self) -> bool:
        return isinstance(self.spec, FallbackSpec)

    @property
    def skipped_tensors(self) -> str | None:
        """A pattern for the names of the tensors that are left out on purpose."""
        if self.text_only_because:
            return TOWER_TENSORS
        return AUDIO_TENSORS if "audio" in self.unread_media else None

    def context(self, max_model_len: int | None) -> int:
        if max_model_len and max_model_len > self.spec.max_positions:
            raise StartupError(
                f"--max-model-len is {max_model_len}, but the model was made for {self.spec.max_positions} tokens. "
                "Lower it, or if the model's card says that it takes a longer context, add --hf-overrides such as "
                """'{"rope_scaling": {"rope_type": "yarn", "factor": 4}}'."""
            )
        return max_model_len or min(self.spec.max_positions, self.default_context or self.spec.max_positions)


@dataclass(frozen=True)
class CheckpointContents:
    """What the headers add."""

    layout: Layout
    spec: DecoderSpec  # not tied if the files hold a head, whatever the config says


def read_architecture(folder: ModelFolder) -> Architecture:
    if (pooling := folder.pooling) is None:
        return _read_body(folder)
    kind = str(folder.config.get("model_type"))
    if folder.settings.model_impl == "transformers" or kind not in FAMILIES:
        raise StartupError(
            f"{folder.name} would embed or classify, which the transformers fallback does not do. "
            + (
                "Leave out --model-impl."
                if kind in FAMILIES
                else f"Baton has no family for its model_type {kind[:80]!r}."
            )
        )
    body = _read_body(folder)
    # A decoder's classifier is called `score`, in every family.
    layouts = [replace(each, names={"classifier": "score", **each.names}) for each in body.family.layouts]
    family, spec = replace(body.family, layouts=layouts), with_pooling_head(folder, body.spec, pooling)
    return replace(body, family=family, spec=spec, default_context=pooling.max_tokens)


def _read_body(folder: ModelFolder) -> Architecture:
    try:
        if folder.gguf:
            return _gguf_architecture(folder, folder.gguf)
        formats, model_impl = read_formats(folder), folder.settings.model_impl
        has_tower = bool(folder.tower_kinds)
        if model_impl == "transformers" or (
            model_impl == "auto" and str(folder.config.get("model_type")) not in FAMILIES
        ):
            return _fallback_architecture(folder, formats, has_tower)
        family = family_of(folder.config)
        text_model = Architecture(family, family.translate(folder.config), formats)
        if family.tower is None or (family.tower_kind == "image" and "image" not in folder.tower_kinds):
            return replace(text_model, text_only_because=f"Baton has no tower for {family.title}" if has_tower else "")
        if folder.pooling:
            if "generate" not in family.tower().tasks:
                raise StartupError(f"{family.title} transcribes speech, and cannot embed or classify.")
            return replace(text_model, text_only_because="Only text is embedded or classified")
        if folder.settings.language_model_only:
            if "generate" not in family.tower().tasks:
                raise StartupError(f"{family.title} cannot run without its tower. Leave out --language-model-only.")
            return replace(text_model, text_only_because="--language-model-only is set")
        tower = _tower_without_weights(family.tower(), folder, text_model.spec.hidden_size)
        spec = replace(text_model.spec, tower_weights=tower.weights())
        return replace(text_model, spec=spec, tower=tower, unread_media=_unread_media(folder, family))
    except ConfigError as error:
        raise StartupError(f"{folder.name} cannot be loaded: in its {folder.config_file}, {error}.") from None


def _unread_media(folder: ModelFolder, family: Family) -> list[str]:
    video = ["video"] if folder.config.get("video_token_id") is not None else []
    return [*sorted(folder.tower_kinds - {family.tower_kind}), *video]


def _gguf_architecture(folder: ModelFolder, gguf: GgufCheckpoint) -> Architecture:
    if folder.settings.model_impl == "transformers":
        raise StartupError(f"{folder.name} is in GGUF format, which the fallback cannot load. Leave out --model-impl.")
    family = family_of(folder.config)
    spec = family.translate(folder.config)
    # Where a model multiplies by 1 + w, the converter has added the 1 already.
    norms = {name: norm for name in ("norm", "post_norm", "final_norm") if (norm := getattr(spec, name))}
    spec = replace(spec, **{name: replace(norm, weight_offset=0.0) for name, norm in norms.items()})
    spec = replace(spec, prediction_layers=gguf.prediction_layers)
    layout, rewrites = gguf_layout(gguf.architecture, gguf.tensors), GgufRewrites.of(gguf.architecture, spec)
    tower = None
    if gguf.mmproj and family.tower:
        tower = _tower_without_weights(family.tower(), folder, spec.hidden_size)
        spec, layout = replace(spec, tower_weights=tower.weights()), with_mmproj(layout)
        deepstack_layers = folder.config["vision_config"].get("deepstack_visual_indexes", [])
        rewrites = replace(rewrites, tower=tower_tensors(tower, deepstack_layers, gguf.tensors))
    return Architecture(
        family,
        spec,
        [GgufBlocks(rewrites)],
        tower=tower,
        text_only_because=gguf.mmproj_misfit,
        unread_media=_unread_media(folder, family),
        stored_layout=layout,
        gguf_rewrites=rewrites,
    )


def _fallback_architecture(folder: ModelFolder, formats: Sequence[WeightFormat], has_tower: bool) -> Architecture:
    from baton_engine.models.fallback.trace import trace_model  # It imports transformers, which takes seconds.

    spec = trace_model(folder.config, skipped=TOWER_TENSORS)
    layout = Layout("Hugging Face", {weight.role: weight.role for weight in spec.weights})
    family = Family(folder.config["model_type"], lambda config: spec, [layout])
    return Architecture(family, spec, formats, text_only_because="The fallback runs no tower" if has_tower else "")


def _tower_without_weights(kind: type[Tower], folder: ModelFolder, hidden_size: int) -> Tower:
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
    spec, formats, layouts = architecture.spec, architecture.formats, architecture.family.layouts
    if architecture.stored_layout:
        layouts = [architecture.stored_layout]
    try:
        if isinstance(spec, FallbackSpec):
            from baton_engine.loading.converted import ConvertedNames

            converted = ConvertedNames(spec, tensors, formats)
            contents = CheckpointContents(layouts[0], replace(spec, tied=converted.tied))
            tensors, unused = converted.tensors, [*spec.name_rules.ignored, TOWER_TENSORS]
        else:
            contents = _detect_contents(spec, layouts, tensors)
            patterns = contents.layout.unused, architecture.skipped_tensors, _prediction_layers(spec)
            unused = [pattern for pattern in (*patterns, spec.pooling and OTHER_HEADS) if pattern]
        account_for(tensors, contents.layout.checkpoint_tensors(contents.spec.weight_specs()), formats, unused)
    except TensorError as error:
        raise StartupError(f"{folder.name} cannot be loaded: {error}.") from None
    return contents


def _prediction_layers(spec: DecoderSpec) -> str | None:
    """A pattern for the tensors of the heads that predict further tokens, which are stored as more layers."""
    indices = range(len(spec.layers), len(spec.layers) + spec.prediction_layers)
    return rf"(^|\.)(layers|blk)\.({'|'.join(map(str, indices))})\." if indices else None


def _has_transposed_stacks(layout: Layout, spec: DecoderSpec, tensors: Mapping[str, TensorInfo]) -> bool:
    """The same names are used both ways. One of a gated expert's two tensors may be square, but never both.

    Only the axis of the outputs is looked for, since that of the inputs is shorter if the weights are packed.
    """
    stacks = layout.checkpoint_tensors(each for each in spec.weight_specs() if each.experts)
    return any(
        (info := tensors.get(stack.weight_name)) and info.shape[2:] == stack.shape[:1] != info.shape[1:2]
        for stack in stacks
        if stack.stacked and stack.is_bare
    )


def _detect_contents(
    spec: DecoderSpec, layouts: Sequence[Layout], tensors: Mapping[str, TensorInfo]
) -> CheckpointContents:
    modules = {name.rpartition(".")[0] for name in tensors}
    layout = detect_layout(layouts, spec.weight_specs(), {*modules, *tensors})  # A bare parameter is in no module.
    if layout.bare_stacks:
        layout = replace(layout, transposed_stacks=_has_transposed_stacks(layout, spec, tensors))
    if any(name.endswith("LayerNorm.gamma") for name in tensors):
        layout = replace(layout, gamma_and_beta=True)
    if spec.pooling and not spec.pooling.reads_language_head:
        return CheckpointContents(layout, spec)
    head, embed = (
        any(f"{layout.names[role]}.{suffix}" in tensors for suffix in CODES_SUFFIXES) for role in ("head", "embed")
    )
    if head:
        if spec.tied and not embed:
            # safetensors keeps one name of a shared tensor, and it may be this one.
            layout = layout.with_names(embed=layout.names["head"])
        else:
            spec = replace(spec, tied=False)
    return CheckpointContents(layout, spec)
