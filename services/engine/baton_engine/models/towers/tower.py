"""What every tower does: list its weights, take them from a checkpoint, and encode one media unit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from baton_engine.kernels.interface import Kernels
from baton_engine.kernels.weight import Weight
from baton_engine.models.builder import WeightSource
from baton_engine.models.towers.layers import CONVOLUTIONS, TowerLayers
from baton_engine.models.weight_spec import WeightSpec
from baton_shared.messages.engine import TEXT_TASKS

Unit: TypeAlias = tuple[dict[str, Tensor], dict[str, Any]]  # a `MediaUnit`'s tensors and options


def tower_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Most processors only emulate 16-bit arithmetic."""
    return torch.float32 if device.type == "cpu" else dtype


class Tower(nn.Module, ABC):
    """It is built on the meta device, where it takes no memory. Its modules are named as Hugging Face stores them."""

    cross_keys = 0  # the rows that one unit gives, if they are read through cross-attention
    tasks = TEXT_TASKS  # what the whole model can be asked for
    float32_paths: tuple[str, ...] = ()  # of the weights that 16 bits would spoil
    dtype = torch.float32

    def __init__(self, config: dict[str, Any], hidden_size: int) -> None:
        """`hidden_size` is the decoder's, which the tower's output must have."""
        super().__init__()
        # A wider output goes on with what is added to a picture's rows after the decoder's first layer, second layer...
        self.output_width = hidden_size

    @abstractmethod
    def forward(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
        """[rows, output_width]. Raises `RequestError` for a unit that the family's processor would not have made."""

    @abstractmethod
    def largest_unit(self, context: int) -> Unit:
        """A blank one, to measure memory with."""

    def weights(self) -> tuple[WeightSpec, ...]:
        """The parameters, and the buffers that a checkpoint holds."""
        parameters, weight_specs = self.state_dict(), []
        for name, parameter in parameters.items():
            path, _, leaf = name.rpartition(".")
            if leaf == "weight":
                weight_spec = WeightSpec(path, tuple(parameter.shape), f"{path}.bias" in parameters, in_tower=True)
                weight_specs.append(replace(weight_spec, is_tower_linear=type(self.get_submodule(path)) is nn.Linear))
            elif leaf != "bias":
                weight_specs.append(WeightSpec(name, tuple(parameter.shape), is_parameter=True, in_tower=True))
        return tuple(weight_specs)

    def load(self, source: WeightSource, kernels: Kernels) -> None:
        device, state = kernels.device, {}
        self.dtype, self._layers = tower_dtype(device, kernels.activation_dtype), TowerLayers(kernels)
        for weight_spec in self.weights():
            path = weight_spec.role
            if found := self._read(weight_spec, source, device):
                for name, tensor in zip(
                    (path if weight_spec.is_parameter else f"{path}.weight", f"{path}.bias"), found, strict=True
                ):
                    if tensor is not None:
                        state[name] = tensor.to(device)
        self.load_state_dict(state, strict=False, assign=True)
        self.to(device).requires_grad_(False).eval()  # `to` fails if anything is still without data
        self._layers.take_the_rest(self)
        # On an H100 torch prefers cuDNN's attention, which would stop to build a plan for each new size of picture.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def _read(
        self, weight_spec: WeightSpec, source: WeightSource, device: torch.device
    ) -> tuple[Tensor, Tensor | None] | None:
        """The weight and the bias that its module holds.

        One that the kernels take over keeps its shape and type, which towers do read, and holds NaN.
        """
        module = None if weight_spec.is_parameter else self.get_submodule(weight_spec.role)
        if weight_spec.is_tower_linear:
            weight = source.matrix(weight_spec)
            if weight.scales is None and not self._layers.takes_floats:
                bias = None if weight.bias is None else weight.bias.to(self.dtype)
                return weight.values.to(self.dtype, copy=True), bias
        else:
            found = source.plain(weight_spec, torch.float32 if weight_spec.role in self.float32_paths else self.dtype)
            if not (found and self._layers.takes_floats and isinstance(module, CONVOLUTIONS)):
                return found
            weight = Weight(found[0].flatten(1), found[1])
        assert module is not None
        self._layers.take_product(module, weight)
        unread = torch.full((), torch.nan, dtype=self.dtype, device=device)
        return unread.expand(weight_spec.shape), unread.expand(weight.outputs) if weight_spec.bias else None

    def _rebuild_rotary(self, owner: Any, config: Any) -> None:
        """No checkpoint holds the rotary frequencies, so they cannot stay on the meta device."""
        with torch.device("cpu"):
            owner.rotary_emb = type(owner.rotary_emb)(config)

    @torch.no_grad()
    def encode(self, tensors: dict[str, Tensor], options: dict[str, Any], on_progress: Callable[[], None]) -> Tensor:
        """Calls `on_progress` after each matrix product, so that a slow picture is not taken for a stall."""
        with self._layers.running(on_progress):
            return self.forward(tensors, options)
