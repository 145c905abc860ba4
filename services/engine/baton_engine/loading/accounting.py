"""Accounts for every tensor of a checkpoint from its headers, before any weight is read."""

import re
from collections.abc import Collection, Mapping, Sequence

from baton_engine.loading.files import FLOATS, FP8
from baton_engine.loading.fp8 import ACTIVATION_SCALES, SCALE_SUFFIXES, Fp8
from baton_engine.models.layout import CheckpointTensor
from baton_shared.model.headers import TensorInfo

SHOWN = 3

# What a tensor that has no place says about the checkpoint.
CAUSES = {
    r"lora_|\.base_layer\.": "It holds an unmerged adapter: merge it, or serve the base model with --lora-modules",
    r"\.(qweight|qzeros|g_idx|weight_packed|absmax|SCB|scales|weight_zero_point)$": (
        "It is quantized in a way that Baton does not load: fetch the unquantized model or an FP8 version of it"
    ),
    r"^(score|classifier|v_head|qa_outputs)\.": "It is a classifier or a reward model, not one that generates text",
    r"^(module|_orig_mod|_fsdp_wrapped_module)\.": "It was saved from inside a training wrapper: save the model itself",
    r"\.experts\.": "It is a mixture of experts, which Baton does not implement",
}
WRONG_CONFIG = "The config probably belongs to another model, or was edited"


class TensorError(Exception):
    """What is wrong with a checkpoint's tensors and the likely cause. The loader says which model it is about."""


def account_for(
    tensors: Mapping[str, TensorInfo], expected: Sequence[CheckpointTensor], fp8: Fp8, unused: Sequence[str]
) -> None:
    """Every expected tensor must be there with its shape, and any other must match one of the `unused` patterns."""
    shapes = {}
    for stored in expected:
        shapes[stored.weight_name] = stored.shape[::-1] if stored.transposed else stored.shape
        if stored.bias:
            shapes[f"{stored.name}.bias"] = stored.shape[:1]
    scales = {scale for stored in expected if (scale := scale_name(stored, tensors))}
    missing = [name for name in shapes if name not in tensors]
    surplus = [
        name
        for name in tensors
        if name not in shapes
        and name not in scales
        and not any(re.search(pattern, name) for pattern in (*unused, ACTIVATION_SCALES))
    ]
    if missing or surplus:
        raise _mismatch(missing, surplus)
    may_be_fp8 = {stored.weight_name for stored in expected if len(stored.shape) == 2 and not stored.transposed}
    for name, shape in shapes.items():
        info = tensors[name]
        if info.dtype not in FLOATS and not (info.dtype == FP8 and name in may_be_fp8):
            raise TensorError(
                f"{name} has the type {info.dtype}, which Baton does not load there. "
                "Fetch the unquantized model, or an FP8 (e4m3) version of it"
            )
        if info.shape != shape:
            cause = _likely_cause(info.shape, shape, name, expected)
            raise TensorError(f"{name} is {list(info.shape)}, where the config implies {list(shape)}. {cause}")
    for stored in expected:
        _check_scale(stored, tensors, fp8)


def scale_name(stored: CheckpointTensor, tensors: Collection[str]) -> str | None:
    return next((stored.name + suffix for suffix in SCALE_SUFFIXES if stored.name + suffix in tensors), None)


def abbreviate(names: Sequence[str]) -> str:
    return ", ".join(names[:SHOWN]) + (f" and {len(names) - SHOWN} more" if len(names) > SHOWN else "")


def _check_scale(stored: CheckpointTensor, tensors: Mapping[str, TensorInfo], fp8: Fp8) -> None:
    name, scale = stored.weight_name, scale_name(stored, tensors)
    if scale is None:
        if tensors[name].dtype == FP8:
            raise TensorError(f"{name} is FP8 but has no scale. It was probably lost in a conversion; convert it again")
    elif tensors[name].dtype != FP8:
        raise TensorError(
            f"{scale} belongs to a weight that is {tensors[name].dtype}, not FP8, so it may or may not have been "
            "applied already. Fetch the original checkpoint"
        )
    elif tensors[scale].dtype not in FLOATS or fp8.block_of(stored.shape, tensors[scale].shape) is None:
        raise TensorError(
            f"{scale} is {tensors[scale].dtype} {list(tensors[scale].shape)}, which is not one number for the tensor, "
            f"for each row or for each block of a {list(stored.shape)} weight. Check the config's block size"
        )


def _mismatch(missing: Sequence[str], surplus: Sequence[str]) -> TensorError:
    faults = [f"the checkpoint lacks {abbreviate(missing)}"] if missing else []
    if surplus:
        faults.append(f"the model has no place for {abbreviate(surplus)}")
    causes = [cause for pattern, cause in CAUSES.items() if any(re.search(pattern, name) for name in surplus)]
    if not surplus and list(missing) in (["lm_head.weight"], ["output.weight"]):
        causes.append("If the head is the embedding table, pass --hf-overrides '{\"tie_word_embeddings\": true}'")
    if not surplus:
        causes.append("The save is probably incomplete, or the config belongs to another model")
    return TensorError(f"{', and '.join(faults)}. {causes[0] if causes else WRONG_CONFIG}")


def _likely_cause(
    found: tuple[int, ...], wanted: tuple[int, ...], name: str, expected: Sequence[CheckpointTensor]
) -> str:
    if 0 in found or len(found) < len(wanted):
        return "It was probably saved from one rank of a sharded training run; gather the weights and save them again"
    role = next(stored.parts[0].role for stored in expected if f"{name}.".startswith(f"{stored.name}."))
    if role == "embed" and found[1:] == wanted[1:]:
        return f"Tokens were probably added or removed; pass --hf-overrides '{{\"vocab_size\": {found[0]}}}'"
    return WRONG_CONFIG
