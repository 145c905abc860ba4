"""Shows one expert of a stack as an ordinary matrix, so that a weight format need know nothing about experts.

A stack is a tensor whose first axis is the expert. Its scales and its bias are stacked in the same way.
"""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from baton_engine.loading.files import TensorFiles
from baton_engine.models.layout import CheckpointTensor
from baton_shared.model.headers import TensorInfo


class ExpertView:
    """`stored` and `tensors` describe any one expert, with its outputs first and under the names of a linear layer."""

    def __init__(self, stack: CheckpointTensor, tensors: Mapping[str, TensorInfo]) -> None:
        self._stack = stack
        self.stored = replace(stack, expert=0, layout=replace(stack.layout, transposed_stacks=False))
        self.file_names = {own: name for name in tensors if (own := self._own_name(name))}
        self.tensors = {
            own: replace(tensors[name], shape=self._own_shape(tensors[name].shape))
            for own, name in self.file_names.items()
        }

    def _own_name(self, name: str) -> str | None:
        """A bare parameter has its companions' names joined to its own, as in down_proj_scale_inv."""
        stem = self._stack.name
        if name == self._stack.weight_name:
            return self.stored.weight_name
        if name.startswith(f"{stem}."):
            return name
        if name.startswith(f"{stem}_") and self._stack.is_bare:
            rest = name.removeprefix(f"{stem}_")
            return f"{stem}.{rest}" if rest.startswith(("bias", "weight", "input")) else f"{stem}.weight_{rest}"
        return None

    def is_stacked(self, shape: tuple[int, ...]) -> bool:
        """A lone scale may serve all the experts."""
        return shape[:1] == (self._stack.stacked,)

    def _own_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not self.is_stacked(shape):
            return shape
        return shape[:0:-1] if self._stack.transposed and len(shape) == 3 else shape[1:]

    def in_file(self, shapes: Mapping[str, tuple[int, ...] | None]) -> dict[str, tuple[int, ...] | None]:
        """Turn the names and shapes of one expert's tensors into the stack's."""
        stack, result = self._stack, {}
        for own, shape in shapes.items():
            spelt = own.replace(f"{stack.name}.weight", stack.weight_name)
            inner = shape[::-1] if shape and len(shape) == 2 and stack.transposed else shape
            result[self.file_names.get(own, spelt)] = None if inner is None else (stack.stacked, *inner)
        return result


class ExpertFiles(TensorFiles):
    """The tensors of one expert of a stack."""

    def __init__(self, files: TensorFiles, stack: CheckpointTensor, view: ExpertView, expert: int) -> None:
        self.tensors = view.tensors
        self._whole, self._transposed, self._view, self._expert = files, stack.transposed, view, expert

    def read(self, name: str) -> Tensor:
        name = self._view.file_names[name]
        if not self._view.is_stacked(self._whole.tensors[name].shape):
            return self._whole.read(name)
        values = self._whole.read_expert(name, self._expert)
        return values.T if self._transposed and values.dim() == 2 else values
