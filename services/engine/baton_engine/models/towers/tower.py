"""What every tower does: list its weights, take them from a checkpoint, and encode one media unit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from baton_engine.models.builder import WeightSource
from baton_engine.models.spec import WeightSpec
from baton_shared.messages.engine import TEXT_TASKS

Unit: TypeAlias = tuple[dict[str, Tensor], dict[str, Any]]  # a `MediaUnit`'s tensors and options

# transformers' layers hand no callback on, so the hooks and the attention function find it here.
ON_PROGRESS: ContextVar[Callable[[], None]] = ContextVar("on_progress")


def tower_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Most processors only emulate 16-bit arithmetic."""
    return torch.float32 if device.type == "cpu" else dtype


def _report_progress(*_: Any) -> None:
    """A hook must return nothing, or that replaces its layer's output."""
    ON_PROGRESS.get()()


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
                weight_specs.append(
                    WeightSpec(path, tuple(parameter.shape), f"{path}.bias" in parameters, in_tower=True)
                )
            elif leaf != "bias":
                weight_specs.append(WeightSpec(name, tuple(parameter.shape), is_parameter=True, in_tower=True))
        return tuple(weight_specs)

    def load(self, source: WeightSource, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype, state = tower_dtype(device, dtype), {}
        for weight_spec in self.weights():
            path = weight_spec.role
            if found := source.plain(weight_spec, torch.float32 if path in self.float32_paths else self.dtype):
                for name, tensor in zip(
                    (path if weight_spec.is_parameter else f"{path}.weight", f"{path}.bias"), found, strict=True
                ):
                    if tensor is not None:
                        state[name] = tensor.to(device)
        self.load_state_dict(state, strict=False, assign=True)
        self.to(device).requires_grad_(False).eval()  # `to` fails if anything is still without data
        # On an H100 torch prefers cuDNN's attention, which would stop to build a plan for each new size of picture.
        torch.backends.cuda.enable_cudnn_sdp(False)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(_report_progress)

    def _rebuild_rotary(self, owner: Any, config: Any) -> None:
        """No checkpoint holds the rotary frequencies, so they cannot stay on the meta device."""
        with torch.device("cpu"):
            owner.rotary_emb = type(owner.rotary_emb)(config)

    @torch.no_grad()
    def encode(self, tensors: dict[str, Tensor], options: dict[str, Any], on_progress: Callable[[], None]) -> Tensor:
        """Calls `on_progress` after each matrix product, so that a slow picture is not taken for a stall."""
        ON_PROGRESS.set(on_progress)
        return self.forward(tensors, options)
