"""Accounts for every tensor of a checkpoint from its headers, before any weight is read."""

import re
from collections.abc import Sequence

from baton_engine.loading.files import FLOATS
from baton_engine.loading.formats.interface import Headers, TensorError, WeightFormat, format_of, wrong_type
from baton_engine.models.layout import CheckpointTensor

# A back end that rounds activations or the KV cache does so without a checkpoint's scales for them.
ACTIVATION_SCALES = (
    r"[._](input_(global_)?scale|input_zero_point|activation_scale)$|\.(qscale_act|(q|k|v|kv|prob|output)_scale)$"
)
# The tensors of towers and of their connectors, in every family and layout.
TOWER_TENSORS = (
    r"^(base_model\.model\.)?(model\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|mm_projector|connector|embed_vision"
    r"|embed_audio|patch_merger|pre_mm_projector_norm|mm_whisper_embeddings\.(whisper_encoder|audio_\w+))\."
)
AUDIO_TENSORS = r"^(base_model\.model\.)?(model\.)?(audio_tower|embed_audio)\."
SHOWN = 3

# What a tensor that has no place says about the checkpoint.
CAUSES = {
    r"lora_|\.base_layer\.": "It holds an unmerged adapter: merge it, or serve the base model with --lora-modules",
    r"\.(act\.scales|pre_quant_scale)$": (
        "It scales its activations between two layers, which Baton does not do: fetch another quantization of it"
    ),
    r"\.(qweight|qzeros|g_idx|weight_packed|absmax|SCB|scales|weight_zero_point|weight_scale_2)$|_proj_blocks$": (
        "It is quantized in a way that the config does not describe: fetch the original checkpoint and its config"
    ),
    r"^(score|classifier|v_head|qa_outputs)\.": "It is a classifier or a reward model, not one that generates text",
    r"^(module|_orig_mod|_fsdp_wrapped_module)\.": "It was saved from inside a training wrapper: save the model itself",
    r"\.experts\.": "Its experts are not those that the config describes",
}
WRONG_CONFIG = "The config probably belongs to another model, or was edited"


def account_for(
    tensors: Headers, expected: Sequence[CheckpointTensor], formats: Sequence[WeightFormat], unused: Sequence[str]
) -> None:
    """Every expected tensor must be there with its shape, and any other must match one of the `unused` patterns."""
    floats: dict[str, tuple[int, ...]] = {}
    packed: dict[str, tuple[int, ...] | None] = {}
    quantized = {}
    for stored in expected:
        if weight_format := format_of(formats, stored, tensors):
            quantized[stored.name] = stored, weight_format
            packed |= weight_format.shapes(stored, tensors)
        else:
            floats[stored.weight_name] = stored.file_shape
        if stored.bias:
            floats[stored.bias_name] = stored.bias_shape
    shapes = {**floats, **packed}
    missing = [name for name in shapes if name not in tensors]
    surplus = [
        name
        for name in tensors
        if name not in shapes and not any(re.search(pattern, name) for pattern in (*unused, ACTIVATION_SCALES))
    ]
    if missing or surplus:
        raise _mismatch(missing, surplus)
    for name, shape in shapes.items():
        info = tensors[name]
        if name in floats and info.dtype not in FLOATS:
            raise wrong_type(name, info)
        if shape is not None and info.shape != shape:
            cause = _likely_cause(info.shape, shape, name, expected)
            raise TensorError(f"{name} is {list(info.shape)}, where the config implies {list(shape)}. {cause}")
    for stored, weight_format in quantized.values():
        weight_format.check(stored, tensors)


def abbreviate(names: Sequence[str]) -> str:
    return ", ".join(names[:SHOWN]) + (f" and {len(names) - SHOWN} more" if len(names) > SHOWN else "")


def _mismatch(missing: Sequence[str], surplus: Sequence[str]) -> TensorError:
    faults = [f"the checkpoint lacks {abbreviate(missing)}"] if missing else []
    if surplus:
        faults.append(f"the model has no place for {abbreviate(surplus)}")
    causes = [cause for pattern, cause in CAUSES.items() if any(re.search(pattern, name) for name in surplus)]
    if not surplus and list(missing) in (["lm_head.weight"], ["output.weight"]):
        causes.append("If the head is the embedding table, pass --hf-overrides '{\"tie_word_embeddings\": true}'")
    if not surplus and all(re.search(TOWER_TENSORS, name) for name in missing):
        causes.append("If it was saved without its tower, pass --language-model-only")
    if not surplus:
        causes.append("The save is probably incomplete, or the config belongs to another model")
    return TensorError(f"{', and '.join(faults)}. {causes[0] if causes else WRONG_CONFIG}")


def _likely_cause(
    found: tuple[int, ...], wanted: tuple[int, ...], name: str, expected: Sequence[CheckpointTensor]
) -> str:
    if 0 in found or len(found) < len(wanted):
        return "It was probably saved from one rank of a sharded training run; gather the weights and save them again"
    role = next(stored.parts[0].role for stored in expected if name.startswith(stored.name))
    if role == "embed" and found[1:] == wanted[1:]:
        return f"Tokens were probably added or removed; pass --hf-overrides '{{\"vocab_size\": {found[0]}}}'"
    return WRONG_CONFIG
