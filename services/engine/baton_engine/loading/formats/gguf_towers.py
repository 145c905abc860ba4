"""Shows the tensors of an mmproj file as the tower holds them: under its names, with the converter's changes undone."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton_engine.models.towers.tower import Tower
from baton_shared.model.headers import TensorInfo

FIRST_UP = "v.blk.0.ffn_up.weight"
LAYER = re.compile(r"\.(?:layers|blocks)\.(\d+)\.")
# A pattern for the end of a module's path, and what the file calls that module. These are within a layer.
LAYER_MODULES = {
    r"([qkv])_proj": r"attn_\1",
    r"([qk])_norm": r"attn_\1_norm",
    r"qkv": "attn_qkv",
    r"o_proj|out_proj|attn\.proj": "attn_out",
    r"(layer_)?norm1|attention_norm|input_layernorm": "ln1",
    r"(layer_)?norm2|ffn_norm|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"(gate|up|down)_proj": r"ffn_\1",
    r"(linear_)?fc1": "ffn_up",
    r"(linear_)?fc2": "ffn_down",
}
OTHER_MODULES = {
    r"patch_embedding|patch_conv|patch_embed\.proj|input_proj|patch_dense": "v.patch_embd",
    r"position_embedding|pos_embed": "v.position_embd",
    r"ln_pre": "v.pre_ln",
    r"post_layernorm|merger\.(ln_q|norm)": "v.post_ln",
    r"patch_ln(\d)": r"v.patch_norm.\1",
    r"pos_norm": "v.patch_norm.3",
    r"deepstack_merger_list\.(\d+)\.(?:linear_)?(\w+)": r"v.deepstack.\1.\2",
    r"(?:merger\.mlp\.|multi_modal_projector\.linear_)(\d)": r"mm.\1",
    r"merger\.linear_fc1": "mm.0",
    r"merger\.linear_fc2": "mm.2",
    r"modality_projection\.proj": "mm.model.fc",
    r"embedding_projection": "mm.input_projection",
    r"mm_soft_emb_norm": "mm.soft_emb_norm",
    r"multi_modal_projector\.norm": "mm.input_norm",
    r"merging_layer": "mm.patch_merger",
}
BARE_PARAMETERS = {
    "mm_input_projection_weight": "mm.input_projection.weight",
    "position_embedding_table": "v.position_embd.weight",
    "pos_embedding": "v.position_embd.weight",
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
}


def _channels_last(values: Tensor) -> Tensor:
    """Along its last axis, the file has a patch's red pixels first, where Gemma 4 has each pixel's three colours."""
    return values.reshape(*values.shape[:-1], 3, -1).transpose(-1, -2).flatten(-2)


# By a pattern for the end of the tower's name. Each takes the file's tensors as floats.
UNDO: dict[str, Callable[[list[Tensor]], Tensor]] = {
    r"patch_embed\.proj\.weight": lambda frames: torch.stack(frames, dim=2),
    r"mm_soft_emb_norm\.weight": lambda stored: stored[0] - 1,
    r"(in|out)put_(min|max)": lambda stored: stored[0].reshape(()),
    r"input_proj\.weight": lambda stored: _channels_last(stored[0].flatten(1)),
    r"patch_dense\.weight|patch_ln1\.\w+": lambda stored: _channels_last(stored[0]),
    r"pos_embedding": lambda stored: stored[0].transpose(0, 1),
}


@dataclass(frozen=True)
class TowerTensor:
    """One of the tower's tensors. Without `undo`, its sources' rows lie end to end, and may stay quantized."""

    sources: tuple[str, ...]
    undo: Callable[[list[Tensor]], Tensor] | None

    def header(self, stored: Mapping[str, TensorInfo]) -> TensorInfo | None:
        """None if the file lacks a source, or they do not fit each other. Accounting then names them."""
        if not all(source in stored for source in self.sources):
            return None
        first, *rest = infos = [stored[source] for source in self.sources]
        if any((info.dtype, info.shape) != (first.dtype, first.shape) for info in rest):
            return None
        if self.undo is None:
            return replace(first, shape=(len(infos) * first.shape[0], *first.shape[1:]))
        try:
            shape = self.undo([torch.empty(info.shape, device="meta") for info in infos]).shape
        except (RuntimeError, IndexError):
            return None
        return TensorInfo(first.file, "F32", tuple(shape))


def tower_tensors(
    tower: Tower, deepstack_layers: Sequence[int], stored: Mapping[str, TensorInfo]
) -> dict[str, TowerTensor]:
    """By the tower's names. The file numbers each DeepStack merger by the layer that it reads."""
    state, tensors = tower.state_dict(), {}
    in_file = {name: _name_in_file(name) for name in state}
    # The first files call an MLP's first matrix ffn_down and its second ffn_up, as their shapes show.
    is_swapped = any(
        source == FIRST_UP and source in stored and stored[source].shape != state[name].shape
        for name, source in in_file.items()
    )
    for name, source in in_file.items():
        source = re.sub(r"(?<=^v\.deepstack\.)\d+", lambda index: str(deepstack_layers[int(index[0])]), source)
        if is_swapped:
            source = source.replace("_up", "_down") if "_up" in source else source.replace("_down", "_up")
        sources: tuple[str, ...] = (source,)
        if "attn_qkv" in source and source not in stored:
            sources = tuple(source.replace("qkv", part) for part in "qkv")
        elif name.endswith("patch_embed.proj.weight"):
            sources = source, f"{source}.1"
        tensors[name] = TowerTensor(sources, next((UNDO[end] for end in UNDO if re.search(f"({end})$", name)), None))
    return tensors


def _name_in_file(name: str) -> str:
    path, _, leaf = name.replace(".linear.", ".").rpartition(".")
    if leaf in BARE_PARAMETERS:
        return BARE_PARAMETERS[leaf]
    layer = LAYER.search(path)
    prefix, modules = (f"v.blk.{layer[1]}.", LAYER_MODULES) if layer else ("", OTHER_MODULES)
    for pattern, module in modules.items():
        if match := re.search(rf"(?<=\.)(?:{pattern})$", f".{path}"):
            return f"{prefix}{match.expand(module)}.{leaf}"
    return name


def with_tower_names(stored: Mapping[str, TensorInfo], tensors: Mapping[str, TowerTensor]) -> dict[str, TensorInfo]:
    """The headers of both files, with the tower's in place of those that they are made from."""
    found = {name: header for name, tensor in tensors.items() if (header := tensor.header(stored))}
    taken = {source for name in found for source in tensors[name].sources}
    return {name: info for name, info in stored.items() if name not in taken} | found
