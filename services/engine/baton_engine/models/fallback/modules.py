"""Builds one of transformers' models with no weights, and replaces the parts of it that Baton computes.

Each row of a step is given to the model as a sequence of its own, one token long. So only the attention function can
see more than one token, and no request can affect another through code that Baton does not know.
"""

import copy
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    CONFIG_MAPPING,
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    PreTrainedConfig,
)
from transformers.pytorch_utils import Conv1D

from baton_engine.kernels.interface import AttentionMetadata, AttentionOptions, Kernels, KVCache
from baton_engine.models.sublayer_spec import AttentionSpec

IMPLEMENTATION = "baton_paged"  # the name under which transformers knows Baton's attention and masks
# Routers are not quantized, since a small error flips their choice. A lone expert sees only some of a step's rows.
LEFT_TO_TORCH = re.compile(r"(^|\.)(gate|router|experts)(\.|$)")
TRAINING_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits", "return_dict")


@dataclass(frozen=True, eq=False)
class Mask:
    """What the model gets in place of a mask. It can pass this on to the attention function, and do nothing else."""

    is_visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of (sequence, head, query position, key position)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Any:
    return module.config.baton_attention(query, key, value, *mask, **options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda mask_function, **_: Mask(mask_function))


def read_config(config: Mapping[str, Any]) -> Any:
    """Leaves out what a fine-tune's config still asks the model to return for training."""
    keys = {key: value for key, value in config.items() if key not in TRAINING_OUTPUTS}
    # transformers spells infinity in its own way. Decoding that also makes the copy that `from_dict` may change.
    return CONFIG_MAPPING[config["model_type"]].from_dict(PreTrainedConfig._decode_special_floats(keys))


def build_without_weights(config: Any, dtype: torch.dtype) -> Any:
    """The weights are on the meta device, and the buffers that no checkpoint holds are computed.

    The implementations are named here because a config could name code on the Hub for them.
    """
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager", trust_remote_code=False
        )
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        set_tensor(model, name, torch.zeros_like(buffer, device="cpu"))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # so that `initialize_weights` computes only the buffers
    model.initialize_weights()
    return model.eval()


def set_tensor(model: nn.Module, name: str, values: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(values, requires_grad=False) if is_parameter else values)


def set_attention(model: nn.Module, attend: Callable[..., Tensor] | None) -> None:
    """Have every layer call `attend`, or with None, the model's own eager attention."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = IMPLEMENTATION if attend else "eager"
            config.baton_attention = attend


def replace_forward(module: nn.Module, forward: Callable[..., Tensor], device: torch.device) -> None:
    """Its matrices keep their shape and type, which models do read, but hold NaN, so that any other use shows."""
    module.forward = forward
    for name in matrix_names(module):
        matrix = getattr(module, name)
        set_tensor(module, name, torch.full((), torch.nan, dtype=matrix.dtype, device=device).expand(matrix.shape))


def matrix_names(module: nn.Module) -> list[str]:
    """The weights of a replaced module that Baton packs."""
    if is_experts(module):
        return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return ["weight"] if getattr(module, "bias", None) is None else ["weight", "bias"]


def is_linear(path: str, module: nn.Module) -> bool:
    if LEFT_TO_TORCH.search(path):
        return False
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    return isinstance(module, nn.Linear) and _computes_a_plain_product(module)


def _computes_a_plain_product(module: nn.Linear) -> bool:
    """Some subclasses only spell the product differently, as Falcon's does. A small copy of the module shows it."""
    if any(name not in ("weight", "bias") for name in module.state_dict()):
        return False
    x, weight = torch.linspace(-1000, 1000, 12).view(3, 4), torch.linspace(-1, 2, 8).view(2, 4)
    bias = None if module.bias is None else torch.tensor([100.0, -200.0])
    small = copy.copy(module)
    small._parameters = {"weight": weight, "bias": bias}  # type: ignore[dict-item]
    with suppress(RuntimeError, TypeError):
        return torch.allclose(type(module).forward(small, x), functional.linear(x, weight, bias), rtol=1e-4)
    return False


def is_plain_embedding(module: nn.Module) -> bool:
    return type(module).forward is nn.Embedding.forward


def is_experts(module: nn.Module) -> bool:
    """Whether it has the interface of transformers' `use_experts_implementation`."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def run_rows(model: Any, token_ids: Tensor, positions: Tensor) -> Any:
    return model(
        input_ids=token_ids.long()[:, None], position_ids=positions.long()[:, None], use_cache=False, return_dict=True
    )


def paged_attention(
    kernels: Kernels,
    spec: AttentionSpec,
    qkv: tuple[Tensor, Tensor, Tensor],
    cache: KVCache,
    cache_indices: Tensor,
    metadata: AttentionMetadata,
) -> Tensor:
    """Each of `qkv` is [rows, heads, 1, size], and the result is [rows, 1, heads, the values' size].

    The cache has one head size, so if keys and values differ in size, the smaller are padded with zeros.
    """

    def as_matrix(x: Tensor) -> Tensor:
        if x.shape[3] < spec.head_size:
            x = functional.pad(x, (0, spec.head_size - x.shape[3]))
        return x.reshape(len(x), -1).to(kernels.activation_dtype).contiguous()

    q, k, v = map(as_matrix, qkv)
    out = torch.empty_like(q)
    kernels.rotate_and_store(None, k, v, cache, cache_indices)
    kernels.attention(out, q, cache, metadata, AttentionOptions(spec.scale, soft_cap=spec.soft_cap))
    return out.view(len(q), 1, spec.heads, spec.head_size)[..., : qkv[2].shape[3]]
